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
    small = torch.empty(len(images), SIDE * SIDE, dtype=torch.half)
    pieces = 1 + images.size // 2**22
    for piece, place in zip(np.array_split(images, pieces), small.tensor_split(pieces)):
        pixels = torch.tensor(piece).permute(0, 3, 1, 2).float()
        grey = F.adaptive_avg_pool2d(pixels, SIDE).mean(1).flatten(1)
        place.copy_(F.normalize(grey - grey.mean(1, keepdim=True), eps=1))
    return small.view(-1, SIDE, SIDE)


def kinds(images: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """A number for each image, which its near copies share.

    Results go into arrays that are made beforehand. One kept from each block would pin the freed memory around it.
    """
    small = thumbnails(images)
    outlines = torch.empty(len(images), 2 * FREQUENCIES**2)
    for piece, place in zip(small.split(BLOCK), outlines.split(BLOCK)):
        place.copy_(outline(piece.float()))
    _, first, equal = np.unique(hashes, return_index=True, return_inverse=True)
    joined = first[equal]
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 if len(images) <= BLOCK else PASSES):
        order = (outlines @ torch.randn(outlines.shape[1], generator=generator)).argsort()
        partners = torch.tensor(joined)[:, None].repeat(1, 1 + NEIGHBOURS)
        for block in order.split(BLOCK):
            partners[block, : len(block)] = copies_among(block, outlines, small)
        joined = join(joined, partners.numpy())
    # So large a group is of images that only look alike, as X-rays of different chests do.
    is_too_large = np.bincount(joined)[joined] > max(20, len(images) / 5)
    return np.where(is_too_large, first[equal], joined)


def outline(small: Tensor) -> Tensor:
    """The strengths of the lowest frequencies, which no turn or mirror changes."""
    waves = torch.cos(torch.arange(FREQUENCIES)[:, None] * (torch.arange(SIDE) + 0.5) * math.pi / SIDE)
    strengths = (waves @ small @ waves.T).abs()
    return torch.cat([strengths.maximum(strengths.mT), strengths.minimum(strengths.mT)], 1).flatten(1)


def copies_among(block: Tensor, outlines: Tensor, small: Tensor) -> Tensor:
    """Each image's nearest neighbours, with the image itself in place of those that are no copies."""
    distances = torch.cdist(outlines[block], outlines[block])
    neighbours = block[distances.topk(min(1 + NEIGHBOURS, len(block)), largest=False).indices]
    own = small[block].float()
    views = torch.stack([each.rot90(turns, (1, 2)) for each in (own, own.mT) for turns in range(4)], 1)
    correlations = (small[neighbours].float().flatten(2) @ views.flatten(2).mT).amax(2)
    return torch.where(correlations > LEAST_CORRELATION, neighbours, block[:, None])


def join(groups: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """The groups, after each image's has been joined with those of its partners."""
    pairs = np.column_stack([groups.repeat(partners.shape[1]), groups[partners].flatten()])
    return components(len(groups), pairs)[groups]


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` things, the first that a chain of pairs leads to."""
    first = np.arange(count)
    while (ends := first[pairs[first[pairs[:, 0]] != first[pairs[:, 1]]]]).size:
        np.minimum.at(first, ends.max(1), ends.min(1))
        while not np.array_equal(first, first[first]):
            first = first[first]
    return first
