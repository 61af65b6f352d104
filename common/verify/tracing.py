"""Inside a trial's process: notes what the script does, and carries out the trial's orders."""

import builtins
import contextlib
import functools
import inspect
import io
import os
import re
import signal
import sys
import traceback
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common import accelerator  # its modules seed a script when imported, which must happen in its place
from common.accelerator import observer

from . import lockstep, noise, values
from .lockstep import Lockstep
from .values import Sketch

WEIGHTS = "the run's weights"
NOT_THE_SCRIPTS = ("common.", "tqdm", "warnings", "mlflow", "wandb")
WIDEST_ROW = 256  # numbers of a gathered row that are kept
COUNTS_BATCHES = re.compile(rb"for .* in .*(islice\(|zip\(.*(range|count)\()")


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
    kill_at: StepId | None = None  # after the first checkpoint that can be taken there
    after_downtime: bool = False  # the script's clocks are a day ahead


@dataclass
class Trace:
    run_dir: Path | None = None
    runs: list[dict[str, Any]] = field(default_factory=list)
    epochs: dict[StepId, int] = field(default_factory=dict)  # of each update
    steps: dict[StepId, list[dict[str, Any]]] = field(default_factory=dict)  # settings and gradients, by optimizer
    gathered: dict[tuple[StepId, str], list[Any]] = field(default_factory=dict)
    logged: dict[tuple[StepId, str], list[Logged]] = field(default_factory=dict)
    at_start: dict[str, Any] = field(default_factory=dict)  # the script's variables
    after_last_batch: dict[str, Any] = field(default_factory=dict)
    at_end: dict[str, Any] = field(default_factory=dict)
    last_loop_length: int = 0
    largest_micro_batch: int = 0
    texts: dict[tuple[StepId, str], str] = field(default_factory=dict)  # by the line that has written them
    latest_losses: dict[StepId, float | None] = field(default_factory=dict)
    squares: set[tuple[int, int]] = field(default_factory=set)
    signs: set[str] = field(default_factory=set)  # of likely causes
    lockstep: Lockstep | None = None
    written: set[str] = field(default_factory=set)

    @property
    def tolerance(self) -> float:
        return lockstep.MIXED_PRECISION_TOLERANCE if self.runs[-1]["mixed precision"] else lockstep.TOLERANCE


