"""One run: it restores, leads the script through its epochs and passes, saves, stops and finishes.

A checkpoint is taken between two runs of the loop's body, or between two epochs, so it has the effects of all the
script's code up to there.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import errors
from ..batches.loader import Loader
from ..batches.passes import Cut, Turn
from ..batches.randomness import Place, reseed, undisturbed
from ..display import summary
from ..display.console import Progress, cell
from ..errors import UserError, warn, warn_once
from ..processes.check_ins import CheckIns
from ..processes.group import from_main, on_main
from ..processes.watch import STOPPED_STATUS, watch
from ..record.journal import UNTIMED_STEPS, Row
from ..record.log import Log
from ..record.records import Records
from ..saving.state import TrainingState, parameters_of
from ..settings import Position, Settings
from ..updates.bitwise import BitwiseUpdates
from ..updates.optimizer import Optimizer
from ..updates.replicas import Replica
from ..updates.updates import Updates
from . import resuming


class Run:
    """Every process makes the same calls. `state`, `updates`, `loader` and `cut` exist once it has begun."""

    unfinished: ClassVar["Run | None"] = None  # the one that holds this process's signals and hooks

    def __init__(self, accelerator: Accelerator, settings: Settings) -> None:
        if Run.unfinished:
            Run.unfinished.abandon()
        errors.warned_of.clear()
        self.accelerator, self.settings, self.device = accelerator, settings, accelerator.device
        self.records, self.position = Records(accelerator, settings), Position()
        self.log, self.check_ins = Log(self.records), CheckIns(accelerator.num_processes)
        self.progress = Progress(0, visible=accelerator.is_main_process)
        self.loaders: list[Loader] = []
        self.replicas: list[Replica] = []
        self.optimizers: list[Optimizer] = []
        self.compiled = self.begun = self.looping = self.finished_before = self.needs_repair = False
        self.seed, self.epoch, self.first_step = settings.seed or 0, 0, 0
        self.turn: Turn | None = None  # of the innermost loop over a prepared loader
        self.training_turn: Turn | None = None
        self.training: Any = lambda: None  # gives this epoch's iteration over the training loader
        self.epoch_trained = self.save_due = self.ungathered = self.counted_stand_in = False
        self.unscaled = False  # the gradients, under fp16
        self.ended_early = True  # until the epochs have run out
        self.reopening: resuming.Reopening | None = None  # while the opening code of a resumed epoch runs again
        self.step = 0  # the update that is being made
        self.readings = 0  # of whole loaders for evaluation, since the last check-in
        Run.unfinished = self

    def follow_seed(self) -> None:
        if self.settings.seed is None and not self.begun:
            self.seed = from_main(torch.initial_seed())

    def begin(self, loader: Loader, epochs: Sequence[int], state: TrainingState, accumulation: int = 1) -> None:
        records, settings = self.records, self.settings
        self.follow_seed()
        self.loader, self.epochs, self.state, self.accumulation, self.begun = loader, epochs, state, accumulation, True
        self.cut = self.cut_for(loader)
        planned = settings.last_step or len(epochs) * math.ceil(len(loader) / accumulation)
        self.seed = records.check_same_run(state, loader, accumulation, planned, self.seed)
        self.restore()
        if self.finished_before:
            return
        self.updates = self.make_updates()
        state.capture()  # refuses now what could not be restored later
        records.begin()
        early, self.log.logged = self.log.logged, []
        for row in early if not self.first_step else []:  # a resumed run has these in its history
            self.log_row(row, quietly=True)
        self.progress = Progress(planned, self.first_step, visible=self.accelerator.is_main_process)
        self.progress.say(summary.opening_lines(records, self.cut, self.first_step))

    def restore(self) -> None:
        records, (checkpoint, progress, results) = self.records, self.records.earlier
        if records.is_finished() and results:
            self.position, self.finished_before = Position.stored_in(results, len(self.loader)), True
            self.needs_repair = not resuming.restore_finished(records, self.state, results)
            self.progress.say(f"The run in {records.folder.path} has already finished ({results['steps']:,} steps).")
        elif checkpoint and progress:
            records.check_continuation(progress)
            self.state.restore(checkpoint)
            sampled, self.position = len(self.position.samplings), Position.stored_in(progress, len(self.loader))
            resuming.replay_samplers(self.loaders, self.position, sampled)
            if self.position.batches_in_epoch:
                self.reopening = resuming.Reopening(self.state, checkpoint, self.position)
        self.first_step = self.step = self.position.updates
        begun_epochs = self.position.epochs + bool(self.position.batches_in_epoch)
        self.epoch = self.epochs[min(begun_epochs, len(self.epochs)) - 1] if begun_epochs else 0

    def end_reopening(self) -> None:
        if self.reopening:
            self.reopening.end()
            self.reopening = None

    def cut_for(self, loader: Loader) -> Cut:
        layers, settings = self.state.layers(), self.settings
        if any(type(layer) is nn.SyncBatchNorm and any(layer.children()) for layer in layers):
            raise UserError(
                "torch's convert_sync_batchnorm has dropped the activations inside this model's BatchNorm layers. "
                "Use timm.layers.convert_sync_batchnorm."
            )
        return Cut(
            self.accelerator.num_processes,
            settings.micro_batch,
            min(loader.total_batch_size or 0, len(loader.dataset)),  # type: ignore[arg-type]
            settings.bitwise,
            batchnorm=any(isinstance(layer, _BatchNorm) for layer in layers),
            synced_batchnorm=any(isinstance(layer, nn.SyncBatchNorm) for layer in layers),
        )

    def make_updates(self) -> Updates:
        kind = BitwiseUpdates if self.settings.bitwise else Updates
        return kind(self.accelerator, self.state, self.replicas, self.compiled)

    def remaining_epochs(self) -> Iterator[int]:
        position, self.looping = self.position, not self.finished_before
        try:
            if not self.looping:
                return
            watch.start()
            with register_optimizer_step_post_hook(self.note_step):
                while position.epochs < len(self.epochs):
                    self.epoch, self.epoch_trained = self.epochs[position.epochs], False
                    if not self.reopening:
                        position.groups_at_opening = [len(each.param_groups) for each in self.state.optimizers]
                        position.samplings_at_opening = len(position.samplings)
                    self.loader.set_epoch(position.epochs)
                    reseed(self.seed, position.epochs + 1, 0, 2, device=self.device)
                    yield self.epoch
                    self.close_epoch()
            self.ended_early = False
        finally:  # also after a `break` or an exception, which look the same from here
            if Run.unfinished is self:
                self.looping = False
                watch.finish()
                reseed(self.seed, 0, 3, 2, device=self.device)

    def close_epoch(self) -> None:
        position = self.position
        self.leave_batch_loop()
        self.check_in(epoch_over=True)
        due = self.check_ins.stopping or self.save_due or self.epoch_save_due()
        position.epochs, position.batches_in_epoch = position.epochs + 1, 0
        if due:
            self.save()

    def leave_batch_loop(self) -> None:
        if training := self.training():  # the script has kept the iterator
            training.close()
        self.end_reopening()

    def epoch_save_due(self) -> bool:
        number = self.position.epochs + 1
        return number % self.settings.save_period == 0 or number == len(self.epochs)

    def iterate(self, loader: Loader) -> Iterator[Any]:
        """What `for batch in loader` runs. An epoch's first iteration with gradients over its loader trains."""
        may_train = self.looping and loader is self.loader and not (self.epoch_trained or self.training_turn)
        if may_train and torch.is_grad_enabled():
            self.training = weakref.ref(training := self.train(loader))  # so that a `break` closes it at once
            return training
        return self.evaluate(loader)

    def turns(self, loader: Loader, place: Place, cut: Cut, first_batch: int = 0) -> Any:
        if loader.stateful and loader in self.loaders:
            self.position.samplings.append([self.loaders.index(loader), *place])
        return contextlib.closing(loader.turns(place, cut, self.accelerator.process_index, first_batch))

    def train(self, loader: Loader) -> Iterator[Any]:
        position, updates, length = self.position, self.updates, len(loader)
        self.end_reopening()
        updates.begin_epoch()
        self.check_ins.restart_clock()
        try:
            with self.turns(loader, (self.seed, position.epochs + 1), self.cut, position.batches_in_epoch) as turns:
                for turn, batch in turns if position.updates != self.settings.last_step else ():
                    done = turn.batch_number + 1
                    if turn.number < self.cut.processes:
                        self.step = position.updates + 1
                    reseed(self.seed, position.batches, turn.number, device=self.device)  # for dropout and the like
                    self.turn = self.training_turn = turn
                    updates.begin_pass(turn, turn.last and (done % self.accumulation == 0 or done == length))
                    with self.eager_if(len(turn.batch) < self.cut.usual_size):
                        yield batch
                    self.end_pass()
                    if turn.last and self.after_batch(len(turn.batch), epoch_over=done == length):
                        break
            self.epoch_trained = True
        finally:
            if self.training_turn and self.updates.backwards:  # left by a `break`, and no mere look at a batch
                self.epoch_trained, position.batches = True, position.batches + 1
                self.update_scale()
            self.turn = self.training_turn = None
            updates.set_reducing(True)
            reseed(self.seed, position.epochs + 1, 1, 2, device=self.device)

    def eager_if(self, short: bool) -> contextlib.AbstractContextManager[Any]:
        """Running an epoch's short last batch eagerly saves compiling the model again.

        Not under CUDA graphs: an eager step would need its own memory, beside the graphs' pool.
        """
        if not (short and self.compiled):
            return contextlib.nullcontext()
        graphs = self.accelerator.state.dynamo_plugin.mode in ("reduce-overhead", "max-autotune")
        return torch.compiler.set_stance("default" if graphs and self.device.type == "cuda" else "force_eager")

    def backward(self, loss: Tensor, count: Any, reduction: str, options: dict[str, Any]) -> None:
        if not (turn := self.training_turn):
            raise UserError(
                "accelerator.backward belongs in `for epoch in accelerator.epochs(loader, …): for batch in loader:`, "
                "once through the loader in each epoch. Elsewhere a step could be neither divided nor resumed."
            )
        if count is not None:
            weight = targets = float(count) * turn.mine.weight
        else:
            share = 1 if reduction == "sum" else len(turn.mine.offsets) / len(turn.batch)
            weight, targets = turn.mine.weight * share / self.accumulation, None
        key = self.step, f"loss_{self.updates.backwards + 1}" if self.updates.backwards else "loss"
        self.log.losses.add(key, loss, weight)
        self.log.losses.divisors[key] = self.updates.backward(loss, weight, targets, options)

    def note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Called after any optimizer's step."""
        if not self.training_turn:
            return
        if optimizer not in self.state.optimizers:
            if set(parameters_of(optimizer)).intersection(self.updates.parameters) - self.updates.optimised:
                raise UserError(
                    f"{type(optimizer).__name__} was not prepared, so it would not be saved, and would step in every "
                    "pass. Pass it to accelerator.prepare, before accelerator.epochs."
                )
            return
        self.note_rates(optimizer)
        self.count_update()

    def note_rates(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.updates.closing:
            raise UserError("an optimizer stepped in the middle of an update. Use what accelerator.prepare returned.")
        self.updates.stepped = True
        rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        self.log.rates.setdefault(self.step, {})[self.state.optimizers.index(optimizer)] = rates

    def count_update(self) -> None:
        if self.position.updates < self.step:
            self.position.updates, self.position.readings = self.step, 0
            self.progress.advance()

    def end_pass(self) -> None:
        updates = self.updates
        overflowed = self.update_scale()
        if updates.stepped and not updates.backwards:
            raise UserError("an optimizer stepped without accelerator.backward(loss), which weighs the passes.")
        updates.end_pass()
        if updates.closing and (overflowed or not self.state.optimizers):
            self.count_update()
        elif updates.closing and not updates.stepped and updates.backwards:
            if any(each.stepped_early for each in self.optimizers) and self.has_gradients():
                raise UserError(
                    "optimizer.step() was called in an update's earlier pass, but not in its last. Call it in every "
                    "pass, and let gradient_accumulation_steps or micro_batch do the accumulating."
                )
            if not self.has_gradients():  # the script has thrown the update away
                self.log.losses.forget(self.step)
        for each in self.optimizers if updates.closing else ():
            each.stepped_early = False
        self.turn = self.training_turn = None
        watch.note_progress()

    def update_scale(self) -> bool:
        waiting, self.unscaled = [each for each in self.optimizers if each.awaits_new_scale], False
        for each in waiting:
            each.awaits_new_scale = False
        if waiting:
            self.accelerator.scaler.update()
        return any(each.overflowed for each in waiting)

    def has_gradients(self) -> bool:
        return any(each.grad is not None for each in self.updates.parameters)

    def after_batch(self, samples: int, epoch_over: bool) -> bool:
        """Logs, saves when that is due, and exits if a stop was asked for. Returns whether the last step is done."""
        position, settings = self.position, self.settings
        position.batches, position.batches_in_epoch = position.batches + 1, position.batches_in_epoch + 1
        self.check_ins.samples += samples
        last = position.updates == settings.last_step
        epoch_over |= last
        if position.updates < self.step and not epoch_over:  # the update goes on
            return False
        self.save_due |= bool(settings.save_every and position.updates % settings.save_every == 0)
        if self.save_due or epoch_over or self.check_ins.due() or position.updates - self.first_step <= UNTIMED_STEPS:
            self.check_in(epoch_over)
            due = self.save_due or self.check_ins.stopping or (epoch_over and self.epoch_save_due())
            if due and (settings.saves_before_closing or not epoch_over):
                self.save()
        return last

    def check_in(self, epoch_over: bool) -> None:
        position, journal = self.position, self.records.journal
        news = self.log.take_news(), time.monotonic() - self.records.saved_at
        place = f"step {position.updates}, after {self.readings} evaluations, with the order {self.loader.order}"
        everyone, seconds, samples = self.check_ins.hold(place, news)
        self.readings = 0
        self.save_due |= everyone[0][1] > 60 * self.settings.save_minutes
        self.log.write([each for each, _ in everyone], position.updates, self.epoch, epoch_over)
        if samples:
            journal.add_time(seconds, samples, position.updates - self.first_step)
            speed = f"{journal.samples_per_second:,.0f} samples/s"
            self.progress.status(f"epoch {self.epoch}  loss {cell(self.log.recent_loss)}  {speed}")

    def save(self) -> None:
        """Exits afterwards if a stop was asked for."""
        # A script that accumulates by hand may carry gradients into the next epoch.
        self.records.save(self.position, with_gradients=self.position.updates < self.step)
        self.save_due = False
        self.check_ins.restart_clock()
        if self.check_ins.stopping:
            self.stop()

    def stop(self) -> None:
        self.progress.say(f"Stopped and saved at step {self.position.updates}. Run the same command again to continue.")
        self.close()
        raise SystemExit(STOPPED_STATUS)

    def evaluate(self, loader: Loader) -> Iterator[Any]:
        position, outer, accelerator = self.position, self.turn, self.accelerator
        updates, place = position.updates, (self.seed, position.updates, position.readings, 4)
        position.readings += 1
        self.ungathered, self.counted_stand_in = True, False
        cut = Cut(accelerator.num_processes, self.settings.micro_batch, bitwise=self.settings.bitwise)
        try:
            with undisturbed(self.device), self.turns(loader, place, cut) as turns:
                for turn, batch in turns:
                    if position.updates != updates:
                        raise UserError(
                            "a second loader feeds the training steps, but only the one given to accelerator.epochs "
                            "can be resumed. Join the data sets in one, whose samples hold a part of each."
                        )
                    reseed(*place, turn.batch_number, turn.number, 5, device=self.device)
                    self.turn = turn
                    self.counted_stand_in |= turn.real < turn.turns * cut.processes
                    watch.note_progress()
                    yield batch
            self.readings += 1
        finally:
            if position.updates == updates:
                self.turn = outer

    def log_row(self, row: Row, quietly: bool = False) -> None:
        """Only the first process's rows can pick the best weights, since it alone writes."""
        if self.reopening or not self.log.add(row):
            return
        if not (quietly or self.training_turn):
            self.progress.say(summary.row_line(row))
        direction, _, name = (self.settings.best or "").partition(":")
        if self.begun and not self.finished_before and row["split"] == "scores" and direction:
            if isinstance(row.get(name), int | float):
                self.records.keep_if_best(row["step"], row[name] * (1 if direction == "max" else -1))
            elif not (self.training_turn or self.records.journal.best) and self.accelerator.is_main_process:
                warn_once(f"best= names '{name}', which has not been logged yet.", f" There are: {', '.join(row)}.")

    def results(self) -> Row:
        return self.records.results(self.position, self.first_step, self.ended_early)

    def finish(self) -> None:
        if self.needs_repair:
            self.records.repair()
        elif self.begun and not self.finished_before:
            self.leave_batch_loop()
            if not self.position.updates:
                raise UserError("no optimizer has stepped, so there is no result. Does the loop read the loader?")
            self.check_in(epoch_over=True)
            self.records.finish(results := self.results())
            # After a `break`. It comes second, since alone it would make a resumed run train on.
            self.records.save(self.position, with_gradients=False)
            self.progress.say(summary.closing_lines(self.records, results))
        self.close()
        if self.begun:
            on_main(lambda: None)  # nobody goes on until the folder is free
            reseed(self.seed, 0, 4, 2, device=self.device)  # the next run begins alike, whether this one trained or not

    def close(self) -> None:
        if Run.unfinished is self:
            Run.unfinished, self.looping, UserError.latest = None, False, None
            watch.finish()
            self.progress.close()
            self.records.folder.release()
            for tracker in self.accelerator.trackers:
                tracker.finish()

    def abandon(self) -> None:
        forgotten = self.begun and not self.finished_before and not (UserError.latest or watch.failed)
        if forgotten and self.accelerator.is_main_process:
            warn(f"accelerator.end_training() was not called, so {self.records.folder.path} has no results.")
        self.close()
