"""Mends a random hold-out that has missed a class, by swapping samples between the two sides."""

import functools
from collections import Counter
from collections.abc import Callable

import numpy as np


class Side:
    def __init__(self, rows: np.ndarray, classes_in: Callable[[int], list[int]]) -> None:
        self.rows = rows
        self.classes_in = classes_in
        self.counts = Counter(label for row in rows.tolist() for label in classes_in(row))

    def rarest_count(self, row: int) -> float:
        """Above 1, this side loses no class with the row."""
        return min((self.counts[label] for label in self.classes_in(row)), default=np.inf)

    def put(self, place: int, row: int) -> None:
        self.counts.subtract(self.classes_in(self.rows[place]))
        self.counts.update(self.classes_in(row))
        self.rows[place] = row


def spread_classes(targets: np.ndarray, kept: np.ndarray, held: np.ndarray) -> None:
    """Changes `kept` and `held` in place, until both have every class that they can. Training comes first."""
    if targets.ndim == 1 and np.array_equal(np.unique(targets[kept]), np.unique(targets[held])):
        return

    @functools.cache
    def classes_in(row: int) -> list[int]:
        return np.flatnonzero(np.bincount(np.ravel(targets[row]) + 1)[1:]).tolist()  # -1 is unlabelled

    training = Side(kept, classes_in)
    validation = Side(held, classes_in)
    fill_gaps(training, validation, may_drain=True)
    fill_gaps(validation, training, may_drain=False)


def fill_gaps(needy: Side, giver: Side, may_drain: bool) -> None:
    for label in sorted(label for label, count in giver.counts.items() if count > 0):
        if needy.counts[label]:
            continue
        offers = (place for place, row in enumerate(giver.rows.tolist()) if label in giver.classes_in(row))
        offer = next((place for place in offers if may_drain or giver.rarest_count(giver.rows[place]) > 1), None)
        # In return goes the sample that is missed least.
        spare = int(np.argmax([needy.rarest_count(row) for row in needy.rows.tolist()]))
        if offer is not None and needy.rarest_count(needy.rows[spare]) > 1:
            given = giver.rows[offer]
            returned = needy.rows[spare]
            needy.put(spare, given)
            giver.put(offer, returned)
