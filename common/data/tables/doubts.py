"""What in a column is more likely a mistake than a measurement."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from common.data.tables.columns import Column, Values
from common.data.tables.encoding import codes, is_wild
from common.errors import MOST_LISTED, a_few

FEWEST_ROWS = 10  # that drift stops for
UNSEEN = "of an unseen category"
SOMEWHAT = "somewhat "

Doubt = tuple[str, str]  # its name for --accept, and what is doubted


def amounts(spec: dict[str, Any]) -> list[str]:
    return [column["name"] for column in spec["columns"] if not column.keys() & {"categories", "date_format"}]


def once_named(spec: dict[str, Any] | None) -> list[str]:
    """The columns that a model must find just one of."""
    columns = spec["columns"] if spec else []
    return [column["name"] for column in columns if spec and column["name"] not in spec.get("repeated_names", [])]


def sentinels(splits: Sequence[Mapping[str, Values]], names: list[str]) -> list[Doubt]:
    """One doubt for all the columns, with the flag that answers it."""
    columns = {name: np.concatenate([split[name] for split in splits]) for name in names}
    ends = {name: (np.fmin.reduce(values), np.fmax.reduce(values)) for name, values in columns.items()}
    found_codes = dict.fromkeys(end for name in names for end in ends[name] if is_sentinel(end, columns[name]))
    findings = []
    flags = []
    for code in found_codes:
        # Where one column has shown a code, less will do in the others.
        found = [name for name in names if code in ends[name] and distance(code, columns[name]) > 0.25]
        for name in found:
            is_code = columns[name] == code
            findings.append(f"{100 * is_code.mean():.2g}% of the column {name} is {code:.10g}")
        is_elsewhere = any(code in values for name, values in columns.items() if name not in found)
        if len(found) > 1 and not is_elsewhere:
            flags.append(f"{code:.10g}")
        else:
            flags += [f"'{name}={code:.10g}'" for name in found]
    if not findings:
        return []
    advice = f"If that stands for a gap, pass --missing {' '.join(flags)}"
    return [("sentinels", f"{a_few(findings)}, far from the other values. {advice}")]


def is_sentinel(end: float, values: np.ndarray) -> bool:
    """A value that looks like a code, and lies far beyond all the others, often stands for 'not measured'."""
    is_nines = re.fullmatch(r"-999+(\.9+)?|9999+(\.9+)?", f"{end:.10g}")
    if not (is_nines or end < 0):
        return False
    rest = values[(values != end) & ~np.isnan(values)]
    if not (is_nines or rest.min(initial=0) >= 0) or distance(end, values) <= 1:
        return False
    is_likely = np.count_nonzero(values == end) >= 3 or (is_nines and end < 0)
    return bool(is_likely or np.abs(rest - end).min() > np.ptp(rest))


def distance(end: float, values: np.ndarray) -> float:
    """From the other values, in their deviations. Among a few different ones, none is far."""
    rest = values[(values != end) & ~np.isnan(values)]
    return np.abs(rest - end).min() / rest.std() if len(pd.unique(rest)) > 10 else 0.0


def wild_target(name: str, values: np.ndarray, lines: np.ndarray) -> list[Doubt]:
    """One value that lies further from the rest than those are wide. A squared error would learn little else."""
    order = np.argsort(values)
    if len(values) < 30 or len(np.unique(values)) < 10:
        return []
    is_logged = is_skewed(values[order[1:-1]]) and values.min() > 0
    scaled = np.log(values[order]) if is_logged else values[order]
    for end, neighbour in (-1, -2), (0, 1):
        if abs(scaled[end] - scaled[neighbour]) > (1 if is_logged else 3) * (scaled[-2] - scaled[1]):
            value = f"{name} is {values[order[end]]:.10g} in line {lines[order[end]]}"
            return [
                ("wild-target", f"{value}, and the nearest other is {values[order[neighbour]]:.10g}. Is it a typo?")
            ]
    return []


def is_skewed(values: np.ndarray) -> bool:
    """Positive, with a long tail that a logarithm takes away."""

    def skewness(each: np.ndarray) -> float:
        return float(((each - each.mean()) ** 3).mean() / (each.std() ** 3 or 1))

    return len(values) >= 30 and values.min() > 0 and skewness(values) > max(1.5, 2 * abs(skewness(np.log(values))))


class Drift:
    """Counts the cells that are unlike any in training, a chunk at a time."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self.columns: list[Column] = [each for each in spec["columns"] if each["name"] != spec.get("order")]
        self.reach = 3 if "order" in spec else 0.1  # of a column's range: later rows may well grow beyond it
        self.rows = 0
        self.unlike = Counter[tuple[str, str]]()
        self.unseen = defaultdict[str, dict[str, None]](dict)

    def add(self, frame: Mapping[str, Values]) -> None:
        self.rows += len(next(iter(frame.values())))
        for column in self.columns:
            name = column["name"]
            values = frame[name]
            if "categories" in column:
                is_empty = np.asarray(values == "")
                is_unseen = (codes(values, column) < 0) & ~is_empty
                self.unlike[name, "empty"] += is_empty.sum() * (column.get("known_share", 1) > 0.9)
                self.unlike[name, UNSEEN] += is_unseen.sum()
                self.unseen[name] |= dict.fromkeys(values[is_unseen].unique()[:MOST_LISTED])
                continue
            self.unlike[name, "empty"] += 0 if column["has_missing"] else np.isnan(values).sum()
            if "date_format" not in column and not column.get("constant"):  # new dates are later ones
                low, high = column.get("range", [column["mean"] + each * column["std"] for each in (-6, 6)])
                distances = np.maximum(low - values, values - high) / (high - low or 1)
                wild = is_wild(values, column)
                self.unlike[name, f"far outside {low:.5g} to {high:.5g}, and read as its mean,"] += wild.sum()
                distances[wild] = 0
                self.unlike[name, f"far outside {low:.5g} to {high:.5g}"] += (distances > self.reach).sum()
                is_near = (distances > 0.1) & (distances <= self.reach)
                self.unlike[name, f"{SOMEWHAT}outside {low:.5g} to {high:.5g}"] += is_near.sum()

    def doubts(self) -> list[Doubt]:
        """A stop for most of a column, and then one line without a name for all that there is."""
        has_rare_ones = {each["name"] for each in self.columns if each.get("known_share", 1) <= 0.9}
        stops = []
        counts = []
        for (name, how), count in (+self.unlike).items():
            is_expected = how.startswith(SOMEWHAT) or (how == UNSEEN and name in has_rare_ones)
            if how == UNSEEN:
                how += f" ({a_few(list(self.unseen[name]), 3)})"
            counts.append(f"{name} is {how} in {count:,}")
            if 2 * count > self.rows and count >= FEWEST_ROWS and not is_expected:
                stops.append(("drift", f"{count / self.rows:.0%} of the column {name} is {how}, unlike in training."))
        more = f"; and {len(counts) - 8} more" if len(counts) > 8 else ""
        line = f"of {self.rows:,} rows, some are unlike those of training: {'; '.join(counts[:8])}{more}."
        return [*stops, ("", line)] if counts else stops
