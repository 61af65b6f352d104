"""Segmenting a picture that is larger than the training size, a window at a time."""

import itertools
from collections.abc import Callable

import numpy as np
from torch import Tensor


def class_map_in_tiles(network: Callable[[Tensor], Tensor], pixels: Tensor, size: list[int]) -> np.ndarray:
    """Only one window's logits are held. Windows overlap, and each pixel is taken from well inside one."""
    winners = np.empty(pixels.shape[:2], np.uint16)
    for (rows, kept_rows), (columns, kept_columns) in itertools.product(*map(windows, winners.shape, size[::-1])):
        labels = network(pixels[None, rows, columns])[0].max(0).indices.cpu().numpy()
        winners[rows, columns][kept_rows, kept_columns] = labels[kept_rows, kept_columns]
    return winners


def windows(length: int, window: int) -> list[tuple[slice, slice]]:
    """Each window, and the part of it that replaces what the one before gave."""
    margin = window // 8
    starts = [*range(0, length - window, window - 2 * margin), max(0, length - window)]
    return [(slice(start, start + window), slice(margin if start else 0, None)) for start in starts]
