"""What stands behind `accelerator.backward`: from an update's micro-batches to one gradient on every process.

Only in an update's last micro-batch does the script see gradients, and there each call of `backward` delivers those of
the whole update. So zeroing, clipping and stepping do what they do on one process, wherever the body has them.
"""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from ..batches.micro_batches import PADDING, MicroBatch
from ..errors import UserError
from ..saving.state import TrainingState, parameters_of
from .batchnorm import SharedStatistics
from .ordered_sum import OrderedSum
from .replicas import Replica, sparse_parameters

GradientList = list[Tensor | None]
Amount = float | Tensor  # a tensor if it lies on a GPU, where reading it would make the host wait


class Weighting(NamedTuple):
    """The loss counts `weight` times. The step is divided by its total `targets`, over its `samples` if given."""

    weight: Amount
    targets: Amount | None = None
    samples: float | None = None
    may_be_nan: bool = False  # if its weight is 0


@dataclass
class GradientSum:
    """What the update's micro-batches have added up so far, for one call of `backward` in the loop's body."""

    gradients: GradientList = field(default_factory=list)
    ordered: OrderedSum | None = None
    targets: Amount = 0.0
    samples: float = 0.0


@dataclass
class MicroStep:
    """One run of the training loop's body."""

    micro_batch: MicroBatch
    closes_step: bool
    accumulates: bool  # its update has other micro-batches in this process
    backwards: int = 0
    stepped: bool = False
    may_be_nan: bool = False  # the loss of the current backward pass


class Parameters:
    """Those of the models and the optimizers. A script may add a parameter group at any time."""

    def __init__(self, state: TrainingState, replicas: list[Replica]) -> None:
        self.groups = count_groups(state)
        self.all = state.parameters()
        self.optimised = {parameter for each in state.optimizers for parameter in parameters_of(each)}
        unknown = self.optimised.difference(*(replica.parameters for replica in replicas))
        self.outside_ddp = [each for each in self.all if each in unknown]


