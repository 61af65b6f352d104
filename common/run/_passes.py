"""The cut of a step into forward passes, none of them empty."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common.sampling import StepSampler


class Pass(NamedTuple):
    keys: np.ndarray
    weight: float  # of each sample: 0 in a stand-in, which only keeps its process in step with the others


@dataclass
class PassSampler(StepSampler):
    """Pass number i of a step goes to process i % processes. The stand-ins come last."""

    bitwise: bool = False
    batchnorm: bool = False
    synced_batchnorm: bool = False

    def passes(self, keys: np.ndarray) -> list[Pass]:
        slots = self.processes * self.accumulation
        count = math.ceil(len(keys) / (self.batch_limit or 1)) if self.bitwise else slots
        parts = np.array_split(keys, min(count, len(keys))) if count > 1 else [keys]
        passes = [Pass(part, 1) for part in parts]
        if self.synced_batchnorm and (extra := len(parts) % self.processes):
            # A stand-in would count in the shared statistics, so every process takes all of the last few.
            passes[-extra:] = [Pass(np.concatenate(parts[-extra:]), 1 / self.processes)] * self.processes
        passes += [Pass(keys[:1], 0)] * (slots - len(passes))
        if self.batchnorm:  # it refuses a lone sample; two copies at half weight have the same statistics
            lone = len(keys) < 2 * count
            passes = [
                Pass(np.tile(k, 2), weight / 2) if lone or not weight else Pass(k, weight) for k, weight in passes
            ]
        return passes

    def __iter__(self) -> Iterator[list[int]]:
        for keys in self.global_batches():
            for each in self.passes(keys):
                yield each.keys.tolist()
