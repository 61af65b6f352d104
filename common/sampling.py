"""Which samples make up which step. A step depends on the seed and its number, never on the processes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class StepSampler:
    """One epoch's batches of keys, from `first_step` on. A key is `epoch * samples + index`: it names the sample
    and fixes its augmentation.

    The scripts take `global_batches`. Iterating gives each as micro-batches, for loops that deal those out themselves.
    """

    samples: int
    global_batch: int
    processes: int = 1
    batch_limit: int | None = None
    seed: int | None = None  # None keeps the stored order
    first_step: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.global_batch)

    @property
    def accumulation(self) -> int:
        largest = min(self.global_batch, self.samples)
        return math.ceil(largest / (self.processes * (self.batch_limit or largest)))

    def global_batches(self) -> Iterator[np.ndarray]:
        epoch, done = divmod(self.first_step, self.steps_per_epoch)
        keys = np.arange(self.samples) + epoch * self.samples
        if self.seed is not None:
            np.random.default_rng([self.seed, epoch]).shuffle(keys)
        for start in range(done * self.global_batch, self.samples, self.global_batch):
            yield keys[start : start + self.global_batch]

    def __iter__(self) -> Iterator[list[int]]:
        for keys in self.global_batches():
            for part in np.array_split(keys, self.processes * self.accumulation):
                yield part.tolist()

    def __len__(self) -> int:
        steps_left = self.steps_per_epoch - self.first_step % self.steps_per_epoch
        return steps_left * self.processes * self.accumulation


def uniform_draws(keys: Tensor, seed: int, count: int) -> Tensor:
    """`count` numbers in [0, 1) per key: a hash, so they are the same in any batch and on any device."""

    def mix(bits: Tensor) -> Tensor:
        for _ in range(2):
            bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        return bits ^ (bits >> 16)

    bits = mix(mix(keys & 0xFFFFFFFF) ^ seed)[:, None] + torch.arange(count, device=keys.device) * 0x3779B9
    return (mix(bits) >> 8) / 2**24
