"""One run, from `epochs()` to `end_training()`. Every process makes the same calls.

    epochs() ─┬─ LOOPING ─┬─ the epochs run out, or max_updates ─ LOOP_OVER ─┬─ end_training() ─ CLOSED
              │           └─ `break`, or an exception ─────────── LOOP_LEFT ─┤
              └─ the folder has this result ───────────────── FINISHED_EARLIER ─┘

A stop signal, or `end_training` while an exception is on its way, leads to CLOSED with no results. A run that is still
open when the next begins, or at exit, is ABANDONED. A checkpoint is taken between two runs of the loop's body, or
between two epochs, so it has the effects of all the script's code up to there.
"""

import enum
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from accelerate import Accelerator
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import errors
from ..batches import randomness
from ..batches.loader import Loader
from ..batches.micro_batches import Splitter
from ..display import summary
from ..errors import UserError, warn, warn_once
from ..observer import notify
from ..processes.exchange import exchange
from ..processes.group import on_main
from ..processes.rank_sync import RankSync
from ..processes.watch import STOPPED_STATUS, watch
from ..record import claiming, lookup, metadata
from ..record.metrics_log import UNTIMED_STEPS, Row
from ..record.recorder import Recorder
from ..record.run_dir import RunDir
from ..saving import frames
from ..saving.state import TrainingState
from ..saving.variables import Saved, Variables, from_all_ranks
from ..settings import CONTINUE, Settings
from ..steps.bitwise import BitwiseGradients
from ..steps.gradients import Gradients
from ..steps.position import Length
from ..steps.steps import Steps
from . import counting, resuming
from .epoch import COUNT_YOURSELF, Epoch
from .evaluation import Evaluations
from .save_schedule import SaveSchedule


class Phase(enum.Enum):
    LOOPING = enum.auto()
    LOOP_OVER = enum.auto()
    LOOP_LEFT = enum.auto()
    FINISHED_EARLIER = enum.auto()
    CLOSED = enum.auto()
    ABANDONED = enum.auto()


