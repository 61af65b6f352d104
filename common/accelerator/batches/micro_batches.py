"""How a batch is split into micro-batches. Number i goes to rank i % processes, and none is empty."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class BatchSlice(NamedTuple):
    """The samples of one micro-batch."""

    offsets: list[int]  # into the batch
    weight: float  # of each sample: 0 for a padding sample, which only keeps its process in step with the others
    unique: int  # how many of the first samples stand in no other place


PADDING = BatchSlice([0], 0, 0)


@dataclass(frozen=True)
class Splitter:
    processes: int
    limit: int | None  # on the samples in a micro-batch
    usual_size: int = (
        0  # a shorter batch is split into as many micro-batches as one of this size, if it has the samples
    )
    bitwise: bool = False  # the micro-batches are then the same on any number of processes
    batchnorm: bool = False
    synced_batchnorm: bool = False

    def wanted(self, size: int) -> int:
        """How many micro-batches a batch is split into, if it has that many samples."""
        if not self.limit:
            return self.processes
        if self.bitwise:
            return math.ceil(size / self.limit)
        return self.processes * math.ceil(max(size, self.usual_size) / (self.processes * self.limit))

    def per_process(self, size: int) -> int:
        """How many micro-batches each process takes. In each round, some process has a sample."""
        return math.ceil(min(self.wanted(size), size) / self.processes)

    @functools.lru_cache(64)  # noqa: B019
    def split(self, size: int) -> tuple[list[BatchSlice], int]:
        """All micro-batches, and how many of them are real. The padding comes last."""
        slots = self.processes * self.per_process(size)
        wanted = self.wanted(size)
        pieces = np.array_split(np.arange(size), min(wanted, size))
        parts = [BatchSlice(piece.tolist(), 1, len(piece)) for piece in pieces]
        if self.synced_batchnorm and (extra := len(parts) % self.processes):
            # Padding would count in the shared statistics, so every process takes all of the last few samples.
            rest = list(range(parts[-extra].offsets[0], size))
            copy = BatchSlice(rest, 1 / self.processes, 0)
            parts[-extra:] = [copy._replace(unique=len(rest))] + [copy] * (self.processes - 1)
        real = len(parts)
        parts += [PADDING] * (slots - real)
        if self.batchnorm:  # it refuses a lone sample; two copies at half weight have the same statistics
            first_doubled = 0 if size < 2 * wanted else real
            for number in range(first_doubled, slots):
                offsets, weight, unique = parts[number]
                parts[number] = BatchSlice(offsets * 2, weight / 2, unique)
        return parts, real


class MicroBatch(NamedTuple):
    """One run of a loop's body in this process."""

    batch: list[Any]  # the indices of the whole batch
    batch_number: int
    slice: BatchSlice
    number: int  # within the batch, over all processes
    real: int  # how many of the batch's micro-batches are no padding
    per_process: int
    first: bool  # of this process's micro-batches for the batch
    last: bool
