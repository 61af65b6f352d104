"""A sum over micro-batches in their own order, whichever processes ran them.

An all-reduce adds in an order that depends on the number of processes. Here each process owns a slice of the
gradient instead, receives that slice of every micro-batch, adds them one by one, and shares the total.
"""

import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor

from ..processes.exchange import upload

PIECE = 2**22  # numbers in flight at a time


class OrderedSum:
    """Of lists of tensors, one per micro-batch, shaped and laid out like `models`. None stands for no gradient."""

    def __init__(self, models: list[Tensor], processes: int) -> None:
        self.dtypes = [each.dtype for each in models]
        self.processes = processes
        self.rank = dist.get_rank() if processes > 1 else 0
        layouts = [torch.empty_like(each, device="meta") for each in models]
        starts = list(itertools.accumulate((16 * math.ceil(each.numel() / 16) for each in models), initial=0))
        length = math.ceil((starts[-1] + len(models)) / processes)  # a last entry each says whether it was given
        dtype = torch.float64 if torch.float64 in self.dtypes else torch.float32
        self.total = torch.zeros(length, dtype=dtype, device=models[0].device)
        # One block holds each micro-batch in turn and then the result, since a fresh one costs a page fault per page.
        self.whole = self.total if processes == 1 else self.total.new_empty(processes * length)
        self.slices = self.whole.view(processes, -1)
        self.slots = [self.whole.as_strided(each.shape, each.stride(), start) for each, start in zip(layouts, starts)]
        self.given = self.whole[starts[-1] :][: len(models)]
        self.given_here = [False] * len(models)

    def add(self, tensors: list[Tensor | None], real: int) -> None:
        """Every process calls this at once, and the first `real` of them count. It empties the list, to free memory."""
        if self.processes > 1:
            self.whole.zero_()
        given = [tensor is not None for tensor in tensors]
        self.given += upload(torch.tensor(given), self.given.device)
        if self.rank < real:
            self.given_here = [earlier or now for earlier, now in zip(self.given_here, given)]
        for slot in reversed(self.slots):
            if (tensor := tensors.pop()) is not None:
                slot += tensor
        if self.processes == 1:
            return
        width = max(1, PIECE // self.processes)
        for total, columns in zip(self.total.split(width), self.slices.split(width, dim=1)):
            received = columns.new_empty(columns.shape)
            dist.all_to_all_single(received, columns.contiguous())
            for row in received[:real]:
                total += row

    def result(self) -> list[Tensor | None]:
        """Ends the sum: a later `add` would overwrite what this returns."""
        if self.processes > 1:  # gloo's all-gather copies everything once more, so each owner broadcasts
            self.slices[self.rank] = self.total
            for work in [dist.broadcast(each, owner, async_op=True) for owner, each in enumerate(self.slices)]:
                work.wait()  # type: ignore[union-attr]
        known = self.processes == 1 or all(self.given_here)
        counts = self.given_here if known else self.given.tolist()  # reading them makes the host wait
        return [slot.to(dtype) if count else None for slot, dtype, count in zip(self.slots, self.dtypes, counts)]
