"""Ridge regression on a table's features: every run's linear baseline, and the line that a forecast builds on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data import ridge
from common.data.splits import Split

PENALTIES = [1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e3, 1e4]  # the features are standardised
VALUES_AT_ONCE = 2**22


class Line(NamedTuple):
    weights: Tensor
    offset: Tensor
    spread: Tensor  # the deviation of what it leaves of the training targets


def fit(train: Split) -> Line:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that it rounds alike however many processes share the cores
    try:
        weights, offsets = solve(train, [best_penalty(train)])
        spread = (squared_errors(train, weights, offsets) / len(train)).sqrt()
    finally:
        torch.set_num_threads(threads)
    return Line(weights[0].float(), offsets[0].float(), spread[0].float())


def best_penalty(train: Split) -> float:
    """1, unless the rows are in the order of time and another halves the error on the later training rows."""
    if "trait_order" not in train.arrays or len(train) < 10:
        return 1.0
    rows = train.rows[np.argsort(train.arrays["trait_order"][train.rows], kind="stable")]
    earlier, later = (replace(train, rows=part) for part in np.split(rows, [len(rows) * 3 // 4]))
    errors = squared_errors(later, *solve(earlier, PENALTIES))
    return PENALTIES[errors.argmin()] if 2 * errors.min() < errors[PENALTIES.index(1.0)] else 1.0


def solve(train: Split, penalties: list[float]) -> tuple[Tensor, Tensor]:
    """The weights and the offset for each penalty."""
    slopes, offsets = ridge.solve(partial(weighted_pieces, train), penalties)
    return slopes[..., 0], offsets.flatten()


def weighted_pieces(train: Split) -> Iterator[ridge.Piece]:
    for rows, targets in pieces(train):
        yield rows, targets[:, None], torch.ones_like(targets[:, None])


def squared_errors(split: Split, weights: Tensor, offsets: Tensor) -> Tensor:
    errors = (rows @ weights.T + offsets - targets[:, None] for rows, targets in pieces(split))
    return torch.as_tensor(sum(each.square().sum(0) for each in errors))


def pieces(split: Split) -> Iterator[tuple[Tensor, Tensor]]:
    inputs = split.arrays["inputs"]
    for rows in np.array_split(np.sort(split.rows), 1 + len(split) * inputs.shape[1] // VALUES_AT_ONCE):
        yield torch.from_numpy(inputs[rows]).double(), torch.from_numpy(split.arrays["targets"][rows]).double()
