"""Gradients that have the same bytes on any number of processes."""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..batches.micro_batches import MicroBatch
from ..errors import UserError
from ..saving.state import TrainingState
from .batchnorm import Statistics
from .gradients import Amount, GradientList, Gradients, GradientSum, MicroStep
from .ordered_sum import OrderedSum
from .replicas import Replica


class BitwiseGradients(Gradients):
    """Ordered sums take the place of DDP's reduction."""

    always_accumulates = True

    def __init__(self, accelerator: Accelerator, state: TrainingState, replicas: list[Replica]) -> None:
        super().__init__(accelerator, state, replicas)
        self.statistics_sums: dict[int, OrderedSum] = {}  # by call of `backward`
        self.counted: Tensor | None = None  # the statistics that an earlier `backward` of this body has taken
        self.other_buffers: list[tuple[nn.Module, str]] = []
        self.versions: list[tuple[int, int]] = []

    def connect(self) -> None:
        if self.statistics.synced:
            raise UserError("bitwise cannot go with SyncBatchNorm, whose batches depend on the number of processes.")
        # Under DDP, dynamo cuts the graph at the buckets, and may then round otherwise.
        torch._dynamo.config.optimize_ddp = False  # torch's documented switch, despite the underscore
        self.set_reducing(True)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self.statistics_sums = {}
        summed = set(map(id, self.statistics.running.buffers)) if self.statistics.running else set()
        self.other_buffers = []
        for module in self.state.modules:
            saved = module.state_dict()
            names = [name for name, buffer in module.named_buffers() if name in saved and id(buffer) not in summed]
            self.other_buffers += [(module, name) for name in names]

    def set_reducing(self, reducing: bool) -> None:
        super().set_reducing(False)
        self.accelerator.sync_gradients = reducing

    def begin_micro_batch(self, micro_batch: MicroBatch, closes_step: bool) -> MicroStep:
        self.versions = self.buffer_versions()
        self.counted = None
        return super().begin_micro_batch(micro_batch, closes_step)

    def buffer_versions(self) -> list[tuple[int, int]]:
        buffers = (module.get_buffer(name) for module, name in self.other_buffers)
        return [(id(buffer), buffer._version) for buffer in buffers]  # private: nothing else tells without a copy

    def add_to(
        self, running: GradientSum, loss: Tensor, weight: Amount, options: dict[str, Any]
    ) -> GradientList | None:
        for (_, name), before, now in zip(self.other_buffers, self.versions, self.buffer_versions()):
            if before != now:
                raise UserError(
                    f"the forward pass changes the buffer {name}, which would depend on the number of processes. "
                    "Update it after optimizer.step(), or leave out bitwise."
                )
        self.run_backward(loss, weight, options)
        parameters = self.parameters.all
        trained = [each for each in parameters if each.requires_grad]
        gradients = [gradient for each, gradient in zip(parameters, self.take_gradients()) if each.requires_grad]
        micro_batch = self.micro_step.micro_batch
        on_rank_0 = micro_batch.number - micro_batch.number % self.processes
        real = micro_batch.real - on_rank_0  # among the micro-batches that the processes have now
        running.ordered = running.ordered or OrderedSum([*trained], self.processes)
        if real > 0:
            running.ordered.add(gradients, real)
        if self.statistics.running:
            self.add_statistics(self.statistics.running, real)
        if not self.micro_step.closes_step:
            return None
        totals = dict(zip(trained, self.in_own_layout(trained, running.ordered.result())))
        return [totals.get(each) for each in parameters]

    def add_statistics(self, statistics: Statistics, real: int) -> None:
        micro_batch = self.micro_step.micro_batch
        change = statistics.take_change(micro_batch.number, max(micro_batch.real, micro_batch.number + 1))
        # In the batch's last micro-batch, a layer's second use would start from other values than in the earlier ones.
        called = statistics.layers_in(change)
        if self.counted is not None:
            change *= ~self.counted
            called |= self.counted
        self.counted = called
        ordered = self.statistics_sums.pop(self.micro_step.backwards, None) or OrderedSum([change], self.processes)
        if real > 0:
            ordered.add([change], real)
        if micro_batch.last:
            statistics.apply(ordered.result()[0])  # type: ignore[arg-type]
        else:
            self.statistics_sums[self.micro_step.backwards] = ordered

    def end_micro_batch(self) -> None:
        super().end_micro_batch()
        if self.statistics.running:
            self.statistics.running.forget()  # forward passes that no backward pass followed
