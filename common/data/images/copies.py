"""Near copies among images, also turned or mirrored ones, in a time that grows as n log n."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 24  # of a thumbnail
LEAST_CORRELATION = 0.99
BLOCK = 2048  # images that are all compared with each other
NEIGHBOURS = 6
PASSES = 4
FREQUENCIES = 6


def thumbnails(images: np.ndarray) -> Tensor:
    """Grey, with a mean of 0 and a length of 1. A flat image has none, and so no copies."""
    pieces = []
    for piece in np.array_split(images, 1 + images.size // 2**24):
        pixels = torch.tensor(piece).permute(0, 3, 1, 2).float()
        grey = F.adaptive_avg_pool2d(pixels, SIDE).mean(1).flatten(1)
        pieces.append(F.normalize(grey - grey.mean(1, keepdim=True), eps=1).half())
    return torch.cat(pieces).view(-1, SIDE, SIDE)


def kinds(images: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """A number for each image, which its near copies share."""
    small = thumbnails(images)
    outlines = torch.cat([outline(piece.float()) for piece in small.split(BLOCK)])
    _, first, equal = np.unique(hashes, return_index=True, return_inverse=True)
    pairs = [np.column_stack([np.arange(len(images)), first[equal]])]
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 if len(images) <= BLOCK else PASSES):
        order = (outlines @ torch.randn(outlines.shape[1], generator=generator)).argsort()
        pairs += [copies_among(block, outlines, small) for block in order.split(BLOCK)]
    joined = components(len(images), np.concatenate(pairs))
    # So large a group is of images that only look alike, as X-rays of different chests do.
    is_too_large = np.bincount(joined)[joined] > max(20, len(images) / 5)
    return np.where(is_too_large, first[equal], joined)


def outline(small: Tensor) -> Tensor:
    """The strengths of the lowest frequencies, which no turn or mirror changes."""
    waves = torch.cos(torch.arange(FREQUENCIES)[:, None] * (torch.arange(SIDE) + 0.5) * math.pi / SIDE)
    strengths = (waves @ small @ waves.T).abs()
    return torch.cat([strengths.maximum(strengths.mT), strengths.minimum(strengths.mT)], 1).flatten(1)


def copies_among(block: Tensor, outlines: Tensor, small: Tensor) -> np.ndarray:
    distances = torch.cdist(outlines[block], outlines[block])
    neighbours = block[distances.topk(min(1 + NEIGHBOURS, len(block)), largest=False).indices]
    own = small[block].float()
    views = torch.stack([each.rot90(turns, (1, 2)) for each in (own, own.mT) for turns in range(4)], 1)
    correlations = (small[neighbours].float().flatten(2) @ views.flatten(2).mT).amax(2)
    pairs = torch.stack([block[:, None].expand_as(neighbours), neighbours], 2)
    return pairs[correlations > LEAST_CORRELATION].numpy()


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` things, the first that a chain of pairs leads to."""
    first = np.arange(count)
    while (ends := first[pairs[first[pairs[:, 0]] != first[pairs[:, 1]]]]).size:
        np.minimum.at(first, ends.max(1), ends.min(1))
        while not np.array_equal(first, first[first]):
            first = first[first]
    return first
