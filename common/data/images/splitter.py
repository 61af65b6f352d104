"""Deals units of images out to the sides of a hold-out, or to its folds, so that each class gives each its share."""

import numpy as np

from common.data.images.families import Series

UNDEALT = -1
FORESIGHT = 0.75  # of a unit's weight: at 0.5 a large unit overfills a small side, and at 1 that side falls short


def split(units: np.ndarray, labels: np.ndarray, series: list[Series], shares: np.ndarray) -> np.ndarray:
    """Each image's side. The units that lie within one series go in stretches, and the others one by one."""
    sides = np.full(len(units), UNDEALT)  # by unit
    whole_sizes = np.bincount(units)
    for rows, stretches in series:
        own, first, sizes = np.unique(units[rows], return_index=True, return_counts=True)
        inside = [each for each in first.argsort() if sizes[each] == whole_sizes[own[each]]]
        if len(inside) >= max(3, len(shares)):
            order = np.take(inside, (middles(sizes[inside]) * stretches % 1).argsort(kind="stable"))
            sides[own[order]] = np.searchsorted(shares.cumsum()[:-1], middles(sizes[order]), "right")
    is_left = sides[units] == UNDEALT
    for unit, side in deal(units[is_left], labels[is_left], shares).items():
        sides[unit] = side
    return sides[units]


def middles(sizes: np.ndarray) -> np.ndarray:
    """From 0 to 1, when these are laid end to end."""
    return (sizes.cumsum() - sizes / 2) / sizes.sum()


def deal(units: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> dict[int, int]:
    """The weightiest first, each to the side that is furthest from its share of the unit's classes."""
    labels = np.concatenate([labels + 1, np.zeros_like(labels)])  # the class 0 is the whole
    pairs, counts = np.unique(np.column_stack([np.tile(units, 2), labels]), axis=0, return_counts=True)
    distinct, starts = np.unique(pairs[:, 0], return_index=True)
    classes = np.split(pairs[:, 1], starts[1:])
    weights = np.split(counts / np.bincount(labels)[pairs[:, 1]], starts[1:])
    given = np.zeros((len(shares), labels.max(initial=0) + 1))
    sides = {}
    for each in sorted(np.random.RandomState(0).permutation(len(distinct)), key=lambda each: -weights[each].max()):
        own = given[:, classes[each]]
        costs = (own + FORESIGHT * weights[each]) @ weights[each] / shares
        # A side that has nothing of these classes gets their last unit, unless that is their only one.
        is_last = (own.sum(0) + weights[each] > 1 - 1e-9) & own.any(0)
        costs[~own[:, 1:].any(1) & is_last[1:].all() | ~own.any(1) & is_last[0]] -= 1e9
        sides[distinct[each]] = side = int(costs.argmin())
        given[side, classes[each]] += weights[each]
    return sides
