"""The update in the making: what its losses weigh, which optimizers have stepped, and what a body must not do."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from ..batches.micro_batches import MicroBatch
from ..errors import UserError
from ..processes.group import from_main
from ..saving.state import parameters_of
from . import losses
from .gradients import Amount, Gradients, MicroStep, Weighting
from .losses import Kind
from .pending import Loss
from .prepared import Prepared
from .rates import RateCheck


class Steps:
    """`micro_step` is set while the training loop's body runs. `position.updates` reaches `number` as it steps."""

    def __init__(self, gradients: Gradients, prepared: Prepared, accumulation: int, usual_batch: int | None) -> None:
        self.gradients = gradients
        self.optimizers = prepared.optimizers
        self.position = prepared.position
        self.pending = prepared.pending
        self.accumulation = accumulation
        self.usual_batch = usual_batch
        self.splits_batches = gradients.processes > 1 or accumulation > 1 or bool(prepared.settings.micro_batch)
        self.kinds: dict[int, Kind] = {}  # of the losses so far, by call of `backward` in the loop's body
        self.first_steps = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()  # of unprepared optimizers
        self.rate_check = RateCheck(gradients.state)
        for optimizer in self.optimizers:
            optimizer.before_step = self.rate_check.compare if prepared.settings.micro_batch else None
        self.number = self.position.updates
        self.micro_step: MicroStep | None = None
        self.backwards_in_batch = 0  # by the body of the batch's first micro-batch
        self.stepped: list[torch.optim.Optimizer] = []  # since the latest backward pass
        self.clears_gradients: bool | None = None  # between a step and the next backward pass; None until seen

    @property
    def is_complete(self) -> bool:
        return self.position.updates == self.number

    def begin_micro_batch(self, micro_batch: MicroBatch, closes_step: bool) -> None:
        if micro_batch.first:
            self.number = self.position.updates + 1
        self.rate_check.begin(micro_batch)
        self.micro_step = self.gradients.begin_micro_batch(micro_batch, closes_step)

    def backward(self, loss: Tensor, count: Any, reduction: str | None, options: dict[str, Any]) -> None:
        micro_step = self.micro_step
        assert micro_step
        micro_batch = micro_step.micro_batch
        if not micro_batch.first and micro_step.backwards == self.backwards_in_batch:
            raise uneven_backwards()
        if micro_step.closes_step and self.stepped:
            self.look_at_used_gradients()

        kind, weighting = self.weigh(loss, count, reduction, micro_step)
        if self.gradients.accelerator.scaler and weighting.targets is not None:
            weighting = self.within_fp16(weighting, micro_step)
        name = f"loss_{micro_step.backwards + 1}" if micro_step.backwards else "loss"
        value = loss.detach().clone()  # it may lie in a CUDA graph's memory, which the next call takes back
        divisor = self.gradients.backward(loss, weighting, options)
        share = micro_batch.slice.weight if kind is Kind.SUM else None
        self.pending.add_loss(Loss(self.number, name, share, value, weighting.weight, divisor))

    def weigh(self, loss: Tensor, count: Any, reduction: str | None, micro_step: MicroStep) -> tuple[Kind, Weighting]:
        micro_batch = micro_step.micro_batch
        samples = len(micro_batch.slice.offsets)
        batch = len(micro_batch.batch)
        each = micro_batch.slice.weight
        if count is not None:
            if reduction is None and micro_batch.real > 1 and each:
                self.pending.disagreements.append(losses.disagrees_with_count(loss))
            return Kind.TARGETS, Weighting(each * amount(count), each * amount(count), may_be_nan=True)
        found = losses.Reduction(Kind.SUM if reduction == "sum" else Kind.MEAN)
        if reduction is None and self.splits_batches:
            found = self.recognise(loss, micro_step)
        if found.kind is not Kind.TARGETS:
            return found.kind, Weighting(each * (1 if found.kind is Kind.SUM else samples / batch) / self.accumulation)
        # A loss weighs its targets for each sample of the batch, and the step is divided by their mean afterwards.
        targets = amount(found.targets)
        weight = each * targets / batch / self.accumulation
        share = each * (self.usual_batch or batch) / batch
        return found.kind, Weighting(weight, share * targets, share * samples, may_be_nan=found.has_class_weights)

    def recognise(self, loss: Tensor, micro_step: MicroStep) -> losses.Reduction:
        """All processes must agree whether they count targets, also one whose own loss does not show it."""
        micro_batch = micro_step.micro_batch
        samples = len(micro_batch.slice.offsets)
        earlier = self.kinds.get(micro_step.backwards)
        is_usual = len(micro_batch.batch) == self.usual_batch or not self.position.updates
        found = losses.read(loss, samples, is_first=not earlier and is_usual)
        if micro_batch.real > 1 and micro_batch.slice.weight:
            if found.question:
                raise UserError(found.question)
            self.pending.disagreements.append(found.disagrees)
        if found.kind is Kind.EMPTY:
            if not earlier and micro_step.closes_step and not self.gradients.always_sends_counts:
                raise UserError(f"this process's first loss is a plain zero, {losses.SAY_WHAT_IT_IS}")
            return losses.Reduction(earlier or Kind.TARGETS, targets=0)
        if found.kind is Kind.MEAN and earlier is Kind.TARGETS:
            return losses.Reduction(Kind.TARGETS, targets=samples)
        if not found.question and (is_usual or not self.usual_batch):
            self.kinds[micro_step.backwards] = found.kind
        return found

    def within_fp16(self, weighting: Weighting, micro_step: MicroStep) -> Weighting:
        """The total of targets is known only after the backward pass, which a sum over all pixels would overflow.

        So the loss is divided by an estimate of it first. A power of two changes no rounding.
        """
        units = self.position.loss_units
        units += [0.0] * (micro_step.backwards + 1 - len(units))
        if not units[micro_step.backwards]:
            estimate = from_main(float(weighting.weight)) * micro_step.micro_batch.real * self.accumulation
            units[micro_step.backwards] = 2.0 ** round(math.log2(estimate)) if estimate else 0.0
        unit = units[micro_step.backwards] or 1.0
        assert weighting.targets is not None
        return weighting._replace(weight=weighting.weight / unit, targets=weighting.targets / unit)

    def look_at_used_gradients(self) -> None:
        if self.clears_gradients is None:
            used = (each.grad for optimizer in self.stepped for each in parameters_of(optimizer))
            self.clears_gradients = not any(each is not None and each.to_dense().any() for each in used)
        self.stepped = []

    def spent_gradients(self) -> set[Tensor]:
        """The parameters whose gradients a checkpoint can do without: they were used, and the script clears those."""
        if not self.clears_gradients:
            return set()
        return {parameter for optimizer in self.stepped for parameter in parameters_of(optimizer)}

    def note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Called after any optimizer's step."""
        if optimizer not in self.gradients.state.optimizers:
            self.check_unprepared(optimizer)
        elif self.micro_step:
            self.note_learning_rates(self.micro_step, optimizer)
            self.stepped.append(optimizer)
            self.count()

    def check_unprepared(self, optimizer: torch.optim.Optimizer) -> None:
        """One that a prepared optimizer wraps has no parameters of its own."""
        known = self.gradients.parameters
        own = set(parameters_of(optimizer)) - known.optimised
        name = type(optimizer).__name__
        remedy = "Pass it to accelerator.prepare, before accelerator.epochs."
        if self.micro_step and own.intersection(known.all):
            raise UserError(
                f"{name} was not prepared, so it would not be saved, and would step in every micro-batch. {remedy}"
            )
        # One that is made for a single step, as for an adversarial example, learns nothing that lasts.
        lasts = own and self.micro_step and self.first_steps.setdefault(optimizer, self.number) != self.number
        if lasts and self.micro_step and self.micro_step.micro_batch.real > 1:
            raise UserError(f"{name} was not prepared, so it would learn from each micro-batch by itself. {remedy}")

    def note_learning_rates(self, micro_step: MicroStep, optimizer: torch.optim.Optimizer) -> None:
        if not micro_step.closes_step:
            raise UserError("an optimizer stepped in the middle of an update. Use what accelerator.prepare returned.")
        micro_step.stepped = True
        rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        self.pending.rates.setdefault(self.number, {})[self.gradients.state.optimizers.index(optimizer)] = rates

    def count(self) -> None:
        if not self.is_complete:
            self.position.updates = self.number
            self.position.readings = 0

    def end_micro_batch(self) -> None:
        micro_step = self.micro_step
        assert micro_step
        overflowed = self.update_loss_scale()
        self.rate_check.compare()
        if micro_step.stepped and not micro_step.backwards:
            raise UserError("an optimizer stepped without accelerator.backward(loss), which weighs the micro-batches.")
        if micro_step.micro_batch.first:
            self.backwards_in_batch = micro_step.backwards
        if micro_step.closes_step and 0 < micro_step.backwards < len(self.gradients.sums):
            raise uneven_backwards()
        self.gradients.end_micro_batch()
        if micro_step.closes_step:
            self.close(micro_step, overflowed)
        self.micro_step = None

    def close(self, micro_step: MicroStep, overflowed: bool) -> None:
        if overflowed or not self.gradients.state.optimizers:
            self.count()
        elif micro_step.backwards and not micro_step.stepped:
            if not any(each.grad is not None for each in self.gradients.parameters.all):
                self.pending.forget_losses(self.number)  # the script has thrown the update away
            elif any(each.stepped_early for each in self.optimizers):
                raise UserError(
                    "optimizer.step() was called in an update's earlier micro-batch, but not in its last. Call it in "
                    "every one, and let gradient_accumulation_steps or micro_batch do the accumulating."
                )
        for optimizer in self.optimizers:
            optimizer.stepped_early = False

    def update_loss_scale(self) -> bool:
        """Returns whether the scaler has skipped a step."""
        waiting = [each for each in self.optimizers if each.awaits_new_scale]
        for each in waiting:
            each.awaits_new_scale = False
        if waiting:
            self.gradients.accelerator.scaler.update()
        return any(each.overflowed for each in waiting)

    def leave_batch_loop(self) -> None:
        self.update_loss_scale()
        self.micro_step = None
        self.gradients.set_reducing(True)


def uneven_backwards() -> UserError:
    return UserError(
        "accelerator.backward was called more often in one of an update's micro-batches than in another, so that loss "
        "would see only part of the batch. An optimizer's closure does this, since only the last micro-batch runs it. "
        "Give each process one micro-batch: leave out micro_batch (--batch-size) and gradient accumulation."
    )


def amount(count: Any) -> Amount:
    is_on_gpu = isinstance(count, Tensor) and count.is_cuda
    return count.detach().reshape(()).double() if is_on_gpu else float(count)
