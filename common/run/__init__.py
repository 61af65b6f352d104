"""`Run` leads a script through its epochs, steps and evaluations. Each of its parts has a module here."""

import contextlib
import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common._system.leader import on_main
from common._system.machine import _bfloat16_hint
from common._system.progress import Progress, cell, scalars, table
from common._system.signals import STOPPED_STATUS, StopRequest
from common.data import Data, Split
from common.errors import UserError, warn
from common.metrics import Metrics
from common.options import _later_value
from common.run import _evaluation
from common.run._history import RESERVED, UNTIMED_STEPS, _or_none, _StepLog, require_finite
from common.run._meetings import Meetings
from common.run._passes import PassSampler
from common.run._position import Position
from common.run._rates import Rates
from common.run._records import Records
from common.run._state import TrainingState
from common.run._steps import FOREIGN_LOADER, Steps
from common.sampling import _reseed

Batch = Any  # (inputs, targets, keys) from our readers, and whatever collate_fn makes from a Dataset


class Run:
    """Continues the run in `args.output_dir`, or starts it. Every process makes the same calls."""

    # Known once the script has prepared them, and has called `epochs`.
    model: nn.Module
    network: nn.Module  # unwrapped, as it is scored and saved
    optimizer: torch.optim.Optimizer | None
    _state: TrainingState
    _rates: Rates
    _steps: Steps

    def __init__(self, accelerator: Accelerator, args: Namespace, data: Data) -> None:
        self.accelerator, self.args, self.data = accelerator, args, data
        self._records = records = Records(accelerator, args, data)
        self.folder, self.journal = records.folder, records.journal
        bitwise, processes = bool(_later_value(args, "bitwise")), accelerator.num_processes
        self.sampler = PassSampler(
            len(data.train), records.global_batch, processes, args.batch_size, args.seed, 0, bitwise
        )
        accelerator.gradient_accumulation_steps = self.sampler.accumulation
        self._position = Position.plan(
            self.sampler.steps_per_epoch, args.epochs, args.max_steps, "epochs" in args.given, records.saved_step
        )
        self.schedule_steps, self.last_step = self._position.schedule_steps, self._position.last_step
        self.first_step = self._position.first_step
        self._log = _StepLog(self.sampler.accumulation, torch.float64 if bitwise else torch.float32)
        self._batch_ended = False
        self._shards: dict[int, _evaluation.Shard] = {}
        self.scored: dict[str, Metrics] = {}

    @property
    def step(self) -> int:
        """How many updates are done."""
        return self._position.step

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def __enter__(self) -> "Run":
        self.stop = StopRequest()
        self.meetings = Meetings(self.accelerator, self.stop)
        self.progress = Progress(self.last_step, self.step, visible=self.accelerator.is_main_process)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.progress.close()
        try:
            if kind is None:
                self._finish()
        finally:
            self.stop.restore_handlers()
            self._records.release()
        if kind is None:
            on_main(lambda: None)  # nobody goes on until the folder is free
            self.accelerator.end_training()

    def train_loader(self) -> DataLoader:
        return self.data.train.loader(self.sampler, self.accelerator.device)

    def epochs(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, weights: nn.Module | None = None
    ) -> Iterator[int]:
        """Restores all that was prepared or registered, and yields each remaining epoch's number.

        `weights` is scored and saved in place of the model: an EMA, say.
        """
        self._begin(model, optimizer, weights)
        for epoch in self._position.remaining_epochs():
            self._position.epoch = epoch
            model.train()
            _reseed(self.args.seed, epoch, 0, 2, device=self.accelerator.device)
            yield epoch
            if self.step != self._position.epoch_end:
                raise UserError(FOREIGN_LOADER)

    def _begin(self, model: nn.Module, optimizer: torch.optim.Optimizer | None, weights: nn.Module | None) -> None:
        args, accelerator = self.args, self.accelerator
        self._state = state = TrainingState(accelerator, model, optimizer, weights)
        self.model, self.optimizer, self.network = model, optimizer, state.scored
        self._rates = Rates(accelerator, state, args.schedule, args.warmup, self.schedule_steps)
        if "lr" in args.given and args.lr not in self._rates.first:
            warn(
                f"--lr is {args.lr}, but no parameter group has that rate. Each keeps the one that the script gave it."
            )
        self._records.check(state, self._position, self._rates.fingerprint)
        self._steps = Steps(accelerator, state, model, self.sampler, self.data.train)
        if self._records.checkpoint:
            state.restore(self._records.checkpoint)
        state.capture()  # refuses now what could not be restored later
        self._records.begin()
        self.progress.say(self._summary())
        kernels = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 3)
        plain_cpu = (accelerator.device.type, accelerator.mixed_precision) == ("cpu", "no")
        if plain_cpu and kernels > 10**6 and (hint := _bfloat16_hint()):
            self.progress.say(f"hint    {hint}")

    def batches(self, loader: DataLoader) -> Iterator[tuple[Batch, float]]:
        """Yields each batch with the share that turns its summed loss into its part of the update's mean."""
        self._steps.check(loader)
        if self._records.checkpoint:
            # Again, because the checkpoint already holds the effects of the epoch's opening code, which has just rerun.
            self._state.restore(self._records.checkpoint)
            self._records.checkpoint = None
        if not self.model.training:
            self.model.train()
        if remaining := self._position.epoch_end - self.step:
            self.sampler.first_step = self.step
            self.meetings.restart_clock()
            batches = iter(loader)
            with self._steps.updates.installed():
                for keys in itertools.islice(self.sampler.global_batches(), remaining):
                    self._log.rates[self.step + 1] = self._rates.set_for(self.step)
                    for batch_and_share in self._steps.passes(self.step, keys, batches):
                        self._batch_ended = False
                        yield batch_and_share
                        if not self._batch_ended:
                            raise UserError("call run.end_batch(loss) for every batch.")
                    self._after_step(len(keys))  # here, so that a checkpoint has the effects of the whole loop body
            next(batches, None)  # lets the loader see its end, or Accelerate takes it to be still running
            if self.accelerator.gradient_state.in_dataloader and hasattr(loader, "end"):
                loader.end()
        _reseed(self.args.seed, self.epoch, 1, 2, device=self.accelerator.device)

    def end_batch(self, loss: Tensor, **values: Tensor | float) -> None:
        """Notes the loss, and other named values for the log. The run logs, saves and stops after the loop body."""
        self._log.add(self.step + 1, self._steps.updates.weight(), {"loss": loss, **values})
        self._batch_ended = True
        self._position.step += self.accelerator.sync_gradients

    def _after_step(self, samples: int) -> None:
        args, position, records = self.args, self._position, self._records
        self.meetings.samples += samples
        self.progress.advance()
        save_due = position.save_due(args.checkpoint_period, args.checkpoint_every_steps)
        epoch_over, since_start = self.step == position.epoch_end, self.step - position.first_step
        if not (save_due or epoch_over or self.meetings.due() or since_start <= UNTIMED_STEPS):
            return
        unsaved_seconds = self._meet()
        if self.meetings.stopping:
            self._save_and_exit()
        if save_due or unsaved_seconds > 60 * args.checkpoint_minutes:
            records.save(self._state, self.step)
        elif epoch_over:
            records.hold(self._state, self.step)  # in case a stop comes during the evaluation
        self.meetings.restart_clock()

    def _meet(self) -> float:
        """Logs the steps since the last meeting, and returns the age of the last checkpoint."""
        mine = [*self._log.means(), time.monotonic() - self._records.saved_at]
        (*means, unsaved_seconds), seconds, samples = self.meetings.hold(mine)
        self.journal.add_time(seconds, samples, self.step - self.first_step)
        loss = self._log.close(means, self.journal, self.epoch, self._position.epoch_end, self.args.log_every)
        self._records.publish()
        self.progress.status(f"epoch {self.epoch}  loss {cell(loss)}  {self.journal.samples_per_second:,.0f} samples/s")
        return unsaved_seconds

    def splits_to_score(self) -> list[Split]:
        """Validation after each epoch and test after the last; test after each if there is no validation."""
        if self.step == self.last_step:
            return self.data.evaluation
        return [] if self.epoch % _later_value(self.args, "score_period", 1) else self.data.evaluation[:1]

    @contextlib.contextmanager
    def evaluating(self, split: Split, metrics: Metrics) -> Iterator[tuple[Any, Iterator[Batch]]]:
        """Gives the model as it would be saved and this process's batches; then combines and logs `metrics`."""
        if id(split) not in self._shards:
            self._shards[id(split)] = _evaluation.Shard(
                self.accelerator, split, self.args.batch_size, self.sampler.global_batch
            )
        with _evaluation.as_saved(self._state.modules):
            yield self.network, self._shards[id(split)].batches(self.args.seed, self.stop, self._save_and_exit)
        _reseed(self.args.seed, self.epoch, 2, 2, device=self.accelerator.device)
        scores = _evaluation.combined_scores(metrics)
        require_finite(scores.get("loss") or 0, self.step)
        if taken := scores.keys() & set(RESERVED):
            raise UserError(f"a score cannot be called {', '.join(taken)}: the log uses that name.")
        scores = {name: _or_none(value) for name, value in scores.items()}
        best_by = _later_value(self.args, "best_by")
        if split.name == "validation" and (merit := _evaluation.merit(metrics, scores, best_by)) is not None:
            earlier = [] if self.journal.best else [row for row in self.journal.rows if row.get("split") == split.name]
            merits = {row["step"]: _evaluation.merit(metrics, row, best_by) for row in earlier}
            self._records.keep_if_best(
                self._state, self.step, merit, {s: m for s, m in merits.items() if m is not None}
            )
        self.scored[split.name] = metrics
        self.journal.rows.append({"step": self.step, "epoch": self.epoch, "split": split.name, **scores})
        self._records.publish()
        shown = "  ".join(f"{name} {cell(value)}" for name, value in scalars(scores).items())
        self.progress.say(f"epoch {self.epoch} {split.name}:  {shown}")

    def _save_and_exit(self) -> None:
        self._records.save(self._state, self.step)
        self.progress.say(f"Stopped and saved at step {self.step}. Run the same command again to continue.")
        self.accelerator.end_training()
        raise SystemExit(STOPPED_STATUS)

    def _finish(self) -> None:
        if not self.step or not hasattr(self, "_steps"):
            raise UserError(FOREIGN_LOADER)
        if self._log.values:  # the script left its loops early
            self._meet()
        self._records.save(self._state, self.step)
        rows = [row for row in self.journal.rows if row["step"] == self.step and "split" in row]
        scores = {row["split"]: {k: v for k, v in row.items() if k not in RESERVED} for row in rows}
        self._records.finish(self._state, self._position, scores, {name: self.scored[name] for name in scores})
        if scores:
            self.progress.say("\n" + table([{"split": name, **scalars(values)} for name, values in scores.items()]))
        self.progress.say(
            f"\nTrained on {self.data.source} for {self.step:,} steps in {self.journal.seconds:,.1f} s "
            f"({self.journal.samples_per_second:,.0f} samples/s). Results are in {self.folder.path}"
        )

    def _summary(self) -> str:
        sizes = ", ".join(f"{len(split):,} {split.name}" for split in [self.data.train, *self.data.evaluation])
        parameters = sum(parameter.numel() for model in self._state.models for parameter in model.parameters())
        name = getattr(self.args, "model", type(self.network).__name__)
        return (
            ("" if self.data.summary else f"data    {self.data.source}: {sizes}\n")
            + f"model   {name}, {parameters:,} parameters, recipe {self.args.recipe}\n"
            f"steps   {self.last_step:,} with a global batch of {self.sampler.global_batch} "
            f"(processes: {self.sampler.processes}, forward passes each: {self.sampler.accumulation})\n"
            f"output  {self.folder.path}" + (f", resuming from step {self.step}" if self.step else "")
        )
