"""Inside a trial's process: notes what the run does, logs and saves, and carries out the trial's orders."""

import contextlib
import os
import signal
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common import accelerator  # its modules seed a script when imported, which must happen in its place
from common.accelerator import observer

from . import lockstep, noise, values
from .lockstep import Lockstep
from .values import Bytes, Leaves

PAUSE_SECONDS = 1.1  # so that a timing in whole seconds differs too
KILL_NOTE = "killed-at"


class StepId(NamedTuple):
    run: int  # a script may have several, as in k-fold
    step: int  # how many updates are over, the rest of their loop's body included


class Logged(NamedTuple):
    value: Any
    of_own_batch: bool  # it was logged within a step with no evaluation, or is the latest micro-batch's loss


@dataclass
class Orders:
    only_find_run_dir: bool = False
    lockstep: Lockstep | None = None  # it also sets noise aside, and the leader takes each batch whole
    kill_at: StepId | None = None  # after the first checkpoint that can be taken there or later
    pause_at: StepId | None = None


@dataclass
class Trace:
    run_dir: Path | None = None
    has_micro_batch: bool = False
    runs: list[dict[str, Any]] = field(default_factory=list)
    epochs: dict[StepId, int] = field(default_factory=dict)  # of each update
    steps: dict[StepId, Leaves] = field(default_factory=dict)  # the optimizers' settings, and the gradients
    logged: dict[tuple[StepId, str], Logged] = field(default_factory=dict)  # the latest at each step
    saved: Leaves = field(default_factory=dict)  # what each run's last checkpoint holds beside the weights
    weights: Leaves = field(default_factory=dict)  # as the script ends
    largest_micro_batch: int = 0
    has_batchnorm: bool = False
    lockstep: Lockstep | None = None
    written: set[str] = field(default_factory=set)

    @property
    def tolerance(self) -> float:
        return lockstep.MIXED_PRECISION_TOLERANCE if self.runs[-1]["mixed precision"] else lockstep.TOLERANCE


