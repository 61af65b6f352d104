"""Accelerate's `Accelerator`, under which a script gives on N processes, and after a kill, what it gives on one."""

import atexit
import contextlib
import inspect
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import accelerate
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from . import arguments, secrets, settings_files
from .batches import gathering
from .batches.loader import Loader
from .console import say
from .display import summary
from .errors import TWO_STAGES, UserError, banner, refuse_if_any, warn_once
from .files import as_json, read_json, write_whole
from .observer import notify
from .processes import launch
from .processes.group import from_main, on_main
from .record import lookup
from .record.metrics_log import Row, plain, with_split
from .record.run_dir import RunDir
from .run.counting import Resumed
from .run.evaluation import UNSHARED, Evaluations
from .run.run import Phase, Run
from .saving import frames
from .saving.plain_data import PlainData, is_plain_data
from .saving.state import TrainingState, parameters_of
from .saving.values import is_scalar
from .settings import CONTINUE, Arguments, Settings
from .steps import optimizer as optimizers
from .steps.optimizer import Optimizer
from .steps.pending import Logged
from .steps.position import ENDLESS, EpochNumbers, Length, Position
from .steps.prepared import Prepared

T = TypeVar("T")
STATE_NOTE = "saved_by.json"


class Accelerator(accelerate.Accelerator):
    """Takes Accelerate's own arguments, and by keyword those of `settings.Arguments`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ours = {each.name: kwargs.pop(each.name) for each in fields(Arguments) if each.name in kwargs}
        changes: dict[str, Any] = {}
        settings = Settings.of(**ours)
        notify("settings", settings=settings, changes=changes)
        settings = replace(settings, **changes)
        settings_files.watch(settings_files.named_in(settings.config))
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        refuse_if_any(settings.faults() + arguments.faults_in(given), "Accelerator cannot take these arguments:")
        # A library may make an accelerator to learn the device, on one process and at any time.
        within_run = bool(Run.open_run and Run.open_run.phase is Phase.LOOPING)
        is_for_a_run = (settings.run_dir or ours.get("config") is not None) and not within_run
        is_on_every_process = is_for_a_run or not launch.has_accelerator
        if is_for_a_run and Evaluations.newest:
            Evaluations.newest.require_shared()
        cpu = arguments.join(given)
        super().__init__(**arguments.completed(given, cpu))
        self._accumulation = self.gradient_state.num_steps
        self.gradient_state.plugin_kwargs["adjust_scheduler"] = False  # or a scheduler counts micro-batches too
        if is_on_every_process:
            lookup.Launch.id = from_main(uuid.uuid4().hex)
            launch.after_accelerator(self, settings.bitwise, settings.bitwise_threads)
            settings = arguments.agreed(settings, ours.get("config"))
            settings = replace(settings, continued=on_main(lambda: lookup.continued_folder(settings)))
        elif not within_run:
            settings = replace(settings, continued=lookup.continued_folder(settings))
        self._settings = settings
        self._run_dir = RunDir.of(settings)
        self._ignored: list[object] = []
        self._already_finished: bool | None = None
        self._start()

    def _start(self) -> None:
        self._prepared = Prepared(self, self._settings)
        self._evaluations = Evaluations(self._prepared)
        self._run: Run | None = None
        self._prepared_for_run = 0, 0  # models and optimizers

    @property
    def run_dir(self) -> Path:
        return self._run_dir.ask()

    @property
    def project_dir(self) -> str | None:
        return self._with_run_dir(self.project_configuration.project_dir)

    @property
    def logging_dir(self) -> str | None:
        return self._with_run_dir(self.project_configuration.logging_dir)

    def _with_run_dir(self, folder: str | None) -> str | None:
        """Accelerate's constructor only looks whether there is one."""
        return str(self.run_dir / "logs") if folder == arguments.LOGS and "_run_dir" in vars(self) else folder

    @property
    def already_finished(self) -> bool:
        """Whether the run had finished before this launch, so that `epochs` yields nothing."""
        if self._already_finished is None:
            raise UserError("accelerator.already_finished is known only once accelerator.epochs has been called.")
        return self._already_finished

    @property
    def updates(self) -> int:
        """How many updates are done. Unlike `enumerate`, it survives a resume."""
        return self._prepared.position.updates

    @property
    def gradient_accumulation_steps(self) -> int:
        """Accelerate keeps one value for all accelerators."""
        return self._accumulation

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self._accumulation = steps

    def describe(
        self,
        *,
        flags: Row | None = None,
        may_change: Iterable[str] = (),
        command: Sequence[str] | None = None,
        facts: Row | None = None,
        files: Row | None = None,
    ) -> None:
        """Adds what is known only once the data is loaded. Call it before `epochs`, or with facts alone after them.

        flags       the script's options, which complete the config
        may_change  more of their keys that may differ on a resume
        command     the script's file and its arguments, if sys.argv does not have them
        facts       plain data for the checkpoints and results.json; a resume with another "data_digest" is refused
        files       JSON files for the run's folder, by name; "model.json" adds to the run's own
        """
        self._refuse_if_looping("a description")
        if self._run and self._run.is_open:
            self._run.record.metadata |= secrets.hidden(facts or {})
        self._settings = self._settings.described(flags, may_change, command, facts, files)
        settings_files.watch(settings_files.named_in(self._settings.config))

    def epochs(
        self,
        loader: Any,
        epochs: int | Iterable[int],
        *,
        max_updates: int | None = None,
        weights: nn.Module | None = None,
    ) -> Iterator[int]:
        """Begins the run: restores all that was prepared or registered, and yields the epochs that remain.

        The loops end after `max_updates`, with the code after that epoch's batches. `weights`, an EMA say, is saved
        in place of the model.
        """
        self._evaluations.require_shared()
        numbers = EpochNumbers(epochs)
        if not (isinstance(loader, Loader) and self._models):
            raise UserError(
                "accelerator.epochs needs a prepared model, and the loader that `prepare` returned. "
                "After free_memory(), prepare them again: it forgets what was prepared."
            )
        if self._run:
            self._try_again(self._run, loader)
        if not (numbers.count and loader.length):
            raise UserError(f"there is nothing to train on: {numbers.count} epochs of {loader.length} batches.")
        if numbers.count == ENDLESS and max_updates is None:
            raise UserError("endless epochs need max_updates=. It may be large, since `break` ends a run too.")
        if max_updates is not None and not (max_updates == int(max_updates) > 0):
            raise UserError(f"max_updates: expected a whole number from 1, not {max_updates!r}.")
        optimised = {parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)}
        models = sorted(self._models, key=lambda model: optimised.isdisjoint(model.parameters()))
        state = self._state(models, self._optimizers, weights)
        state.note_unprepared(frames.read_locals(sys._getframe(1)).values())  # documented, despite its name
        for other in self._prepared.loaders:
            other.evaluation_splitter = None if other is loader else self._prepared.evaluation_splitter(other)

        self._prepared.follow_seed()
        if self._settings.bitwise:
            launch.compute_bitwise(self.device, self._settings.bitwise_threads)
        self.gradient_state.plugin_kwargs["adjust_scheduler"] = False  # another accelerator may have reset it
        length = Length(numbers, max_updates and int(max_updates), loader.length, self.gradient_accumulation_steps)
        self._run = Run(self, self._settings, self._run_dir, self._evaluations, state, loader, length, self._ignored)
        self._prepared_for_run = len(self._models), len(self._optimizers)
        self._already_finished = self._run.record.is_finished
        if self._settings.continued:
            os.environ.pop(CONTINUE, None)  # it means one run
        skipped = self._run.position.epochs
        return Resumed(self._run.remaining_epochs(), skipped) if skipped else self._run.remaining_epochs()

    def _try_again(self, run: Run, loader: Loader) -> None:
        """A script may, until it has taken a step, as find_executable_batch_size does."""
        if not run.is_untrained:
            raise UserError(f"an accelerator has one loop over epochs. {TWO_STAGES}")
        if (len(self._models), len(self._optimizers)) != self._prepared_for_run:
            raise UserError("the first try's model or optimizer is still prepared. Begin each with free_memory().")
        self._withdraw(run)
        self._prepared.pending.forget_losses(run.steps.number)
        self._prepared.loaders = [loader if each is run.loader else each for each in self._prepared.loaders]

    def _withdraw(self, run: Run) -> None:
        run.close()
        self._run_dir.withdraw()
        self._run = None
        self._prepared.position = Position()

    def _state(self, models: list[Any], optimizers: list[Any], weights: nn.Module | None) -> TrainingState:
        others = [*(each.scheduler for each in self._schedulers), *self._custom_objects]
        return TrainingState(self, models, optimizers, others, weights)

    def _iterate(self, loader: Loader) -> Iterator[Any]:
        """What `for batch in loader` runs."""
        run = self._run
        if run and run.phase is Phase.LOOPING and run.epoch.would_train(loader):
            return run.epoch.start_training_loop()
        return self._evaluations.iterate(loader)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluations.sharing_nothing():
            return super().prepare(*args, **kwargs)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().prepare_model(model, *args, **kwargs)
        if not self._run:
            self._prepared.add_model(model)
        return model

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> DataLoader:
        if isinstance(data_loader, Loader):
            return data_loader
        is_placed = self.device_placement if device_placement is None else device_placement
        loader = Loader(data_loader, self.device if is_placed else None, self._iterate)
        if self._run or hasattr(loader, "micro_batch"):
            loader.evaluation_splitter = self._prepared.evaluation_splitter(loader)
        if not self._run:
            self._prepared.loaders.append(loader)
            self._prepared.follow_seed()
        return loader

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, Optimizer):
            self._refuse_if_looping("an optimizer")
            placed = self.device_placement if device_placement is None else device_placement
            optimizer = Optimizer(optimizer, device_placement=placed, scaler=self.scaler)
            optimizer._is_accelerate_prepared = True  # private: Accelerate then lists it, and does not wrap it again
        if optimizer not in self._prepared.optimizers:
            self._prepared.optimizers.append(optimizer)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        self._refuse_if_looping("a scheduler")
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # or it advances once per process
        prepared.optimizers = []  # or a step that fp16 skips holds it back, unless the optimizer is fused
        if self._settings.micro_batch and self.gradient_accumulation_steps == 1:
            prepared.step_with_optimizer = True  # or it advances once per micro-batch
        return prepared

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Also takes a dict, a SimpleNamespace or a dataclass of plain data, which a resume restores in place."""
        self._refuse_if_looping("an object to save")
        super().register_for_checkpointing(*(PlainData(each) if is_plain_data(each) else each for each in objects))

    def ignore(self, value: T) -> T:
        """Leaves an object, with all that it holds, out of the variables that checkpoints keep. Returns it."""
        if is_scalar(value):
            raise UserError(f"accelerator.ignore takes an object, such as a list or a data set, and not {value!r}.")
        if not any(value is each for each in self._ignored):
            self._ignored.append(value)
        return value

    def _refuse_if_looping(self, what: str) -> None:
        if self._run and self._run.phase is Phase.LOOPING:
            raise UserError(
                f"{what} must be handed over before accelerator.epochs, or a resume could not restore it. {TWO_STAGES}"
            )

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        folder = super().save_state(*args, **kwargs)
        if self._run and self._run.phase is Phase.LOOPING and self.is_main_process:
            write_whole(Path(folder, STATE_NOTE), as_json(lookup.author(self._settings)))
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        def look_at(_: Any, folder: str) -> None:
            if read_json(Path(folder, STATE_NOTE)) == lookup.author(self._settings):
                self._prepared.loaded_own_state = folder
            elif not self._run:
                warn_once("load_state is a warm start: it brings back no place in the run, so all epochs will run.")

        with self.register_load_state_pre_hook(look_at):
            super().load_state(*args, **kwargs)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        raise UserError("skip_first_batches is not needed: accelerator.epochs resumes within an epoch. Remove it.")

    def free_memory(self, *objects: Any) -> Any:
        if self._run and self._run.phase is Phase.LOOP_LEFT and self._run.is_untrained:
            self._withdraw(self._run)
        if not self._run or not self._run.is_open:
            position = self._prepared.position
            self._start()
            self._prepared.position.updates = position.updates
        return super().free_memory(*objects)

    def accumulate(self, *models: nn.Module) -> contextlib.nullcontext:
        """The loader has already decided whether this micro-batch closes its update."""
        return contextlib.nullcontext()

    no_sync = accumulate

    def backward(self, loss: Tensor, *, count: Any = None, reduction: str | None = None, **kwargs: Any) -> None:
        """`loss` is the mean over this micro-batch, or over its `count` targets, or with reduction="sum" a sum.

        Without either, one of torch's own losses says for itself what it is.
        """
        if reduction not in (None, "mean", "sum") or (count is not None and reduction == "sum"):
            raise UserError('accelerator.backward takes a mean, with or without count=, or reduction="sum".')
        run = self._run
        if not (run and run.steps.micro_step):
            raise UserError(
                "accelerator.backward belongs in `for epoch in accelerator.epochs(loader, …): for batch in loader:`, "
                "once through the loader in each epoch, and before the next batch is fetched. Elsewhere a step could "
                f"be neither divided nor resumed. {TWO_STAGES if run else ''}"
            )
        if not run.epoch.has_trained and any(each.loader is run.loader for each in self._evaluations.stack):
            raise UserError(
                "an earlier iterator over the training loader is still open in this epoch, as after "
                "`batches = iter(loader); next(batches)`, so this loop over it cannot train. To look at a batch, write "
                "next(iter(loader)), which keeps no iterator."
            )
        notify("backward", loss=loss)
        run.epoch.note_backward()
        self._evaluations.require_shared()
        run.steps.backward(loss, count, reduction, kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if groups := optimizers.by_loss_scale(self, parameters, self._optimizers):
            return optimizers.clip_norm(parameters, groups, max_norm, norm_type)
        return torch.zeros((), device=self.device)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        optimizers.clip_values(optimizers.by_loss_scale(self, parameters, self._optimizers), clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.sync_gradients:
            super().unscale_gradients(optimizer)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The whole batch, in order, with nothing added. What each process has read whole comes back as it is."""
        follows_loop = self._evaluations.is_unshared
        value = input_data
        run = self._run
        if self._evaluations.stack:
            loop = self._evaluations.stack[-1]
            assert loop.micro_batch
            value = gathering.gather(value, loop.micro_batch, loop.loader.total_batch_size, use_gather_object)
        elif run and run.steps.micro_step:
            source = run.steps.micro_step.micro_batch, run.loader.total_batch_size
            value = gathering.gather(value, *source, use_gather_object, run.epoch.switched_to_evaluation_mode)
        elif self.num_processes > 1 and (follows_loop or not gathering.same_everywhere(value)):
            raise UserError(
                "gather_for_metrics was called outside a loop over a prepared loader, where nothing tells which "
                "samples the values belong to. Call it inside the loop, on each batch's values."
            )
        return value

    @property
    def _in_step(self) -> bool:
        return bool(self._run and self._run.steps.micro_step)

    def gather(self, tensor: Any) -> Any:
        """In a loop over a prepared loader the micro-batches differ in size, which Accelerate's own cannot take."""
        if self._evaluations.stack or self._in_step:
            return self.gather_for_metrics(tensor)
        self._refuse_padded(tensor)
        return super().gather(tensor)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_padded(tensor)
        return super().reduce(tensor, *args, **kwargs)

    def _refuse_padded(self, value: Any) -> None:
        """A step may reduce a flag, which a padding sample does not spoil. What was gathered is the same everywhere."""
        evaluations = self._evaluations
        is_of_step = self._in_step and not (evaluations.stack or evaluations.latest)
        if not evaluations.has_padding or is_of_step:
            return
        if evaluations.stack or evaluations.is_unshared or not gathering.same_everywhere(value):
            raise UserError(
                "a batch had fewer samples than there are processes, so some were fed a padding sample, and a sum of "
                "their own would count it. Gather one value per sample with gather_for_metrics, in the loop."
            )

    def wait_for_everyone(self) -> None:
        with self._evaluations.sharing_nothing():
            super().wait_for_everyone()

    def init_trackers(self, project_name: str, config: Row | None = None, init_kwargs: Row | None = None) -> None:
        super().init_trackers(project_name, secrets.hidden(config), init_kwargs or {})

    def log(
        self, values: Row, step: int | None = None, log_kwargs: Row | None = None, *, split: str | None = None
    ) -> None:
        """One process may call it, or all. `step` is for trackers that the script has started itself."""
        split = split or "scores"
        run = self._run
        if run and run.epoch.repeats_opening:
            return
        shown = {name: secrets.hidden_aloud(each, str(name), f"the logged '{name}'") for name, each in values.items()}
        if run:
            run.record.note_scores(split, values)
        self._add_row(shown, split)
        if not (run and (run.record.is_finished or run.record.trackers.ours)):
            super().log(with_split(shown, split), self.updates if step is None else step, log_kwargs)

    def _add_row(self, values: Row, split: str) -> None:
        run = self._run
        named = {f"logged_{name}" if name in ("step", "split") else name: each for name, each in values.items()}
        written = plain(named)
        row = {"step": self.updates, "epoch": run.epoch.number if run else 0, "split": split} | written
        step = None if not run or self._evaluations.latest else run.steps.micro_step
        own_samples = step.micro_batch.slice.unique if step else None
        notify("logged", row=written, split=split)
        logged = Logged(row, self._prepared.pending.latest_loss, own_samples)
        if not (self._prepared.pending.add_row(logged) and self.is_main_process):
            return
        if not self._in_step:
            say(summary.row_line(row))
        if run and not run.is_open:
            self._evaluations.require_shared()
            run.record.add_late(logged.row)
        elif run and not run.record.is_finished:
            run.record.best.consider(row)

    def end_training(self) -> None:
        """Writes the weights, results.json and the report. The process group stays, for a run that follows."""
        if not sys.exception():
            self._evaluations.require_shared()
        if not self._run:
            for tracker in self.trackers:
                tracker.finish()
        elif self._run.is_open:
            self._run.finish()
        elif self._run.phase is Phase.ABANDONED:
            raise UserError(f"another run began before this end_training(), so {self.run_dir} has no results.")


@atexit.register
def leave() -> None:
    if launch.watch.failed:  # leaving the group would wait for the others
        return
    if Run.open_run:
        Run.open_run.abandon()
    unended = [each for each in Run.abandoned if each.exists() and not (each / "results.json").exists()]
    faults = [f"accelerator.end_training() was not called, so {each} has weights but no results." for each in unended]
    if launch.watch.differs_at_exit(Evaluations.completed_in_launch):
        faults.append(
            "only some processes have read a prepared loader, so what they computed is of their share of the samples. "
            "Read it on every process and use gather_for_metrics, or read a loader that was not prepared."
        )
    if Evaluations.newest and Evaluations.newest.is_unshared:
        faults.append(UNSHARED)
    launch.leave_group()
    if faults:
        print(banner(faults[0]), file=sys.stderr)
        launch.fail_at_exit()
