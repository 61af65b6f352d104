"""A sum over passes in their own order, whichever processes ran them.

An all-reduce adds in an order that depends on the number of processes. Here each process owns a slice of the
gradient instead, receives that slice of every pass, adds them one by one, and shares the total.
"""

import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor

PIECE = 2**22  # numbers in flight at a time


class OrderedSum:
    """Of lists of tensors, one list per pass, shaped and laid out like `models`. None stands for no gradient."""

    def __init__(self, models: list[Tensor], processes: int) -> None:
        self.models, self.processes = [torch.empty_like(each, device="meta") for each in models], processes
        self.starts = list(itertools.accumulate((16 * math.ceil(each.numel() / 16) for each in models), initial=0))
        length = math.ceil((self.starts[-1] + len(models)) / processes)  # a last entry each says whether it was given
        dtype = torch.float64 if any(each.dtype == torch.float64 for each in models) else torch.float32
        self.total = torch.zeros(length, dtype=dtype, device=models[0].device)

    def unpack(self, flat: Tensor) -> tuple[list[Tensor], Tensor]:
        slots = [flat.as_strided(each.shape, each.stride(), start) for each, start in zip(self.models, self.starts)]
        return slots, flat[self.starts[-1] :][: len(slots)]

    def add(self, tensors: list[Tensor | None], real: int) -> None:
        """Every process calls this at once, and the first `real` of them count. It empties the list, to free memory."""
        sent = self.total if self.processes == 1 else self.total.new_zeros(self.processes * len(self.total))
        slots, given = self.unpack(sent)
        given += torch.tensor([tensor is not None for tensor in tensors]).to(given.device)
        for slot in reversed(slots):
            if (tensor := tensors.pop()) is not None:
                slot += tensor
        if self.processes == 1:
            return
        width = max(1, PIECE // self.processes)
        for total, columns in zip(self.total.split(width), sent.view(self.processes, -1).split(width, dim=1)):
            received = columns.new_empty(columns.shape)
            dist.all_to_all_single(received, columns.contiguous())
            for row in received[:real]:
                total += row

    def result(self) -> list[Tensor | None]:
        whole = self.total
        if self.processes > 1:  # gloo's all-gather copies everything once more, so each owner broadcasts
            whole = self.total.new_empty(self.processes * len(self.total))
            slices = whole.view(self.processes, -1)
            slices[dist.get_rank()] = self.total
            for work in [dist.broadcast(each, owner, async_op=True) for owner, each in enumerate(slices)]:
                work.wait()  # type: ignore[union-attr]
        slots, given = self.unpack(whole)
        return [slot.to(m.dtype) if count else None for slot, m, count in zip(slots, self.models, given.tolist())]
