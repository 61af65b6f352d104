"""Ridge regression on a table's features: every run's linear baseline, and the line that a forecast builds on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    means = sum(torch.column_stack(piece).sum(0) for piece in pieces(train)) / torch.tensor(len(train))
    centred = (torch.column_stack(piece) - means for piece in pieces(train))  # the target is the last column
    if len(train) < len(means):  # then the system over the rows is the smaller one
        rows, targets = torch.cat(list(centred)).tensor_split([-1], dim=1)
        weights = solutions(rows @ rows.T, targets[:, 0], penalties) @ rows
    else:
        products = torch.as_tensor(sum(piece.T @ piece for piece in centred))
        weights = solutions(products[:-1, :-1], products[:-1, -1], penalties)
    return weights, means[-1] - weights @ means[:-1]


def solutions(matrix: Tensor, vector: Tensor, penalties: list[float]) -> Tensor:
    return torch.stack([torch.linalg.solve(matrix + each * torch.eye(len(matrix)), vector) for each in penalties])


def squared_errors(split: Split, weights: Tensor, offsets: Tensor) -> Tensor:
    errors = (rows @ weights.T + offsets - targets[:, None] for rows, targets in pieces(split))
    return torch.as_tensor(sum(each.square().sum(0) for each in errors))


def pieces(split: Split) -> Iterator[tuple[Tensor, Tensor]]:
    inputs = split.arrays["inputs"]
    for rows in np.array_split(np.sort(split.rows), 1 + len(split) * inputs.shape[1] // VALUES_AT_ONCE):
        yield torch.from_numpy(inputs[rows]).double(), torch.from_numpy(split.arrays["targets"][rows]).double()