class Gradients:
    """DDP sums the gradients, and BatchNorm's statistics travel in its last bucket."""

    always_accumulates = False

    def __init__(self, accelerator: Accelerator, state: TrainingState, replicas: list[Replica]) -> None:
        self.accelerator = accelerator
        self.state = state
        self.replicas = replicas
        self.processes = accelerator.num_processes
        self.parameters = Parameters(state, replicas)
        self.statistics = self.find_statistics()
        self.sums: list[GradientSum] = []
        self.counts: Tensor | None = None  # of targets and samples, which travel in DDP's last bucket
        self.summed_counts: Tensor | None = None
        self.micro_step = MicroStep(MicroBatch([], 0, PADDING, 0, 0, 1, True, True), True, False)

    def connect(self) -> None:
        for replica in self.replicas:
            replica.connect(with_statistics=self.statistics.shared)
            replica.take_statistics = lambda: self.statistics.take(self.micro_step.micro_batch)

    @property
    def always_sends_counts(self) -> bool:
        """Whether a process may send counts without knowing that the others have any."""
        return all(replica.hooked and replica.allows_unused for replica in self.replicas)

    def begin_epoch(self) -> None:
        """The script may have changed BatchNorm's momentum, or the layers."""
        self.look_at_optimizers()
        self.statistics = self.find_statistics()
        self.sums = []

    def find_statistics(self) -> SharedStatistics:
        trained = [model for model in self.state.models if self.parameters.optimised & set(model.parameters())]
        return SharedStatistics(trained, shared=self.processes > 1 or self.always_accumulates)

    def look_at_optimizers(self) -> None:
        if self.parameters.groups != count_groups(self.state):
            self.parameters = Parameters(self.state, self.replicas)

    def begin_micro_batch(self, micro_batch: MicroBatch, closes_step: bool) -> MicroStep:
        accumulates = bool(self.sums) or not closes_step or self.always_accumulates
        if accumulates and any(replica.ddp.static_graph for replica in self.replicas):
            raise UserError("DDP's static_graph cannot go with micro_batch or gradient accumulation. Leave it out.")
        self.micro_step = MicroStep(micro_batch, closes_step, accumulates)
        self.set_reducing(closes_step)
        self.statistics.begin(micro_batch)
        return self.micro_step

    def set_reducing(self, reducing: bool) -> None:
        self.accelerator.sync_gradients = reducing
        for replica in self.replicas:
            replica.reached.clear()
            if replica.ddp.require_backward_grad_sync != reducing:
                replica.ddp.require_backward_grad_sync = reducing

    def backward(self, loss: Tensor, weighting: Weighting, options: dict[str, Any]) -> Amount:
        """Adds the loss to the step. Its last micro-batch returns what the step was divided by."""
        weight, targets, samples, self.micro_step.may_be_nan = weighting
        micro_step = self.micro_step
        if micro_step.stepped and micro_step.accumulates:
            raise UserError(
                "an optimizer stepped before a later backward pass of the same update, so that update's forward "
                "passes would see different weights. Step the optimizers after the last accelerator.backward, "
                "or give each process one micro-batch: leave out micro_batch (--batch-size) and bitwise."
            )
        self.look_at_optimizers()
        if micro_step.backwards == len(self.sums):
            self.sums.append(GradientSum())
        running = self.sums[micro_step.backwards]
        micro_step.backwards += 1
        running.targets = running.targets + (0 if targets is None else targets)
        running.samples += samples or 0
        total: Amount = 1.0
        self.counts = None
        if micro_step.closes_step and samples is not None:
            self.counts = torch.stack([self.on_device(running.targets), self.on_device(running.samples)])
        elif micro_step.closes_step and targets is not None:
            total = divisor(self.summed(self.on_device(running.targets)))
        self.summed_counts = None

        is_divided_later = self.counts is not None
        if micro_step.accumulates or is_divided_later and any(each.grad is not None for each in self.parameters.all):
            earlier = self.take_gradients(copy=micro_step.closes_step)
            self.deliver(self.add_to(running, loss, weight, options), earlier, total := self.final(total))
            return total
        self.differentiate(loss, weight / total, options)
        if is_divided_later:
            total = self.final(total)
            divide([each.grad for each in self.parameters.all], total)
        return total

    def on_device(self, amount: Amount) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.accelerator.device) + amount

    def summed(self, counts: Tensor) -> Tensor:
        if self.replicas:
            self.replicas[0].sum_(counts.view(-1))
        elif self.processes > 1:
            dist.all_reduce(counts)
        return counts.float()  # rounded, which hides the order of the processes

    def final(self, total: Amount) -> Amount:
        """After the backward pass: the mean number of targets for each sample, if that is what divides the step."""
        if self.counts is None:
            return total
        targets, samples = self.summed(self.counts) if self.summed_counts is None else self.summed_counts
        return divisor(targets / samples)

    def deliver(self, sums: GradientList | None, earlier: GradientList, total: Amount) -> None:
        """On top of the gradients that the script had kept."""
        divide(sums or [], total)
        for parameter, kept, gradient in zip(self.parameters.all, earlier, sums or [None] * len(earlier)):
            if gradient is None:
                parameter.grad = kept
            else:
                parameter.grad = gradient if kept is None else kept + gradient

    def add_to(
        self, running: GradientSum, loss: Tensor, weight: Amount, options: dict[str, Any]
    ) -> GradientList | None:
        """Returns the update's gradients, in its last micro-batch."""
        parameters = self.parameters.all
        known = [each is not None for each in running.gradients] + [False] * len(parameters)
        for parameter in reversed(parameters[: len(running.gradients)]):
            parameter.grad = running.gradients.pop()
        self.differentiate(loss, weight, options)
        running.gradients = self.take_gradients()
        if self.accelerator.device.type == "cuda" and has_compiled() and not self.micro_step.closes_step:
            # A new gradient may lie in a CUDA graph's memory, which the next backward pass reuses.
            running.gradients = [
                x if x is None or is_known else x.clone() for x, is_known in zip(running.gradients, known)
            ]
        return running.gradients if self.micro_step.closes_step else None

    def take_gradients(self, copy: bool = False) -> GradientList:
        """A copy outlives the next reduction, which overwrites gradients that lie in DDP's buckets."""
        gradients = []
        for parameter in self.parameters.all:
            gradient = parameter.grad
            gradients.append(gradient.clone() if copy and gradient is not None else gradient)
            parameter.grad = None
        return gradients

    def differentiate(self, loss: Tensor | None, weight: Amount, options: dict[str, Any]) -> None:
        """With no loss, it only keeps this process in step with the others."""
        self.statistics.expect_backward()
        for replica in self.replicas:
            replica.expect_backward(self.micro_step.closes_step, self.counts)
            if loss is None:
                replica.give_zeros([each for each in replica.parameters if each.requires_grad], arm=True)
        if loss is not None:
            self.run_backward(loss, weight * self.processes, options)  # DDP divides by the processes
        if self.micro_step.closes_step:
            for replica in self.replicas:
                replica.complete()
            self.reduce_outside_ddp()
        self.summed_counts = next((each.counts for each in self.replicas if each.counts is not None), None)
        summed = next((each.statistics for each in self.replicas if each.statistics is not None), None)
        self.statistics.settle(self.micro_step.micro_batch, summed)

    def run_backward(self, loss: Tensor, weight: Amount, options: dict[str, Any]) -> None:
        on_gpu = isinstance(weight, Tensor)
        # A loss without weight may be 0 / 0, and NaN times zero is NaN.
        may_be_nan = self.micro_step.may_be_nan if on_gpu else not weight
        with contextlib.ExitStack() as hooks:
            if may_be_nan:
                weightless = weight == 0 if on_gpu else None
                for parameter in self.parameters.all:
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(lambda each: zeroed(each, weightless)))
            if on_gpu or weight != 1:
                loss = loss * weight
            if scaler := self.accelerator.scaler:
                loss = scaler.scale(loss)
            loss.backward(**options)

    def reduce_outside_ddp(self) -> None:
        """Parameters that were frozen when DDP was made, or that belong to no prepared model."""
        if self.processes > 1 and (trained := [each for each in self.parameters.outside_ddp if each.requires_grad]):
            ordered = OrderedSum([*trained], self.processes)
            ordered.add([each.grad for each in trained], self.processes)
            for parameter, total in zip(trained, self.in_own_layout(trained, ordered.result())):
                parameter.grad = None if total is None else total / self.processes

    def in_own_layout(self, parameters: list[nn.Parameter], totals: GradientList) -> GradientList:
        sparse = sparse_parameters(self.state.models)
        return [g.to_sparse(1) if g is not None and p in sparse else g for p, g in zip(parameters, totals)]

    def end_micro_batch(self) -> None:
        if not self.micro_step.backwards:
            self.check_skipped_backward()
        self.statistics.forget_padding(self.micro_step.micro_batch)
        if self.micro_step.closes_step:
            self.sums = []

    def check_skipped_backward(self) -> None:
        """A batch may be skipped, but only by all processes. The others are waiting in DDP if not."""
        if self.micro_step.accumulates:
            raise UserError(
                "the next micro-batch was fetched before accelerator.backward(loss) was called for this one, so their "
                "gradients cannot be weighed. Do not skip micro-batches or fetch them ahead: for a mean over an "
                "update's tokens, pass count= to backward. To read the loader without training, use torch.no_grad()."
            )
        if len(self.replicas) == 1 and not self.replicas[0].reached:
            earlier = self.take_gradients(copy=True)
            self.differentiate(None, 0, {})
            if any(each is not None and each.to_dense().any() for each in self.take_gradients()):
                raise UserError(
                    f"process {self.accelerator.process_index} skipped its backward pass, but another did not. Decide "
                    "together, as in `if accelerator.reduce(loss.isnan().float()) > 0`, or fix the sample."
                )
            for parameter, gradient in zip(self.parameters.all, earlier):
                parameter.grad = gradient


def count_groups(state: TrainingState) -> int:
    return sum(len(each.param_groups) for each in state.optimizers)


def zeroed(gradient: Tensor | None, only_if: Any) -> Tensor | None:
    if gradient is None:
        return None
    if only_if is None:
        return torch.zeros_like(gradient)
    if gradient.is_sparse:  # it has no masked_fill
        return torch.zeros_like(gradient) if only_if else gradient
    return gradient.masked_fill(only_if, 0)


def divisor(total: Tensor) -> Amount:
    return total.masked_fill(total == 0, 1) if total.is_cuda else total.item() or 1.0


def divide(gradients: GradientList, total: Amount) -> None:
    if isinstance(total, Tensor) or total != 1:
        for gradient in gradients:
            if gradient is not None:
                gradient /= total


def has_compiled() -> bool:
    """Whether anything has been compiled, in whichever way and whenever."""
    dynamo = sys.modules.get("torch._dynamo.utils")  # private: a model does not show that it is called from a graph
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])
