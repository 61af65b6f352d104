"""What stands behind `accelerator.backward`: from an update's passes to one gradient everywhere.

Only in an update's last pass does the script see gradients, and there each call of `backward` delivers those of the
whole update. So zeroing, clipping and stepping mean what they mean on one process, wherever the body has them.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from ..batches.passes import Turn
from ..errors import UserError
from ..saving.state import TrainingState, parameters_of
from .batchnorm import Statistics, tracking_layers
from .ordered_sum import OrderedSum
from .replicas import Replica, sparse_parameters

Gradients = list[Tensor | None]


@dataclass
class Tally:
    """What the update's passes have added up so far, for one call of `backward` in the loop's body."""

    gradients: Gradients = field(default_factory=list)
    ordered: OrderedSum | None = None
    targets: float = 0.0


class Updates:
    """DDP sums the gradients, and BatchNorm's statistics ride in its last bucket."""

    def __init__(self, accelerator: Accelerator, state: TrainingState, replicas: list[Replica], compiled: bool) -> None:
        self.accelerator, self.state, self.replicas, self.compiled = accelerator, state, replicas, compiled
        self.processes = accelerator.num_processes
        self.groups = -1  # how many the optimizers had at the last look
        self.backwards, self.stepped = 0, False  # in this pass
        self.unsent: Tensor | None = None  # this process's change to the statistics
        self.sends_statistics = False
        self.begin_epoch()
        self.connect()

    def connect(self) -> None:
        for replica in self.replicas:
            replica.connect(with_statistics=self.shares_statistics)
            replica.take_statistics = self.take_statistics

    def begin_epoch(self) -> None:
        """The script may have changed BatchNorm's momentum, or the layers."""
        self.look_at_optimizers()
        layers = tracking_layers([model for model in self.state.models if self.optimised & set(model.parameters())])
        self.statistics = Statistics(layers) if layers else None
        self.synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
        self.shares_statistics = bool(layers) and self.processes > 1 and not self.synced
        self.tallies: list[Tally] = []
        self.unsent = None

    def look_at_optimizers(self) -> None:
        if self.groups != (groups := sum(len(each.param_groups) for each in self.state.optimizers)):
            self.groups, self.parameters = groups, self.state.parameters()
            self.optimised = {parameter for each in self.state.optimizers for parameter in parameters_of(each)}
            unknown = self.optimised.difference(*(replica.parameters for replica in self.replicas))
            self.outside_ddp = [each for each in self.parameters if each in unknown and self.processes > 1]

    def begin_pass(self, turn: Turn, closes_update: bool) -> None:
        self.turn, self.closing, self.backwards, self.stepped = turn, closes_update, 0, False
        self.several_passes = bool(self.tallies) or not closes_update
        self.set_reducing(closes_update)
        if self.statistics and (self.shares_statistics or not turn.mine.weight):
            self.statistics.remember()

    def set_reducing(self, reducing: bool) -> None:
        self.accelerator.sync_gradients = reducing
        for replica in self.replicas:
            replica.reached.clear()
            if replica.ddp.require_backward_grad_sync != reducing:
                replica.ddp.require_backward_grad_sync = reducing

    def backward(self, loss: Tensor, weight: float, targets: float | None, options: dict[str, Any]) -> float:
        """Adds `weight` times the loss to the update. Given `targets`, the update is divided by its total of them,
        which the closing pass returns."""
        if self.stepped and self.several_passes:
            raise UserError(
                "an optimizer stepped before a later backward pass of the same update, so that update's forward "
                "passes would see different weights. Step the optimizers after the last accelerator.backward, "
                "or give each process one pass: leave out micro_batch (--batch-size) and bitwise."
            )
        self.look_at_optimizers()
        if self.backwards == len(self.tallies):
            self.tallies.append(Tally())
        tally, total = self.tallies[self.backwards], 1.0
        self.backwards += 1
        if targets is not None:
            tally.targets += targets
            total = self.total_of(tally.targets) if self.closing else 1.0
        if self.several_passes:
            self.backward_aside(tally, loss, weight, total, options)
        else:
            self.differentiate(loss, weight / total, options)
        return total

    def total_of(self, targets: float) -> float:
        total = torch.tensor(targets, dtype=torch.float64, device=self.accelerator.device)
        if self.processes > 1:
            dist.all_reduce(total)
        return total.float().item() or 1.0  # rounded, which hides the order of the processes

    def backward_aside(self, tally: Tally, loss: Tensor, weight: float, total: float, options: dict[str, Any]) -> None:
        visible = self.take_gradients(copy=self.closing)
        sums = self.add_to(tally, loss, weight, options)
        for parameter, earlier, gradient in zip(self.parameters, visible, sums or [None] * len(visible)):
            if gradient is not None and total != 1:
                gradient /= total
            parameter.grad = earlier if gradient is None else gradient if earlier is None else earlier + gradient

    def add_to(self, tally: Tally, loss: Tensor, weight: float, options: dict[str, Any]) -> Gradients | None:
        """Returns the update's gradients, in its closing pass."""
        if self.compiled and not tally.gradients and self.accelerator.device.type == "cuda":
            # Left to the backward pass, gradients would lie in a CUDA graph's memory, which the next pass reuses.
            tally.gradients = [torch.zeros_like(each) if each.requires_grad else None for each in self.parameters]
        for parameter in reversed(self.parameters[: len(tally.gradients)]):
            parameter.grad = tally.gradients.pop()
        self.differentiate(loss, weight, options)
        tally.gradients = self.take_gradients()
        return tally.gradients if self.closing else None

    def take_gradients(self, copy: bool = False) -> Gradients:
        """A copy outlives the next reduction, which overwrites gradients that lie in DDP's buckets."""
        gradients = [each.grad.clone() if copy and each.grad is not None else each.grad for each in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return gradients

    def differentiate(self, loss: Tensor | None, weight: float, options: dict[str, Any]) -> None:
        """With no loss, it only keeps this process in step with the others."""
        self.sends_statistics = self.shares_statistics
        for replica in self.replicas:
            replica.expect_backward(self.closing)
            if loss is None:
                replica.give_zeros([each for each in replica.parameters if each.requires_grad], arm=True)
        if loss is not None:
            self.run_backward(loss, weight * self.processes, options)  # DDP divides by the processes
        if self.closing:
            for replica in self.replicas:
                replica.complete()
            self.reduce_outside_ddp()
        if self.statistics and self.shares_statistics:
            total = next((each.statistics for each in self.replicas if each.statistics is not None), None)
            if (unsent := self.take_statistics()) is not None:  # no bucket took them along
                dist.all_reduce(total := unsent)
            if total is not None:
                self.statistics.apply(total)
        else:
            self.forget_stand_in()  # now, since the loop's body may go on to copy the statistics

    def run_backward(self, loss: Tensor, weight: float, options: dict[str, Any]) -> None:
        with contextlib.ExitStack() as hooks:
            if not weight:  # its loss may be 0 / 0, and NaN times zero is NaN
                for parameter in (each for each in self.parameters if each.requires_grad):
                    hooks.enter_context(parameter.register_hook(lambda g: g if g is None else torch.zeros_like(g)))
            loss, scaler = loss if weight == 1 else loss * weight, self.accelerator.scaler
            (scaler.scale(loss) if scaler else loss).backward(**options)

    def reduce_outside_ddp(self) -> None:
        """Parameters that were frozen when DDP was made, or that belong to no prepared model."""
        if trained := [each for each in self.outside_ddp if each.requires_grad]:
            ordered = OrderedSum([*trained], self.processes)
            ordered.add([each.grad for each in trained], self.processes)
            for parameter, total in zip(trained, self.in_own_layout(trained, ordered.result())):
                parameter.grad = total if total is None else total / self.processes

    def in_own_layout(self, parameters: list[nn.Parameter], totals: Gradients) -> Gradients:
        sparse = sparse_parameters(self.state.models)
        return [g.to_sparse(1) if g is not None and p in sparse else g for p, g in zip(parameters, totals)]

    def take_statistics(self) -> Tensor | None:
        """Once for each backward pass, and as late as can be: activation checkpointing runs layers again during it.
        Returns this process's change once it has made its last pass for the batch."""
        if not (self.statistics and self.sends_statistics):
            return None
        self.sends_statistics = False
        change = self.statistics.take_change(self.turn.number, self.turn.real)
        change = change if self.turn.mine.weight else torch.zeros_like(change)
        change = change if self.unsent is None else self.unsent + change
        self.unsent = None if self.turn.last else change
        return change if self.turn.last else None

    def forget_stand_in(self) -> None:
        if self.statistics and not self.turn.mine.weight and not self.shares_statistics:
            self.statistics.forget()

    def end_pass(self) -> None:
        if not self.backwards:
            self.check_skipped_backward()
        self.forget_stand_in()
        if self.closing:
            self.tallies = []

    def check_skipped_backward(self) -> None:
        """A batch may be skipped, but only by all processes. The others are waiting in DDP if not."""
        if self.several_passes:
            raise UserError("an update has several passes, which only accelerator.backward(loss) adds up rightly.")
        if len(self.replicas) == 1 and not self.replicas[0].reached:
            earlier = self.take_gradients(copy=True)
            self.differentiate(None, 0, {})
            if any(each is not None and each.to_dense().any() for each in self.take_gradients()):
                raise UserError(
                    f"process {self.accelerator.process_index} skipped its backward pass, but another did not. Decide "
                    "together, as in `if accelerator.reduce(loss.isnan().float()) > 0`, or mend the sample."
                )
            for parameter, gradient in zip(self.parameters, earlier):
                parameter.grad = gradient
