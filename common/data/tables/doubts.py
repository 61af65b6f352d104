"""What in a column is more likely a mistake than a measurement."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from common.data.tables.columns import Column, Values, codes
from common.errors import a_few

Doubt = tuple[str, str]  # its name for --accept, and what is doubted


def sentinel(name: str, values: np.ndarray) -> list[Doubt]:
    """A value that is repeated, and lies far beyond all the others, often stands for 'not measured'."""
    values = values[:: 1 + len(values) // 100_000]
    for end in np.fmin.reduce(values), np.fmax.reduce(values):
        if (count := np.count_nonzero(values == end)) >= max(3, len(values) / 200):
            rest = values[(values != end) & ~np.isnan(values)]
            # Zero is as often a true "none", so it must lie further out.
            if len(np.unique(rest)) > 10 and np.abs(rest - end).min() > (3 if end == 0 else 1) * rest.std():
                share = f"{count / len(values):.0%} of the column {name} is {end:.10g}, far from its other values."
                return [("sentinels", f"{share} If that stands for a gap, pass --missing {end:.10g}")]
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

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns
        self.rows = 0
        self.unlike = Counter[tuple[str, str]]()
        self.examples: dict[str, str] = {}

    def add(self, frame: Mapping[str, Values]) -> None:
        self.rows += len(frame[self.columns[0]["name"]])
        for column in self.columns:
            name = column["name"]
            values = frame[name]
            if "categories" in column:
                is_empty = np.asarray(values == "")
                unseen = (codes(values, column) < 0) & ~is_empty
                if column.get("known_share", 1) > 0.9:
                    self.unlike[name, "empty"] += is_empty.sum()
                    self.unlike[name, "of categories that training has not seen"] += unseen.sum()
                    self.examples.setdefault(
                        name, f"{a_few(values[unseen].unique(), 3)}, for {a_few(column['categories'], 3)}"
                    )
                continue
            self.unlike[name, "empty"] += 0 if column["has_missing"] else np.isnan(values).sum()
            if "date_format" not in column and not column.get("constant"):  # new dates are later ones
                low, high = column.get("range", [column["mean"] + each * column["std"] for each in (-6, 6)])
                margin = (high - low) / 10
                self.unlike[name, "outside the range of training"] += (
                    (values < low - margin) | (values > high + margin)
                ).sum()
                self.examples[name] = f"{low:.5g} to {high:.5g}"

    def doubts(self) -> list[Doubt]:
        return [
            (
                "drift",
                f"{count / self.rows:.0%} of the column {name} is {how}"
                + f" ({self.examples.get(name)})" * (how != "empty")
                + ".",
            )
            for (name, how), count in self.unlike.items()
            if 2 * count > self.rows
        ]