class Tracer:
    def __init__(self, folder: Path, rank: int, orders: Orders, heartbeat: Any) -> None:
        self.folder = folder
        self.rank = rank
        self.orders = orders
        self.heartbeat = heartbeat
        self.trace = Trace(lockstep=orders.lockstep)
        self.place = StepId(-1, 0)
        self.run: Any = None
        self.noise = noise.SameNoise()
        self.latest_loss: float | None = None
        self.evaluated_in_step = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        observer.observers.append(self.observe)
        with (
            register_optimizer_step_pre_hook(self.before_step),
            self.noise if self.orders.lockstep else contextlib.nullcontext(),
        ):
            yield

    def observe(self, event: str, **details: Any) -> None:
        self.heartbeat.value += 1
        getattr(self, "on_" + event.replace("-", "_").replace(" ", "_"))(**details)

    def on_settings(self, settings: Any, changes: dict[str, Any]) -> None:
        if self.orders.only_find_run_dir:
            self.trace.run_dir = settings.run_dir or settings.runs
            self.trace.has_micro_batch = bool(settings.micro_batch)
            raise SystemExit(0)
        if self.orders.lockstep and self.orders.lockstep.processes == lockstep.LEADER:
            changes.update(micro_batch=None, bitwise=False)
        self.noise.samples = 0
        changes["runs"] = self.folder / "runs"
        if settings.run_dir and not settings.run_dir.is_relative_to(self.folder):
            changes["run_dir"] = self.folder / f"run-{zlib.crc32(bytes(settings.run_dir)):08x}"

    def on_began(self, run: Any) -> None:
        self.run = run
        if self.trace.runs and self.trace.runs[-1]["steps"] is None and self.place not in self.trace.epochs:
            self.trace.runs.pop()  # a try that took no step
        self.place = StepId(len(self.trace.runs), run.position.updates)
        self.trace.runs.append(
            {
                "global batch": run.loader.total_batch_size,
                "resumed from": run.position.updates,
                "steps": None,
                "processes": run.prepared.processes,
                "bitwise": run.settings.bitwise,
                "is named": bool(run.settings.run_dir),
                "mixed precision": run.record.accelerator.native_amp,
            }
        )
        self.trace.has_batchnorm |= any(isinstance(layer, _BatchNorm) for layer in run.state.layers())
        if self.orders.lockstep:
            noise.silence(run.state.layers())

    def on_micro_batch(self, micro_batch: Any) -> None:
        self.trace.largest_micro_batch = max(self.trace.largest_micro_batch, micro_batch.slice.unique)
        self.evaluated_in_step = False
        self.begin_noise(micro_batch)

    def on_evaluation_batch(self, micro_batch: Any) -> None:
        self.evaluated_in_step = True
        self.begin_noise(micro_batch)

    def begin_noise(self, micro_batch: Any) -> None:
        if self.orders.lockstep:
            self.noise.begin(len(micro_batch.slice.offsets))

    def on_backward(self, loss: Tensor) -> None:
        self.latest_loss = loss.item()

    def before_step(self, optimizer: Any, *_: object) -> None:
        run = self.run
        if not (run and run.is_open and (run.steps.micro_step or optimizer in run.state.optimizers)):
            return
        names = {each: name for module in reversed(run.state.modules) for name, each in module.named_parameters()}
        if self.orders.lockstep:
            self.orders.lockstep.before_step(optimizer, names, self.place.step + 1, self.rank, self.trace.tolerance)
            return
        step = self.trace.steps.setdefault(self.place, {})
        step["the learning rate"] = [*step.get("the learning rate", []), lockstep.settings_of(optimizer)]
        for number, parameter in enumerate(each for group in optimizer.param_groups for each in group["params"]):
            if parameter.grad is not None:
                name = f"the gradient of {names.get(parameter, f'parameter {number}')}"
                step[name] = [*step.get(name, []), Bytes.of(parameter.grad)]

    def on_update(self) -> None:
        self.place = self.place._replace(step=self.run.position.updates)
        self.trace.epochs[self.place] = self.run.position.epochs
        if self.place == self.orders.kill_at:
            self.run.saves.requested = True
        if self.place == self.orders.pause_at:
            time.sleep(PAUSE_SECONDS)

    def on_saved(self) -> None:
        if self.orders.kill_at and self.place >= self.orders.kill_at:
            self.run.record.wait_for_save()
            (self.folder / f"{KILL_NOTE}-{self.place.step}").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_batch_loop(self) -> None:
        self.noise.samples = 0

    def on_logged(self, row: dict[str, Any], split: str) -> None:
        in_step = bool(self.run and self.run.steps.micro_step) and not self.evaluated_in_step
        for key in (key for key in row if not accelerator.is_timing(key)):  # the run takes those as they come
            for name, leaf in values.leaves(key if split == "scores" else f"{split}/{key}", row[key]):
                self.trace.logged[self.place, f"the logged {name}"] = Logged(leaf, in_step or leaf == self.latest_loss)

    def on_finished(self) -> None:
        run = self.run
        self.trace.runs[-1]["steps"] = run.position.updates
        if self.orders.lockstep:
            self.orders.lockstep.at_end(self.weights(), self.rank, self.trace.tolerance)
        elif self.rank == 0 and (folder := run.record.saver.final_state(run.position.updates, None)):
            of_run = f" of run {self.place.run + 1}" if self.place.run else ""
            for name, value in accelerator.saved_values(folder):
                self.trace.saved.update(values.leaves(f"{name}{of_run}", value))

    def weights(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for number, model in enumerate(dict.fromkeys([self.run.state.scored, *self.run.state.modules])):
            of_model = f" of model {number + 1}" if number else ""
            found |= {
                f"{name}{of_model}": each for name, each in model.state_dict().items() if isinstance(each, Tensor)
            }
        return found

    def finish(self) -> Trace:
        if self.run:
            self.trace.weights = {name: Bytes.of(each) for name, each in self.weights().items()}
        return self.trace
