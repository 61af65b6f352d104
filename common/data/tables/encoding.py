"""Typed columns to a model's features, as fitted to the training rows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from common.data.tables.columns import MOST_ONE_HOT, Column, Values


def scale(name: str, values: np.ndarray) -> Column:
    deviation = np.nanstd(values) if varies(values) else 1.0
    return {"name": name, "mean": float(np.nanmean(values)), "std": float(deviation)}


def varies(values: np.ndarray) -> bool:
    return bool(np.fmin.reduce(values) < np.fmax.reduce(values))


def fit(column: Column, values: Values, keep_constant: bool, notes: list[str]) -> Column | None:
    """Completes a column from its training rows, or says why it is left out."""
    name = column["name"]
    if "categories" not in column:
        gaps = np.isnan(values)
        if not gaps.all() and (keep_constant or gaps.any() or varies(values)):
            # A weight that never trained would turn another value into noise.
            only_gaps = {} if keep_constant or varies(values) else {"constant": True}
            return scale(name, values) | {"has_missing": bool(gaps.any())} | column | only_gaps
        notes.append(f"the column {name} is {'empty' if gaps.all() else 'constant'} in training, so it is left out.")
        return None
    counts = {key: count for key, count in values.value_counts().items() if key and count}
    if len(counts) > max(10, sum(counts.values()) / 2):
        notes.append(f"the column {name} is left out: with {len(counts):,} different texts it looks like an id.")
        return None
    if not keep_constant and list(counts.values()) == [len(values)]:
        notes.append(f"the column {name} is constant in training, so it is left out.")
        return None
    if len(counts) > MOST_ONE_HOT:
        notes.append(f"the column {name} has {len(counts):,} categories; the commonest {MOST_ONE_HOT} are used.")
    return column | {"categories": sorted(sorted(counts, key=lambda key: (-counts[key], key))[:MOST_ONE_HOT])}


def widths(columns: list[Column]) -> list[int]:
    return [
        len(c["categories"]) if "categories" in c else 1 + c["has_missing"] + 3 * ("date_format" in c) for c in columns
    ]


def features(frame: Mapping[str, Values], columns: list[Column]) -> np.ndarray:
    """A gap in a number becomes the mean, and is flagged. A category never seen in training is all zeros."""
    rows = []
    for column in columns:
        values = frame[column["name"]]
        if "categories" in column:
            rows += list(codes(values, column) == np.arange(len(column["categories"]))[:, None])
            continue
        gaps = np.isnan(values := np.asarray(values))
        rows.append(np.where(gaps | column.get("constant", False), 0, (values - column["mean"]) / column["std"]))
        if "date_format" in column:  # its place in the year, the week and the day, each from -1 to 1
            phases = values / 365.2425, np.floor(values + 3) / 7, values
            rows += [np.where(gaps, 0, 2 * (phase % 1) - 1) * used for phase, used in zip(phases, column["cycles"])]
        if column["has_missing"]:
            rows.append(gaps)
    return np.ascontiguousarray(np.array(rows, np.float32).T)


def cycles(days: np.ndarray) -> list[bool]:
    """Which of the year, the week and the day the training rows go round."""
    return [bool(np.nanmax(days) - np.nanmin(days) > 365), varies(np.floor(days) % 7), varies(days % 1)]


def codes(values: Values, column: Column) -> np.ndarray:
    values = pd.Categorical(values)
    return pd.Index(column["categories"], dtype=str).get_indexer(values.categories)[values.codes]
