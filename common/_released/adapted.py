"""The core's classes as `Run` needs them: the script weighs its own losses, and `end_batch` counts the steps."""

import dataclasses
from typing import Any

import accelerate
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import Accelerator
from common._core.observer import notify
from common._core.record.journal import Row
from common._core.run import run as core
from common._core.saving.state import parameters_of
from common._core.settings import Settings
from common._core.updates.bitwise import BitwiseGradients
from common._core.updates.gradients import Amount, Gradients, Tally
from common._core.updates.updates import Updates
from common._released.rates import Rates
from common.errors import UserError


class Adopted(Accelerator):
    """What a script's accelerator is turned into. Most of it stays Accelerate's own, as the script expects."""

    plain: Any = accelerate.Accelerator
    gather = plain.gather
    gather_for_metrics = plain.gather_for_metrics
    reduce = plain.reduce
    log = plain.log
    prepare_optimizer = plain.prepare_optimizer
    prepare_scheduler = plain.prepare_scheduler
    register_for_checkpointing = plain.register_for_checkpointing
    skip_first_batches = plain.skip_first_batches
    gradient_accumulation_steps = plain.gradient_accumulation_steps
    free_memory = plain.free_memory
    end_training = plain.end_training

    @classmethod
    def adopt(cls, accelerator: Any, arguments: dict[str, Any]) -> None:
        if not isinstance(accelerator, cls):
            own_class = () if type(accelerator) in cls.__mro__ else (type(accelerator),)
            accelerator.__class__ = type("Accelerator", (*own_class, cls), {})
        names = {field.name for field in dataclasses.fields(Settings)} - {"config"}
        settings = Settings(**{name: value for name, value in arguments.items() if name in names})
        notify("settings", settings=settings)
        accelerator._start(settings)

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        sampler = getattr(data_loader.batch_sampler, "sampler", None)
        unseeded = sampler if getattr(sampler, "generator", False) is None else None
        prepared = self.plain.prepare_data_loader(self, data_loader, *args, **kwargs)
        vars(prepared).setdefault("unseeded", unseeded)
        vars(prepared).setdefault("source", data_loader)  # `Run.batches` goes back to it
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:  # type: ignore[override]
        run = self._run
        if not (run and run.updates.body):
            return self.plain.backward(self, loss, **kwargs)
        weight = 1 / count_micro_batches(run) if run.updates.body.micro_batch.part.weight else 0  # beside its share
        notify("backward", loss=loss)
        run.epoch.note_backward()
        run.updates.gradients.backward(loss, weight, None, kwargs)


def count_micro_batches(run: Any) -> int:
    micro_batch = run.updates.body.micro_batch
    return micro_batch.real if run.prepared.settings.bitwise else micro_batch.per_process * run.prepared.processes


class VisibleGradients(Gradients):
    """Gradients add up in `.grad`, where a script may look at them in any micro-batch."""

    accumulating: list[nn.Parameter] = []

    def backward_aside(
        self, tally: Tally, loss: Tensor, weight: Amount, total: Amount, options: dict[str, Any]
    ) -> None:
        if any(parameter.grad is None for parameter in self.accumulating):
            raise UserError(
                "zero_grad threw away the gradients of this update's earlier micro-batches. Call it after "
                "optimizer.step(), or give each process one micro-batch: leave out --batch-size."
            )
        if self.compiled and self.body.micro_batch.first and self.body.backwards == 1:  # as in `Gradients.add_to`
            for parameter in self.state.models[0].parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self.differentiate(loss, weight, options)

    def end_micro_batch(self) -> None:
        super().end_micro_batch()
        self.accumulating = []
        if not self.body.closes_update:
            for optimizer in self.state.optimizers:
                self.accumulating += [each for each in parameters_of(optimizer) if each.grad is not None][:1]


class AdaptedUpdates(Updates):
    """The script may call `loss.backward()`, or step whatever it likes."""

    rates: Rates

    def note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self.body and optimizer in self.gradients.state.optimizers:
            self.rates.note_step(optimizer)
            self.note_learning_rates(self.body, optimizer)

    def end_micro_batch(self) -> None:
        self.gradients.end_micro_batch()
        self.body = None


class AdaptedRun(core.Run):
    updates: AdaptedUpdates

    def make_updates(self, accelerator: accelerate.Accelerator) -> AdaptedUpdates:
        kind = BitwiseGradients if self.prepared.settings.bitwise else VisibleGradients
        gradients = kind(accelerator, self.state, self.prepared.replicas, self.prepared.compiled)
        return AdaptedUpdates(gradients, [], self.position, self.prepared.news, 1)

    def results(self, ended_early: bool) -> Row:
        """The flags of the optimizer and the schedule say what the script has really used."""
        results = super().results(ended_early)
        for split, step in results["scored_at_step"].items():
            if step != results["steps"]:
                del results[split]
        rates = self.updates.rates
        flags = results["options"]
        used = dict(flags, data=results["data"])
        if rates.overridden:
            used |= {"schedule": "the script's own", "warmup": None}
        for optimizer, described in zip(self.state.optimizers[:1], results["optimizers"]):
            group = described["groups"][0]
            if not rates.has_flags_rate:
                used["lr"] = group.get("max_lr", group.get("lr"))
            if not getattr(optimizer, "follows_flags", False):
                used |= {"optimizer": described["type"].lower(), "weight_decay": group.get("weight_decay")}
                used["momentum"] = group.get("momentum")
        used = {name: used[name] for name in flags if hasattr(rates.args, name)}
        return results if used == flags else results | {"options": used, "flags": flags}
