"""Updates that give the same bytes on any number of processes."""

from typing import Any

import torch
from torch import Tensor

from ..batches.passes import Turn
from ..errors import UserError
from .batchnorm import Statistics
from .ordered_sum import OrderedSum
from .updates import Gradients, Tally, Updates


class BitwiseUpdates(Updates):
    """Ordered sums take the place of DDP's reduction."""

    def connect(self) -> None:
        if self.synced:
            raise UserError("bitwise cannot go with SyncBatchNorm, whose batches depend on the number of processes.")
        if self.compiled:  # under DDP, dynamo cuts the graph at the buckets, and may then round otherwise
            torch._dynamo.config.optimize_ddp = False  # torch's documented switch, despite the underscore
        self.set_reducing(True)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self.shares_statistics = bool(self.statistics)
        self.statistics_sums: dict[int, OrderedSum] = {}  # by call of `backward`
        summed = {id(buffer) for buffer in (self.statistics.buffers if self.statistics else [])}
        self.other_buffers = [
            (module, name)
            for module in self.state.modules
            for stored in [module.state_dict()]
            for name, buffer in module.named_buffers()
            if name in stored and id(buffer) not in summed
        ]

    def set_reducing(self, reducing: bool) -> None:
        super().set_reducing(False)
        self.accelerator.sync_gradients = reducing

    def begin_pass(self, turn: Turn, closes_update: bool) -> None:
        super().begin_pass(turn, closes_update)
        self.several_passes, self.versions = True, self.buffer_versions()
        self.counted: Tensor | None = None  # the statistics that an earlier `backward` of this pass has taken

    def buffer_versions(self) -> list[tuple[int, int]]:
        buffers = (module.get_buffer(name) for module, name in self.other_buffers)
        return [(id(buffer), buffer._version) for buffer in buffers]  # private: nothing else tells without a copy

    def add_to(self, tally: Tally, loss: Tensor, weight: float, options: dict[str, Any]) -> Gradients | None:
        for (_, name), before, now in zip(self.other_buffers, self.versions, self.buffer_versions()):
            if before != now:
                raise UserError(
                    f"the forward pass changes the buffer {name}, which would depend on the number of processes. "
                    "Update it after optimizer.step(), or leave out bitwise."
                )
        self.run_backward(loss, weight, options)
        trained = [each for each in self.parameters if each.requires_grad]
        gradients = [g for each, g in zip(self.parameters, self.take_gradients()) if each.requires_grad]
        real = self.turn.real - self.turn.number + self.turn.number % self.processes  # among this turn's passes
        tally.ordered = tally.ordered or OrderedSum([*trained], self.processes)
        if real > 0:
            tally.ordered.add(gradients, real)
        if self.statistics:
            self.add_statistics(self.statistics, real)
        if not self.closing:
            return None
        totals = dict(zip(trained, self.in_own_layout(trained, tally.ordered.result())))
        return [totals.get(each) for each in self.parameters]

    def add_statistics(self, statistics: Statistics, real: int) -> None:
        change = statistics.take_change(self.turn.number, max(self.turn.real, self.turn.number + 1))
        # In the batch's last turn, a layer's second use would start from other values than in the earlier turns.
        called = statistics.layers_in(change)
        if self.counted is not None:
            change *= ~self.counted
        self.counted = called if self.counted is None else self.counted | called
        ordered = self.statistics_sums.pop(self.backwards, None) or OrderedSum([change], self.processes)
        if real > 0:
            ordered.add([change], real)
        if self.turn.last:
            statistics.apply(ordered.result()[0])  # type: ignore[arg-type]
        else:
            self.statistics_sums[self.backwards] = ordered

    def end_pass(self) -> None:
        super().end_pass()
        if self.statistics:
            self.statistics.forget()  # forward passes that no backward pass followed