class Run:
    numbers: ClassVar[Iterator[int]] = itertools.count()
    abandoned: ClassVar[list[Path]] = []  # folders whose script did not call `end_training`
    open_run: ClassVar["Run | None"] = None  # the one that holds a folder, and this process's signals and hooks

    def __init__(
        self,
        accelerator: Accelerator,
        settings: Settings,
        run_dir: RunDir,
        evaluations: Evaluations,
        state: TrainingState,
        loader: Loader,
        length: Length,
        ignored: list[object],
    ) -> None:
        if Run.open_run:
            Run.open_run.abandon()
        self.number = next(Run.numbers)
        self.settings = settings
        self.evaluations = evaluations
        self.prepared = evaluations.prepared
        self.position = self.prepared.position
        self.state = state
        self.loader = loader
        self.length = length
        self.held_at_end: Saved | None = None  # the variables as the loop ended, before the code after it
        self.has_variables = False
        self.opening_lines = ""
        self.wrappers: dict[object, str | None] = {}  # around the training loop, by its line
        self.handled = sys.exception()  # the run may begin in an `except` block
        described = metadata.describe(accelerator, settings, self.prepared, state, loader, length)
        claim = claiming.claim(run_dir, settings, described, state, length)
        self.record = Recorder(accelerator, settings, self.prepared, state, length, described, claim)
        self.phase = Phase.FINISHED_EARLIER if self.record.is_finished else Phase.LOOPING
        with self.record.releasing_on_failure():
            self.variables = Variables(state, self.prepared.loaders, settings, claim.folder.path, ignored)
            resume = self.restore()
            self.epoch = Epoch(self, length.epoch_number(self.position), resume)
            self.steps = self.make_steps(accelerator)
            self.saves = SaveSchedule(self.settings, length, self.position.updates, self.position.epochs)
            self.rank_sync = RankSync(accelerator.num_processes)
            if self.phase is Phase.LOOPING:
                self.begin()
            self.record.follow_settings_files()
        Run.open_run = self
        notify("began", run=self)

    @property
    def is_open(self) -> bool:
        return Run.open_run is self

    def restore(self) -> resuming.MidEpochResume | None:
        if self.phase is Phase.LOOPING:
            return resuming.resume(self.prepared, self.state, self.variables, self.record)
        results = self.record.earlier.results or {}
        vars(self.position).update(results["position"])
        self.record.needs_repair = not resuming.restore_finished(self.state, self.variables, self.record, results)
        self.record.progress.say(summary.already_finished(self.record.folder.path, results))
        return None

    def make_steps(self, accelerator: Accelerator) -> Steps:
        prepared = self.prepared
        kind = BitwiseGradients if prepared.settings.bitwise else Gradients
        gradients = kind(accelerator, self.state, prepared.replicas)
        return Steps(gradients, prepared, self.length.accumulation, self.loader.total_batch_size)

    def splitter(self) -> Splitter:
        layers = self.state.layers()
        if any(type(layer) is nn.SyncBatchNorm and any(layer.children()) for layer in layers):
            raise UserError(
                "torch's convert_sync_batchnorm has dropped the activations inside this model's BatchNorm layers. "
                "Use timm.layers.convert_sync_batchnorm."
            )
        return Splitter(
            self.prepared.processes,
            self.settings.micro_batch,
            min(self.loader.total_batch_size or 0, len(self.loader.dataset)),  # type: ignore[arg-type]
            self.settings.bitwise,
            batchnorm=any(isinstance(layer, _BatchNorm) for layer in layers),
            synced_batchnorm=any(isinstance(layer, nn.SyncBatchNorm) for layer in layers),
        )

    def reseed(self, place: randomness.SeedKey) -> None:
        randomness.reseed(*place, device=self.prepared.device)

    def begin(self) -> None:
        splitter = self.splitter()
        self.steps.gradients.connect()
        self.state.capture()  # refuses now what could not be restored later
        self.record.begin()
        facts = self.record.identity() | {"folder": self.record.folder.path, "hidden": self.settings.hidden_names()}
        facts["is_seeded"] = self.prepared.is_seeded
        continued = self.settings.continued
        named = self.settings.run_dir
        facts["overruled_folder"] = named if continued and named and named.resolve() != continued.resolve() else None
        self.opening_lines = summary.opening_lines(self.record.accelerator, self.state, splitter, facts)

    @property
    def how_to_go_on(self) -> str:
        """A folder that is named by the clock is not found again."""
        return f"To go on, run the same command again, if need be with {CONTINUE}={self.record.folder.path}"

    @property
    def is_untrained(self) -> bool:
        """Whether this launch has got no further than into its first step. A resume may have none left to take."""
        has_tried = not self.position.updates or not self.steps.is_complete
        return self.is_open and has_tried and not self.record.steps_since_start

    def remaining_epochs(self) -> Iterator[int]:
        self.variables.begin_epochs(is_finished=self.phase is Phase.FINISHED_EARLIER)
        try:
            if self.phase is Phase.LOOPING:
                self.after_restoring()
                watch.start()
                self.record.progress.say(self.opening_lines)  # so a signal that follows them finds the run listening
                with register_optimizer_step_post_hook(self.steps.note_step):
                    yield from self.each_epoch()
                with self.evaluations.sharing_nothing():
                    self.record.wait_for_save()
                    if any(exchange(watch.stop_requested)):
                        self.stop()
                self.phase = Phase.LOOP_OVER
        finally:  # also after a `break` or an exception, which look the same from here
            if self.phase is Phase.LOOPING:
                self.phase = Phase.LOOP_LEFT
                self.epoch.post_break("epochs")
            if self.is_open:
                if self.phase is not Phase.FINISHED_EARLIER and not self.is_saved:
                    self.held_at_end = self.variables.capture()
                watch.stop_at_once(self.how_to_go_on)
                self.reseed(randomness.after_epochs(self.prepared.seed))

    def after_restoring(self) -> None:
        resuming.stretch_schedules(self.state, self.record)

    @property
    def is_saved(self) -> bool:
        """Whether the newest checkpoint has what the script held after its last epoch."""
        return self.phase is Phase.LOOP_OVER and self.saves.holds(self.position)

    def each_epoch(self) -> Iterator[int]:
        position = self.position
        while self.length.has_epoch_at(position):
            self.epoch = Epoch(self, self.length.epochs[position.epochs], self.epoch.resume)
            self.epoch.open()
            with self.epoch.patched_enumerate:
                yield self.epoch.number
            if self.phase is not Phase.LOOPING:
                raise UserError("this run was ended, or another began, within its loop over the epochs.")
            self.epoch.is_over = True
            self.epoch.leave()
            self.sync_ranks(flush_losses=True)
            if self.length.is_last_step(position) and position.batches_in_epoch < self.length.batches_per_epoch:
                return  # a longer run would not end its epoch here, so it cannot go on from this state
            position.epochs += 1
            position.batches_in_epoch = 0
            self.saves.note_epoch(position)
            self.save_if_due()

    def after_batch(self, samples: int) -> None:
        position = self.position
        position.batches += 1
        position.batches_in_epoch += 1
        self.rank_sync.samples += samples
        ends_epoch = position.batches_in_epoch == self.length.batches_per_epoch
        if self.steps.is_complete:
            self.record.progress.advance()
            self.saves.note_step(position)
            notify("update")
        elif not ends_epoch:
            return

        if ends_epoch:  # the checkpoint follows the code after the loop, which needs variables that the body has set
            self.sync_ranks(flush_losses=True)
        elif self.length.is_last_step(position):
            self.sync_ranks()
            with self.evaluations.sharing_nothing():
                self.record.save(*self.checkpoint(), aside=self.record.saver.at_max_updates)
            self.sync_ranks(flush_losses=True)
        elif self.saves.requested or self.rank_sync.due() or self.record.steps_since_start <= UNTIMED_STEPS:
            self.sync_ranks()
            if self.saves.requested and not self.can_resume_within_epoch():
                self.saves.postpone()
            self.save_if_due()

    def can_resume_within_epoch(self) -> bool:
        """The search takes a while, so it is made once for each line that loops."""
        caller = frames.callers()[-1]
        line = caller.f_code, caller.f_lineno
        if line not in self.wrappers:
            with self.evaluations.sharing_nothing():
                self.wrappers[line] = next(filter(None, exchange(counting.wrapper_with_a_place())), None)
        if wrapper := self.wrappers[line]:
            warn_once(f"under {wrapper}, a run saves only between epochs. To save within them: {COUNT_YOURSELF}")
        return not wrapper

    def sync_ranks(self, flush_losses: bool = False) -> None:
        completed = self.evaluations.completed
        self.evaluations.completed = 0
        place = f"step {self.position.updates}, after {completed} evaluations, with the order {self.loader.order}"
        if self.phase is Phase.LOOP_LEFT:
            place = f"a `break` out of the loop over the epochs, at {place}"
        ours = self.prepared.pending.take(), self.saves.age, self.record.saver.failure()
        with self.evaluations.sharing_nothing():
            everyone, seconds, samples = self.rank_sync.hold(place, ours)
        all_pending, ages, failures = zip(*everyone)
        if failures[0]:
            raise UserError(failures[0])
        self.saves.note_sync(ages[0], self.rank_sync.stopping)
        self.record.write_logs(all_pending, self.epoch.number, flush_losses)
        self.record.add_time(seconds, samples, self.epoch.number)

    def save_if_due(self) -> None:
        """Exits afterwards if a stop was asked for."""
        if self.saves.take_request(self.position):
            with self.evaluations.sharing_nothing():
                self.record.save(*self.checkpoint())
            self.saves.note_saved(self.position)
            self.rank_sync.restart_clock()
            notify("saved")
        if self.rank_sync.stopping:
            self.stop()

    def stop(self) -> None:
        self.record.wait_for_save()
        step = self.saves.saved_updates
        self.record.progress.say(f"Stopped and saved at step {step}. {self.how_to_go_on}")
        self.close()
        watch.take_request()
        raise SystemExit(STOPPED_STATUS)

    def checkpoint(self, is_final: bool = False) -> tuple[Row, Row]:
        weights, rest = self.state.capture(set(self.state.parameters()) if is_final else self.steps.spent_gradients())
        variables = self.held_at_end or self.variables.capture()
        self.has_variables = self.variables.has_changes
        return weights, rest | {"variables": from_all_ranks(variables)}

    def finish(self) -> None:
        """Only a clean end finishes a run, and results.json is written last."""
        error = sys.exception()
        if self.phase is not Phase.FINISHED_EARLIER and error not in (None, self.handled):
            warn(
                f"end_training() was called while {type(error).__name__} was being raised or handled, so the run is "
                "not finished, and the same command resumes it. To end it here, call that after the `try` statement."
            )
            return self.close()
        if self.phase is Phase.FINISHED_EARLIER:
            self.record.repair()
        else:
            self.epoch.leave()
            if not self.position.updates:
                raise UserError("no optimizer has stepped, so there is no result. Does the loop read the loader?")
            self.sync_ranks(flush_losses=True)
            ran_out = self.phase is Phase.LOOP_OVER
            ended_early = not ran_out and self.position.updates < self.length.updates
            final = None if self.is_saved else self.checkpoint(is_final=True)
            self.record.finish(self.record.results(ended_early) | {"has_variables": self.has_variables}, final)
        self.close()
        lookup.Launch.finished.append(lookup.config_digest(self.settings))
        if any(exchange(watch.take_request())):  # nobody goes on until the folder is free
            raise SystemExit(STOPPED_STATUS)
        if self.settings.best:
            on_main(self.record.require_best)
        self.reseed(randomness.after_run(self.prepared.seed))  # the next run begins alike, whether this one trained
        notify("finished")

    def close(self) -> None:
        if not self.is_open:
            return
        self.phase = Phase.CLOSED
        Run.open_run = None
        errors.warned_of.clear()
        watch.finish()
        self.variables.release()
        self.record.close()

    def abandon(self) -> None:
        forgotten = self.phase is not Phase.FINISHED_EARLIER and not watch.failed
        if forgotten and self.prepared.rank == 0:
            Run.abandoned.append(self.record.folder.path.absolute())
            if not self.is_saved and self.position.updates:
                self.record.keep_unfinished_weights()
        self.close()
        if forgotten:
            self.phase = Phase.ABANDONED
