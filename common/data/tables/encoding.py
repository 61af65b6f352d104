"""Typed columns to a model's features, as fitted to the training rows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from common.data.effects import effects
from common.data.tables.columns import MOST_ONE_HOT, Column, Values


def scale(name: str, values: np.ndarray) -> Column:
    deviation = np.nanstd(values) if varies(values) else 1.0
    return {"name": name, "mean": float(np.nanmean(values)), "std": float(deviation)}


def varies(values: np.ndarray) -> bool:
    return bool(np.fmin.reduce(values) < np.fmax.reduce(values))


def fit(column: Column, values: Values, first_reader: bool, notes: list[str]) -> Column | None:
    """Completes a column from its training rows, or says why it is left out."""
    name = column["name"]
    if "categories" not in column:
        gaps = np.isnan(values)
        if not gaps.all() and (first_reader or gaps.any() or varies(values)):
            # A weight that never trained would turn another value into noise.
            only_gaps = {} if first_reader or varies(values) else {"constant": True}
            return scale(name, values) | {"has_missing": bool(gaps.any())} | column | only_gaps
        notes.append(f"the column {name} is {'empty' if gaps.all() else 'constant'} in training, so it is left out.")
        return None
    counts = {key: count for key, count in values.value_counts().items() if key and count}
    if len(counts) > max(10, sum(counts.values()) / 2):
        notes.append(f"the column {name} is left out: with {len(counts):,} different texts it looks like an id.")
        return None
    if not first_reader and list(counts.values()) == [len(values)]:
        notes.append(f"the column {name} is constant in training, so it is left out.")
        return None
    commonest_first = sorted(counts, key=lambda key: (-counts[key], key))
    return column | {"categories": sorted(commonest_first[:MOST_ONE_HOT] if first_reader else counts)}


def describe_categories(column: Column, values: Values, targets: np.ndarray) -> Column:
    """`known_share` is that of new rows whose category will be known: a category's only row stands for new ones."""
    numbers = codes(values, column)
    if len(column["categories"]) <= MOST_ONE_HOT:
        return {"known_share": float((numbers >= 0).mean())}
    sizes = np.bincount(numbers[numbers >= 0])
    return {
        "known_share": float(sizes[sizes > 1].sum() / len(numbers)),
        "effects": effects(numbers, targets, len(sizes))[:-1].round(7).tolist(),
    }


def features(frame: Mapping[str, Values], columns: list[Column]) -> np.ndarray:
    """A gap in a number becomes the mean, and is flagged. So does a wild one, unflagged. An unseen category is 0."""
    rows = []
    for column in columns:
        values = frame[column["name"]]
        if "effects" in column:
            rows.append(np.append(column["effects"], 0)[codes(values, column)])
            continue
        if "categories" in column:
            rows += list(codes(values, column) == np.arange(len(column["categories"]))[:, None])
            continue
        gaps = np.isnan(values := np.asarray(values))
        is_mean = gaps | is_wild(values, column) | column.get("constant", False)
        rows.append(np.where(is_mean, 0, (values - column["mean"]) / column["std"]))
        if "date_format" in column:  # its place in the year, the week and the day, each from -1 to 1
            phases = values / 365.2425, np.floor(values + 3) / 7, values
            rows += [np.where(gaps, 0, 2 * (phase % 1) - 1) * used for phase, used in zip(phases, column["cycles"])]
        if column["has_missing"]:
            rows.append(gaps)
    return np.ascontiguousarray(np.array(rows, np.float32).T)


def is_wild(values: np.ndarray, column: Column) -> np.ndarray:
    low, high = column.get("wild_beyond", [-np.inf, np.inf])
    return (values < low) | (values > high)


def cycles(days: np.ndarray) -> list[bool]:
    """Which of the year, the week and the day the training rows go round."""
    return [bool(np.nanmax(days) - np.nanmin(days) > 365), varies(np.floor(days) % 7), varies(days % 1)]


def codes(values: Values, column: Column) -> np.ndarray:
    values = pd.Categorical(values)
    return pd.Index(column["categories"], dtype=str).get_indexer(values.categories)[values.codes]
