"""The position in a run: which step comes next, and when to log, save, stop or continue."""

import contextlib
import copy
import dataclasses
import itertools
import math
import statistics
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import options
from common._system.leader import on_main
from common._system.progress import Progress, cell, scalars, table
from common._system.signals import STOPPED_STATUS, StopRequest
from common.data import Data, Split
from common.errors import UserError
from common.metrics import Metrics
from common.optim import learning_rate
from common.run import _checkpoint as checkpoint
from common.run._folder import RunFolder
from common.run._history import UNTIMED_STEPS, Journal, require_finite, tracker_values
from common.run._meetings import Meetings
from common.sampling import StepSampler

Batch = tuple[Tensor, ...]  # inputs, targets, keys


class Run:
    """Continues the run in `args.output_dir`, or starts it. Every process makes the same calls."""

    def __init__(self, accelerator: Accelerator, args: Namespace, data: Data) -> None:
        self.accelerator, self.args, self.data = accelerator, args, data
        self.folder = RunFolder(args.output_dir)
        # Read by the first process and sent to the rest, so they need no shared disk.
        self.saved, results = on_main(self.folder.claim)
        earlier = results or (self.saved and self.saved["progress"])
        processes = accelerator.num_processes
        if earlier:
            self.folder.refuse_contradictions(earlier, args, data, processes)
        batch = earlier["global_batch_size"] if earlier else args.global_batch_size or args.batch_size * processes
        self.sampler = StepSampler(len(data.train), batch, processes, args.batch_size, args.seed)
        accelerator.gradient_accumulation_steps = self.sampler.accumulation

        self.schedule_steps = args.epochs * self.sampler.steps_per_epoch
        if args.max_steps and "epochs" not in args.given:
            self.schedule_steps = max(self.schedule_steps, args.max_steps)
        self.last_step = min(self.schedule_steps, args.max_steps or self.schedule_steps)
        if earlier:
            self._exit_unless_steps_remain(earlier["steps"], finished=bool(results))

        self.step = self.first_step = self.saved_step = self.saved["progress"]["steps"] if self.saved else 0
        self.journal = Journal(**self.saved["progress"]["journal"]) if self.saved else Journal()
        self.published_rows = len(self.journal.rows)
        self.losses: list[Tensor] = []  # one per batch since the last meeting, still on the device
        self.saved_at = time.monotonic()
        self.save_seconds: list[float] = []
        self.scored: dict[str, Metrics] = {}

    def _exit_unless_steps_remain(self, done: int, finished: bool) -> None:
        if finished and done == self.last_step:
            self.accelerator.print(f"The run in {self.folder.path} has already finished ({done:,} steps).")
            self.accelerator.end_training()
            raise SystemExit(0)
        if done > self.last_step:
            raise UserError(
                f"the run in {self.folder.path} has done {done:,} steps, and --epochs or --max-steps ask for only "
                f"{self.last_step:,}. Ask for more, or choose another --output-dir."
            )
        if not self.saved:
            raise UserError(f"{self.folder.path} has no whole checkpoint to go on from. Choose another --output-dir.")

    def __enter__(self) -> "Run":
        on_main(lambda: self.folder.begin(self.journal.rows))
        # purge_step hides what an earlier attempt logged from this step on.
        self.accelerator.init_trackers(self.args.script, init_kwargs={"tensorboard": {"purge_step": self.step}})
        for row in self.journal.rows:
            if row["step"] == self.step:
                self.accelerator.log(tracker_values(row), step=self.step)
        self.stop = StopRequest()
        self.meetings = Meetings(self.accelerator, self.stop)
        self.progress = Progress(self.last_step, self.step, visible=self.accelerator.is_main_process)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.progress.close()
        if kind is None:
            self._finish()
            on_main(self.folder.release)
            self.stop.restore_handlers()
            self.accelerator.end_training()

    def train_loader(self) -> DataLoader:
        return self.data.train.loader(self.sampler, self.accelerator.device)

    def epochs(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[int]:
        """Takes the prepared model and optimizer, restores them, and yields each remaining epoch's number."""
        self.model, self.optimizer = model, optimizer
        self.network = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        batchnorms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
        self.has_batchnorm = any(isinstance(layer, batchnorms) for layer in self.network.modules())
        self._restore()
        self.progress.say(self._summary())
        # A checkpoint precedes its step's evaluation, so one from an epoch's end re-enters that epoch.
        for self.epoch in range(max(1, self._epoch_of(self.step)), self._epoch_of(self.last_step) + 1):  # noqa: B020
            yield self.epoch

    def batches(self, loader: DataLoader) -> Iterator[tuple[Batch, float]]:
        """Yields each batch with the share that turns its summed loss into its part of the update's mean."""
        self.epoch_end = min(self.epoch * self.sampler.steps_per_epoch, self.last_step)
        steps = self.epoch_end - self.step
        if not steps:
            return
        self.model.train()
        self.rehearsing = self.saved is not None and self.accelerator.num_processes > 2
        if self.rehearsing:
            # DDP regroups its buckets after one step, which changes how sums of three or more terms round.
            # A step that is then undone puts it in the state of the unbroken run.
            yield from self._steps(loader, 1)
            self._restore()
        self.rehearsing, self.saved = False, None
        self.meetings.restart_clock()
        yield from self._steps(loader, steps)

    def _steps(self, loader: Iterable[Batch], count: int) -> Iterator[tuple[Batch, float]]:
        sampler, device = self.sampler, self.accelerator.device
        sampler.first_step = self.step
        batches, parts = iter(loader), sampler.processes * sampler.accumulation
        generator = (
            torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
        )
        compiled = hasattr(self.model, "_orig_mod")
        for keys in itertools.islice(sampler.global_batches(), count):
            self.samples_in_step = len(keys)
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate(self.args, self.step, self.schedule_steps)
            # For dropout and the like: a continued run draws what an unbroken one would.
            generator.manual_seed(hash((self.args.seed, self.step, self.accelerator.process_index)))
            # DDP divides by the processes, and `accelerator.backward` by the accumulation steps.
            share = parts / max(1, self.data.train.count_targets(keys))
            # BatchNorm refuses a lone sample. Two copies at half weight have the same statistics.
            doubled = self.has_batchnorm and len(keys) < 2 * parts
            if compiled and sampler.accumulation > 1:
                # Left to the backward pass, gradients would lie in a CUDA graph's memory, which the next pass reuses.
                for parameter in self.network.parameters():
                    parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            # Running an epoch's short last step eagerly saves compiling the model again.
            short = len(keys) < min(sampler.global_batch, sampler.samples)
            with torch.compiler.set_stance("force_eager") if compiled and short else contextlib.nullcontext():
                for batch in itertools.islice(batches, sampler.accumulation):
                    yield (tuple(torch.cat([t, t]) for t in batch), share / 2) if doubled else (batch, share)
        next(batches, None)  # lets the loader see its end, or Accelerate takes it to be still running

    def end_batch(self, loss: Tensor) -> None:
        """Logs, saves when that is due, and exits if any process was asked to stop."""
        if self.rehearsing:
            return
        self.losses.append(loss.detach())
        if not self.accelerator.sync_gradients:
            return
        self.step += 1
        self.meetings.samples += self.samples_in_step
        self.progress.advance()
        every, epoch_over = self.args.checkpoint_every_steps, self.step == self.epoch_end
        save_due = (
            self.step == self.last_step
            or (epoch_over and self.epoch % self.args.checkpoint_period == 0)
            or bool(every and self.step % every == 0)
        )
        if save_due or epoch_over or self.meetings.due() or self.step - self.first_step <= UNTIMED_STEPS:
            self._meet(save_due)

    def _meet(self, save_due: bool) -> None:
        mine = torch.stack(self.losses).float().view(-1, self.sampler.accumulation).mean(1).tolist()
        (*losses, unsaved_seconds), seconds, samples = self.meetings.hold([*mine, time.monotonic() - self.saved_at])
        self.losses = []
        self.journal.add_time(seconds, samples, self.step - self.first_step)
        for step, loss in enumerate(losses, self.step - len(losses) + 1):
            self.journal.add_loss(step, loss)
            if step % self.args.log_every == 0 or step == self.epoch_end:
                self.journal.log_losses(step, self.epoch, learning_rate(self.args, step - 1, self.schedule_steps))
        self._publish()
        mean_loss, speed = sum(losses) / len(losses), self.journal.samples_per_second
        self.progress.status(f"epoch {self.epoch}  loss {cell(mean_loss)}  {speed:,.0f} samples/s")
        if self.meetings.stopping:
            self._save_and_exit()
        if save_due or unsaved_seconds > 60 * self.args.checkpoint_minutes:
            self._save()
            self.meetings.restart_clock()

    def splits_to_score(self) -> list[Split]:
        """Validation after each epoch and test after the last; test after each if there is no validation."""
        return self.data.evaluation if self.step == self.last_step else self.data.evaluation[:1]

    @contextlib.contextmanager
    def evaluating(self, split: Split, metrics: Metrics) -> Iterator[tuple[Any, Iterator[Batch]]]:
        """Gives the model as it would be saved and this process's batches; then combines and logs `metrics`."""
        for buffer in self.network.buffers():  # BatchNorm's statistics differ by process
            broadcast(buffer)
        self.network.eval()
        with torch.no_grad():
            # Without DDP, which may communicate, and without autocast, which the saved weights won't have.
            yield getattr(self.network, "_original_forward", self.network), self._evaluation_batches(split)
        metrics.combine_processes()
        scores = metrics.scores()
        require_finite(scores["loss"], self.step)
        self.scored[split.name] = metrics
        self.journal.rows.append({"step": self.step, "epoch": self.epoch, "split": split.name, **scores})
        self._publish()
        shown = "  ".join(f"{name} {cell(value)}" for name, value in scalars(scores).items())
        self.progress.say(f"epoch {self.epoch} {split.name}:  {shown}")
        if split.name == "validation":
            first = sum(row.get("split") == "validation" for row in self.journal.rows) == 1
            on_main(lambda: self.folder.keep_if_best(self.network, self.step, metrics.merit(), first))

    def _evaluation_batches(self, split: Split) -> Iterator[Batch]:
        processes = self.accelerator.num_processes
        samples = max(self.sampler.global_batch // self.sampler.accumulation, processes * split.cheap_batch)
        loader = split.loader(StepSampler(len(split), samples, processes), self.accelerator.device)
        meetings = Meetings(self.accelerator, self.stop)
        for count, batch in enumerate(loader := self.accelerator.prepare(loader), 1):
            if len(batch[0]):
                yield batch
            meetings.samples += samples
            if meetings.due() or count == len(loader):
                meetings.hold()
                if meetings.stopping:
                    self._save_and_exit()

    def _publish(self) -> None:
        if rows := self.journal.rows[self.published_rows :]:
            on_main(lambda: self.folder.append(rows))
            for row in rows:
                self.accelerator.log(tracker_values(row), step=row["step"])
            self.published_rows += len(rows)

    def _restore(self) -> None:
        if self.saved:
            self.network.load_state_dict(self.saved["model"])
            # A copy, because the optimizer adopts the tensors that it is given.
            self.optimizer.load_state_dict(copy.deepcopy(self.saved["optimizer"]["optimizer"]))
            if self.accelerator.scaler and self.saved["optimizer"]["scaler"]:
                self.accelerator.scaler.load_state_dict(self.saved["optimizer"]["scaler"])

    def _save(self) -> None:
        if self.saved_step == self.step:
            return
        started, scaler = time.monotonic(), self.accelerator.scaler
        state = {"optimizer": self.optimizer.state_dict(), "scaler": scaler.state_dict() if scaler else None}
        # A continued run repeats this step's evaluation, so its rows are left out.
        rows = [row for row in self.journal.rows if row["step"] < self.step or "split" not in row]
        progress = self._identity() | {"journal": vars(dataclasses.replace(self.journal, rows=rows))}
        root, keep = self.folder.checkpoints, self.args.keep_checkpoints
        on_main(lambda: checkpoint.save(root, self.network, state, progress, keep))
        self.saved_step, self.saved_at = self.step, time.monotonic()
        self.save_seconds.append(self.saved_at - started)

    def _save_and_exit(self) -> None:
        self._save()
        self.progress.say(f"Stopped and saved at step {self.step}. Run the same command again to continue.")
        self.accelerator.end_training()
        raise SystemExit(STOPPED_STATUS)

    def _finish(self) -> None:
        scores = {name: metrics.scores() for name, metrics in self.scored.items()}
        results = self._identity() | {
            "world_size": self.accelerator.num_processes,
            "device": self.accelerator.device.type,
            "mixed_precision": self.accelerator.mixed_precision,
            "resumed_from_step": self.first_step,
            "train_seconds": self.journal.seconds,
            "train_samples_per_second": self.journal.samples_per_second,
            "seconds_per_checkpoint": statistics.mean(self.save_seconds) if self.save_seconds else None,
            **scores,
        }

        def write() -> None:
            from common.run._report import draw_report  # matplotlib is slow to import

            self.folder.finish(self.network, self.data, results, draw_report(results, self.journal.rows, self.scored))

        on_main(write)
        self.progress.say(
            f"\n{table([{'split': name, **scalars(values)} for name, values in scores.items()])}\n\n"
            f"Trained on {self.data.source} for {self.step:,} steps in {self.journal.seconds:,.1f} s "
            f"({self.journal.samples_per_second:,.0f} samples/s). Results are in {self.folder.path}"
        )

    def _identity(self) -> dict[str, Any]:
        return {
            "format_version": checkpoint.FORMAT_VERSION,
            "data": self.data.source,
            "data_digest": self.data.digest,
            "options": options.experiment(self.args),
            "train_samples": len(self.data.train),
            "global_batch_size": self.sampler.global_batch,
            "steps": self.step,
        }

    def _summary(self) -> str:
        sizes = ", ".join(f"{len(split):,} {split.name}" for split in [self.data.train, *self.data.evaluation])
        parameters = sum(parameter.numel() for parameter in self.network.parameters())
        return (
            f"data    {self.data.source}: {sizes}\n"
            f"model   {getattr(self.args, 'model', 'mlp')}, {parameters:,} parameters, recipe {self.args.recipe}\n"
            f"steps   {self.last_step:,} with a global batch of {self.sampler.global_batch} "
            f"(processes: {self.sampler.processes}, forward passes each: {self.sampler.accumulation})\n"
            f"output  {self.folder.path}" + (f", resuming from step {self.step}" if self.step else "")
        )

    def _epoch_of(self, step: int) -> int:
        return math.ceil(step / self.sampler.steps_per_epoch)
