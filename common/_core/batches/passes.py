"""The cut of a batch into forward passes. Pass number i goes to process i % processes, and none is empty."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Pass(NamedTuple):
    offsets: list[int]  # into the batch
    weight: float  # of each sample: 0 in a stand-in, which only keeps its process in step with the others
    fresh: int  # how many of the first samples stand in no other place


@dataclass(frozen=True)
class Cut:
    processes: int
    limit: int | None  # on the samples in a pass
    usual_size: int = 0  # a shorter batch still takes as many turns as one of this size
    bitwise: bool = False  # the passes are then the same on any number of processes
    batchnorm: bool = False
    synced_batchnorm: bool = False

    def turns(self, size: int) -> int:
        """How many passes each process makes."""
        return math.ceil(max(size, self.usual_size) / (self.processes * self.limit)) if self.limit else 1

    @functools.lru_cache(64)  # noqa: B019
    def passes(self, size: int) -> tuple[list[Pass], int]:
        """All passes, and how many of them are real. The stand-ins come last."""
        slots = self.processes * self.turns(size)
        wanted = math.ceil(size / (self.limit or 1)) if self.bitwise else slots
        parts = [part.tolist() for part in np.array_split(np.arange(size), min(wanted, size))]
        passes = [Pass(part, 1, len(part)) for part in parts]
        if self.synced_batchnorm and (extra := len(parts) % self.processes):
            # A stand-in would count in the shared statistics, so every process takes all of the last few.
            rest = list(range(parts[-extra][0], size))
            copy = Pass(rest, 1 / self.processes, 0)
            passes[-extra:] = [copy._replace(fresh=len(rest))] + [copy] * (self.processes - 1)
        real = len(passes)
        passes += [Pass([0], 0, 0)] * (slots - real)
        if self.batchnorm:  # it refuses a lone sample; two copies at half weight have the same statistics
            for number in range(0 if size < 2 * wanted else real, slots):
                offsets, weight, fresh = passes[number]
                passes[number] = Pass(offsets * 2, weight / 2, fresh)
        return passes, real


class Turn(NamedTuple):
    """One run of the loop's body in this process."""

    batch: list[Any]  # the indices of the whole batch
    batch_number: int
    mine: Pass
    number: int  # of the pass
    real: int  # how many of the batch's passes are no stand-ins
    turns: int  # that each process takes for the batch
    last: bool  # of those
