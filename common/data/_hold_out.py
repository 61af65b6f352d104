"""Mends a random hold-out that has missed a class."""

import functools
from collections import Counter

import numpy as np


def spread_classes(targets: np.ndarray, kept: np.ndarray, held: np.ndarray) -> None:
    """Swaps rows, in place, until both sides have every class that they can. Training comes first."""
    if targets.ndim == 1 and np.array_equal(np.unique(targets[kept]), np.unique(targets[held])):
        return

    @functools.cache
    def classes_in(row: int) -> list[int]:
        return np.flatnonzero(np.bincount(np.ravel(targets[row]) + 1)[1:]).tolist()  # -1 is unlabelled

    sides = [(rows, Counter(label for row in rows.tolist() for label in classes_in(row))) for rows in (kept, held)]
    for (needy, has), (rich, spares) in sides, sides[::-1]:
        for label in sorted(+spares):
            if has[label]:
                continue
            givers = (n for n, row in enumerate(rich.tolist()) if label in classes_in(row))
            giver = next((n for n in givers if needy is kept or all(spares[c] > 1 for c in classes_in(rich[n]))), None)
            # In return goes the sample that is missed least.
            plenty = [min((has[c] for c in classes_in(row)), default=np.inf) for row in needy.tolist()]
            if giver is not None and plenty[taker := int(np.argmax(plenty))] > 1:
                for counts, gained, lost in (has, rich[giver], needy[taker]), (spares, needy[taker], rich[giver]):
                    counts.update(classes_in(gained))
                    counts.subtract(classes_in(lost))
                needy[taker], rich[giver] = rich[giver], needy[taker]