class Tracer:
    def __init__(self, script: Path, folder: Path, rank: int, orders: Orders, heartbeat: Any) -> None:
        self.script = str(script)
        self.folder = folder
        self.rank = rank
        self.orders = orders
        self.heartbeat = heartbeat
        self.trace = Trace(lockstep=orders.lockstep)
        self.place = StepId(-1, 0)
        self.run: Any = None
        self.frames: list[FrameType] = []  # the script's, as its latest run began
        self.noise = noise.SameNoise()
        self.evaluations: Any = None
        self.latest_loss: float | None = None
        self.evaluated_in_step = False
        self.bodies = 0
        self.is_own_file = functools.cache(
            lambda file: file == self.script or accelerator.is_own_file(file) and file[0] != "<"
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        observer.observers.append(self.observe)
        if self.rank == 0 and self.orders.lockstep:
            self.listen_to_text()
        sys.addaudithook(self.note_reading)
        values.mark_clocks(self.is_own_file, self.orders.after_downtime)
        with (
            register_optimizer_step_pre_hook(self.before_step),
            self.noise if self.orders.lockstep else contextlib.nullcontext(),
        ):
            yield

    def note_reading(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self.run and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(arguments[0])
            is_read = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_read and path in self.trace.written and not path.startswith(str(self.run.record.folder.path)):
                self.trace.signs.add("own files")

    def observe(self, event: str, **details: Any) -> None:
        self.heartbeat.value += 1
        getattr(self, "on_" + event.replace("-", "_").replace(" ", "_"))(**details)

    def on_settings(self, settings: Any, changes: dict[str, Any]) -> None:
        if self.orders.only_find_run_dir:
            self.trace.run_dir = settings.run_dir or settings.runs
            raise SystemExit(0)
        if self.orders.lockstep and self.orders.lockstep.processes == 1:
            changes.update(micro_batch=None, bitwise=False)
        self.noise.samples = 0
        changes["runs"] = self.folder / "runs"
        if settings.run_dir and not settings.run_dir.is_relative_to(self.folder):
            changes["run_dir"] = self.folder / f"run-{zlib.crc32(bytes(settings.run_dir)):08x}"

    def on_began(self, run: Any) -> None:
        self.run = run
        self.place = StepId(len(self.trace.runs), run.position.updates)
        about = {"global batch": run.loader.total_batch_size, "resumed from": run.position.updates, "steps": None}
        about |= {"processes": run.prepared.processes, "bitwise": run.prepared.settings.bitwise}
        about["is named"] = bool(run.prepared.settings.run_dir)
        self.trace.runs.append(about | {"mixed precision": run.record.accelerator.native_amp})
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        outermost = max(number for number, each in enumerate(stack) if each.f_code.co_filename == self.script)
        self.frames = [each for each in stack[: outermost + 1] if self.is_own_file(each.f_code.co_filename)]
        if any(isinstance(layer, _BatchNorm) for layer in run.state.layers()):
            self.trace.signs.add("batchnorm")
        if self.orders.lockstep:
            noise.silence(run.state.layers())
        self.trace.at_start = self.variables()

    def on_micro_batch(self, run: Any) -> None:
        self.bodies += 1
        samples = run.steps.micro_step.micro_batch.slice.unique
        self.trace.largest_micro_batch = max(self.trace.largest_micro_batch, samples)
        self.evaluated_in_step = False
        self.begin_noise(run.steps.micro_step.micro_batch)

    def begin_noise(self, micro_batch: Any) -> None:
        if self.orders.lockstep:
            self.noise.begin(len(micro_batch.slice.offsets))

    def on_backward(self, loss: Tensor) -> None:
        self.latest_loss = loss.item()
        self.trace.squares |= self.noise.squares

    def before_step(self, optimizer: Any, *_: object) -> None:
        run = self.run
        if not (run and run.is_open and (run.steps.micro_step or optimizer in run.state.optimizers)):
            return
        names = {each: name for module in reversed(run.state.modules) for name, each in module.named_parameters()}
        if self.orders.lockstep:
            self.orders.lockstep.before_step(optimizer, names, self.place.step + 1, self.rank, self.trace.tolerance)
            return
        step: dict[str, Any] = {"the learning rate": lockstep.settings_of(optimizer)}
        for number, parameter in enumerate(each for group in optimizer.param_groups for each in group["params"]):
            if parameter.grad is not None:
                step[f"the gradient of {names.get(parameter, f'parameter {number}')}"] = Sketch.of(parameter.grad)[1]
        self.trace.steps.setdefault(self.place, []).append(step)

    def on_update(self, run: Any) -> None:
        self.place = self.place._replace(step=run.position.updates)
        self.trace.epochs[self.place] = run.position.epochs
        if self.place == self.orders.kill_at:
            run.saves.requested = True

    def on_saved(self, run: Any) -> None:
        if self.place == self.orders.kill_at:
            run.record.wait_for_save()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_batch_loop(self, run: Any) -> None:
        self.trace.last_loop_length = self.bodies
        self.bodies = 0
        self.noise.samples = 0
        self.trace.after_last_batch = self.variables(only_numbers=True)

    def on_evaluation(self, evaluations: Any) -> None:
        self.evaluations = evaluations
        self.evaluated_in_step = True

    def on_evaluation_batch(self, micro_batch: Any) -> None:
        self.begin_noise(micro_batch)

    def listen_to_text(self) -> None:
        tracer = self

        class Listening(io.TextIOWrapper):
            def write(self, text: str) -> int:
                tracer.note_text(text)
                return super().write(text)

        def listening(file: Any) -> Any:
            if not (type(file) is io.TextIOWrapper and file.writable()):
                return file
            settings = {name: getattr(file, name) for name in ("encoding", "errors", "line_buffering")}
            return Listening(file.detach(), newline="", **settings)

        plain_open = io.open
        builtins.open = io.open = lambda *args, **kwargs: listening(plain_open(*args, **kwargs))
        sys.stdout = listening(sys.stdout)
        sys.stderr = listening(sys.stderr)

    def note_text(self, text: str) -> None:
        """Not what is written of a single batch, before anything has been run, by us, or by a progress bar."""
        is_of_step = self.run and self.run.steps.micro_step and not self.evaluated_in_step
        if is_of_step or self.evaluations and self.evaluations.stack or not (self.run or self.evaluations):
            return
        frame: Any = sys._getframe(1)
        while frame and not self.is_own_file(frame.f_code.co_filename):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(NOT_THE_SCRIPTS) and not module.startswith("common.verify"):
                return
            frame = frame.f_back
        if frame:
            key = self.place, f"line {frame.f_lineno} of {Path(frame.f_code.co_filename).name}"
            self.trace.texts[key] = self.trace.texts.get(key, "") + text
            self.trace.latest_losses[self.place] = self.latest_loss

    def on_gathered(self, value: Any) -> None:
        frame: Any = inspect.currentframe()
        while frame.f_back and not self.is_own_file(frame.f_code.co_filename):
            frame = frame.f_back
        line = f"what is gathered in line {frame.f_lineno} of {Path(frame.f_code.co_filename).name}"
        for path, rows in gathered_rows(value):
            self.trace.gathered.setdefault((self.place, line + path), []).append(rows)

    def on_logged(self, values: dict[str, Any], split: str) -> None:
        in_step = bool(self.run and self.run.steps.micro_step) and not self.evaluated_in_step
        for key, value in values.items():
            for name, leaf in self.leaves(key if split == "scores" else f"{split}/{key}", value):
                of_own_batch = isinstance(leaf, float) and (in_step or leaf == self.latest_loss)
                self.trace.logged.setdefault((self.place, f"the logged {name}"), []).append(Logged(leaf, of_own_batch))

    def on_finished(self, run: Any) -> None:
        self.trace.runs[-1]["steps"] = run.position.updates

    def leaves(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        for path, leaf in values.named_leaves(str(name), value):
            yield path, Sketch.of(leaf) if isinstance(leaf, Tensor) else leaf

    def variables(self, only_numbers: bool = False) -> dict[str, Any]:
        """A frame keeps its variables after its function has returned."""
        found = {}
        for frame in reversed(self.frames):
            for name, value in [*frame.f_globals.items(), *frame.f_locals.items()]:
                is_ours = type(value).__module__.startswith("common.") and not hasattr(value, "state_dict")
                is_number = isinstance(value, float) or isinstance(value, Tensor) and value.ndim == 0
                if not (name.startswith("__") or is_ours or only_numbers and not is_number):
                    found[name] = value
        if not only_numbers:
            found |= {WEIGHTS: self.run.state.scored}
            found |= {f"the saved object {name}": each for name, each in self.run.state.others.items()}
        return {path: leaf for name, value in found.items() for path, leaf in self.leaves(name, value)}

    def finish(self) -> Trace:
        if self.run:
            self.trace.at_end = self.variables()
            loader = self.run.loader
            if not accelerator.repeats_itself(loader):
                self.trace.signs.add("own generator")
            if not getattr(loader.collate_fn, "__module__", "").startswith(("torch.", "common.")):
                self.trace.signs.add("collate")
            if values.Timing.has_decided:
                self.trace.signs.add("clock")
            if COUNTS_BATCHES.search(Path(self.script).read_bytes()):
                self.trace.signs.add("position")
        return self.trace


def gathered_rows(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A tensor as a table of numbers, and a list of other things as checksums. A single number stays one."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.astype(np.float64))
    if isinstance(value, Tensor):
        if value.ndim == 0:
            yield path, float(value.item())
        elif value.numel():
            table = value.detach().to_dense().reshape(len(value), -1)
            yield path, table[:, :: 1 + table.shape[1] // (WIDEST_ROW + 1)].double().numpy().copy()
    elif isinstance(value, int | float):
        yield path, float(value)
    elif hasattr(value, "items"):
        for key, each in value.items():
            yield from gathered_rows(each, f"{path}, under {key}")
    elif isinstance(value, tuple) and any(isinstance(each, Tensor | np.ndarray | list | dict) for each in value):
        for number, each in enumerate(value, 1):
            yield from gathered_rows(each, f"{path}, part {number}")
    elif isinstance(value, list | tuple):  # of samples or of columns, so only the sums of its parts are comparable
        leaves = [leaf for _, leaf in values.named_leaves("", value) if isinstance(leaf, Tensor)]
        if leaves:
            yield path, sum(each.double().abs().sum().item() for each in leaves)
        else:
            rows = [each if isinstance(each, int | float) else zlib.crc32(repr(each).encode()) % 97 for each in value]
            yield path, np.array(rows, dtype=float).reshape(-1, 1)
