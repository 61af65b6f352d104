"""Ridge regression over the rows or over the features, whichever are fewer."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Piece = tuple[Tensor, Tensor, Tensor]  # some rows' features (N, F), targets (N, T) and weights (N, 1)


def solve(pieces: Callable[[], Iterable[Piece]], penalties: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The slopes (P, F, T) and the offsets (P, 1, T). It reads the pieces twice, and holds few of them at once."""
    count = 0
    zero = torch.zeros((), dtype=torch.float64)
    total = zero
    feature_sum = zero
    target_sum = zero
    for features, targets, weights in pieces():
        count += len(weights)
        total = total + weights.sum()
        feature_sum = feature_sum + weights.T @ features
        target_sum = target_sum + weights.T @ targets
    feature_mean = feature_sum / total
    target_mean = target_sum / total
    centred = (
        (weights.sqrt() * (features - feature_mean), weights.sqrt() * (targets - target_mean))
        for features, targets, weights in pieces()
    )
    if count < feature_mean.shape[1]:
        features, targets = map(torch.cat, zip(*centred))
        slopes = features.T @ solutions(features @ features.T, targets, penalties)
    else:
        products = zero
        covariances = zero
        for features, targets in centred:
            products = products + features.T @ features
            covariances = covariances + features.T @ targets
        slopes = solutions(products, covariances, penalties)
    return slopes, target_mean - feature_mean @ slopes


def solutions(matrix: Tensor, targets: Tensor, penalties: Sequence[float]) -> Tensor:
    """A dozen Cholesky factors cost less than one set of eigenvectors."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype)
    factors = (torch.linalg.cholesky(matrix.add(identity, alpha=penalty)) for penalty in penalties)
    return torch.stack([torch.cholesky_solve(targets, factor) for factor in factors])
