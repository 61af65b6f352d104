"""Which samples make up which step. A step depends on the seed and its number, never on the processes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class ShuffledKeys:
    """A batch sampler, whose order follows the seed and the epoch.

    A key is `epoch * samples + index`: it is the sample's id, and seeds its augmentation.
    """

    samples: int
    batch_size: int
    seed: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        keys = np.arange(self.samples) + self.epoch * self.samples
        np.random.default_rng([self.seed, self.epoch]).shuffle(keys)
        for start in range(0, self.samples, self.batch_size):
            yield keys[start : start + self.batch_size].tolist()


def uniform_draws(keys: Tensor, seed: int, count: int) -> Tensor:
    """`count` numbers in [0, 1) per key: a hash, so they are the same in any batch and on any device."""

    def mix(bits: Tensor) -> Tensor:
        for _ in range(2):
            bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        return bits ^ (bits >> 16)

    bits = mix(mix(keys & 0xFFFFFFFF) ^ seed)[:, None] + torch.arange(count, device=keys.device) * 0x3779B9
    return (mix(bits) >> 8) / 2**24
