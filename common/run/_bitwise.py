"""--bitwise: a step's passes are added in their own order, whichever processes ran them.

An all-reduce adds in an order that depends on the number of processes. Here each process owns a slice of the
gradient instead, receives that slice of every pass, adds them one by one, and shares the total.
"""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from common.errors import UserError
from common.run._state import parameters_of
from common.run._statistics import Statistics
from common.run._updates import Updates


class OrderedSum:
    """Of lists of tensors, one list per pass, shaped and laid out like `models`. None stands for no gradient."""

    def __init__(self, models: list[Tensor], processes: int) -> None:
        self.models, self.processes = [torch.empty_like(each, device="meta") for each in models], processes
        self.starts = list(itertools.accumulate((16 * math.ceil(each.numel() / 16) for each in models), initial=0))
        length = math.ceil((self.starts[-1] + len(models)) / processes)  # a last entry each says whether it was given
        dtype = torch.float64 if any(each.dtype == torch.float64 for each in models) else torch.float32
        self.total = torch.zeros(length, dtype=dtype, device=models[0].device)
        self.sent = self.total.new_zeros(processes * length)
        self.received = torch.empty_like(self.sent) if processes > 1 else self.sent
        self.slots, self.given = self._unpack(self.sent)

    def _unpack(self, flat: Tensor) -> tuple[list[Tensor], Tensor]:
        slots = [flat.as_strided(each.shape, each.stride(), start) for each, start in zip(self.models, self.starts)]
        return slots, flat[self.starts[-1] :][: len(slots)]

    def add(self, tensors: list[Tensor | None], real: int) -> None:
        """Every process calls this at once. The first `real` of them count."""
        for slot, tensor in zip(self.slots, tensors):
            slot.zero_() if tensor is None else slot.copy_(tensor)
        self.given.copy_(torch.tensor([tensor is not None for tensor in tensors]))
        if self.processes > 1:
            dist.all_to_all_single(self.received, self.sent)
        for piece in self.received.view(self.processes, -1)[:real]:
            self.total += piece

    def take(self) -> list[Tensor | None]:
        whole = torch.empty_like(self.sent)
        if self.processes > 1:  # gloo's all-gather copies everything once more, so each owner broadcasts
            pieces = whole.view(self.processes, -1)
            pieces[dist.get_rank()] = self.total
            for work in [dist.broadcast(piece, owner, async_op=True) for owner, piece in enumerate(pieces)]:
                work.wait()  # type: ignore[union-attr]
        else:
            whole.copy_(self.total)
        self.total.zero_()
        slots, given = self._unpack(whole)
        return [slot.to(m.dtype) if count else None for slot, m, count in zip(slots, self.models, given.tolist())]


class BitwiseUpdates(Updates):
    several_passes = shares_statistics = True

    def connect(self) -> None:
        for replica in self.state.replicas:
            replica.require_backward_grad_sync = False

    def begin_epoch(self) -> None:
        self.statistics = Statistics(self.layers) if self.layers else None
        everything = itertools.chain(
            *(model.parameters() for model in self.state.models), *map(parameters_of, self.state.optimizers)
        )
        self.parameters = list(dict.fromkeys(everything))
        self.sums: list[OrderedSum] = []  # one for each call of `backward` in a pass
        summed = {id(buffer) for buffer in (self.statistics.buffers if self.statistics else [])}
        self.other_buffers = [
            (module, name)
            for module in self.state.modules
            for stored in [module.state_dict()]
            for name, buffer in module.named_buffers()
            if name in stored and id(buffer) not in summed
        ]

    def parts(self, real: int) -> int:
        return real

    def weight(self) -> float:
        return self.processes * self.accumulation / self.real if self.number < self.real else 0

    def begin_pass(self, number: int, real: int) -> None:
        super().begin_pass(number, real)
        self.versions = self._buffer_versions()
        self.counted: Tensor | None = None  # which BatchNorm layers an earlier `backward` of this pass has seen

    def _buffer_versions(self) -> list[tuple[int, int]]:
        buffers = (module.get_buffer(name) for module, name in self.other_buffers)
        return [(id(buffer), buffer._version) for buffer in buffers]

    def differentiate(self, loss: Tensor, **options: Any) -> None:
        for (_, name), before, now in zip(self.other_buffers, self.versions, self._buffer_versions()):
            if before != now:
                raise UserError(
                    f"the forward pass changes the buffer {name}, which would depend on the number of processes. "
                    "Update it after optimizer.step(), or leave out --bitwise."
                )
        earlier = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        change = [self.take_change(self.statistics)] if self.statistics else []
        loss, scaler = loss / self.real, self.accelerator.scaler
        (scaler.scale(loss) if scaler else loss).backward(**options)

        if self.backwards == len(self.sums):
            self.sums.append(OrderedSum([*self.parameters, *change], self.processes))
        ordered, first_of_turn = self.sums[self.backwards], self.number - self.number % self.processes
        if self.real > first_of_turn:
            ordered.add([*(parameter.grad for parameter in self.parameters), *change], self.real - first_of_turn)
        totals = ordered.take() if self.accelerator.sync_gradients else [None] * len(self.parameters)
        for parameter, kept, total in zip(self.parameters, earlier, totals):
            parameter.grad = kept if total is None else total if kept is None else kept + total
        if self.statistics and self.accelerator.sync_gradients:
            self.statistics.apply(totals[-1])  # type: ignore[arg-type]

    def take_change(self, statistics: Statistics) -> Tensor:
        # After the step's total is applied, a layer's second use would start from other values than in earlier passes.
        change = statistics.take_change(self.number, max(self.real, self.number + 1))
        used = change[-len(self.layers) :] > 0
        if self.counted is not None:
            change *= ~torch.cat([self.counted[statistics.layer_of], self.counted])
        self.counted = used if self.counted is None else self.counted | used
        return change

    def end_pass(self) -> None:
        super().end_pass()
        self.accumulating = []  # they are kept aside, where zero_grad does not reach
        if self.statistics:
            self.statistics.forget()  # forward passes that no backward pass followed
