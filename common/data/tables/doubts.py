"""What in a column is more likely a mistake than a measurement."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from common.data.tables.columns import Column, Values
from common.data.tables.encoding import codes
from common.errors import MOST_LISTED, a_few

FEWEST_ROWS = 10  # that drift stops for
UNSEEN = "of an unseen category"
SOMEWHAT = "somewhat "

Doubt = tuple[str, str]  # its name for --accept, and what is doubted


def sentinel(name: str, values: np.ndarray) -> list[Doubt]:
    """A repeated value that looks like a code, and lies far beyond all the others, often stands for 'not measured'."""
    values = values[:: 1 + len(values) // 100_000]
    for end in np.fmin.reduce(values), np.fmax.reduce(values):
        if (count := np.count_nonzero(values == end)) >= max(3, len(values) / 200):
            rest = values[(values != end) & ~np.isnan(values)]
            is_code = re.fullmatch(r"-999+(\.9+)?|9999+(\.9+)?", f"{end:.10g}") or end < 0 <= rest.min(initial=0)
            if is_code and len(np.unique(rest)) > 10 and np.abs(rest - end).min() > rest.std():
                share = f"{count / len(values):.0%} of the column {name} is {end:.10g}, far from its other values."
                return [("sentinels", f"{share} If that stands for a gap, pass --missing '{name}={end:.10g}'")]
    return []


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
