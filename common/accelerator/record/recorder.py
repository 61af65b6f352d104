"""What a run reads from its folder and writes there. Every process makes the same calls; the main one does the work."""

import contextlib
import math
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from .. import code, formats, secrets, settings_files
from ..console import Progress, cell
from ..display import summary
from ..errors import UserError, a_few, warn, warn_once
from ..processes.group import on_main
from ..saving import checkpoint
from ..saving.outcomes import OutcomeCheck
from ..saving.precision import as_saved
from ..saving.state import TrainingState, without_moments
from ..settings import Settings
from ..steps.losses import TERMS_DISAGREE
from ..steps.pending import LogBatch, add_up
from ..steps.position import Length
from ..steps.prepared import Prepared
from . import provenance
from .best import BestWeights
from .claiming import Claim
from .folder import numbered
from .merging import Merger
from .metadata import precision
from .metrics_log import VALIDATION, MetricsLog, Row, Scores
from .saver import Saver
from .trackers import Trackers

MOST_FP16_OVERFLOWS = 20  # in a row; by then the loss scale has fallen below 1


class Recorder:
    """Nothing in the folder changes until `begin`. The log's rows are the main process's."""

    def __init__(
        self,
        accelerator: Accelerator,
        settings: Settings,
        prepared: Prepared,
        state: TrainingState,
        length: Length,
        metadata: Row,
        claim: Claim,
    ) -> None:
        self.accelerator = accelerator
        self.settings = settings
        self.prepared = prepared
        self.state = state
        self.metadata = metadata
        self.folder, self.earlier, self.is_finished, self.is_early = claim
        self.saver = Saver(self.folder, settings.keep_checkpoints)
        self.log = MetricsLog()
        self.merger = Merger(prepared.processes, self.headline)
        self.most_overflows = MOST_FP16_OVERFLOWS if state.scaler else length.steps_per_epoch - 1
        self.trackers = Trackers(accelerator)
        self.best = BestWeights(settings.best, state, self.folder, self.log)
        self.check_outcome = OutcomeCheck(state)
        self.progress = Progress(0, visible=accelerator.is_main_process)
        self.panel: tuple[str, Any] = "scores", None  # the split that the report leads with, and its drawing
        self.save_seconds: list[float] = []
        self.needs_repair = False

    @property
    def headline(self) -> str:
        return (self.settings.best or "").partition(":")[2]

    @contextlib.contextmanager
    def releasing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        futures.wait(self.saver.in_flight)
        self.folder.lock.release()

    @property
    def first_step(self) -> int:
        return self.earlier.progress["steps"] if self.earlier.progress else 0

    @property
    def steps_since_start(self) -> int:
        return self.prepared.position.updates - self.first_step

    def begin(self) -> None:
        settings = self.settings
        progress = self.earlier.progress
        argv = secrets.hidden_in_command(settings.argv, settings.hidden)
        self.metadata |= on_main(lambda: provenance.describe_start(settings.script, argv))
        if progress:
            vars(self.log).update(progress["journal"])
        start: Row = {"step": self.first_step, "world_size": self.accelerator.num_processes}
        if not self.earlier.record:
            on_main(self.folder.clear)
            start["early_files"] = on_main(self.folder.early_files.names) if self.is_early else []
        if self.accelerator.is_main_process:
            self.log.rows = self.folder.history(progress) if progress else []
            self.best.recover_from_log()
            self.best.of_result = self.earlier.results and self.earlier.results["best_step"] or None
            self.best.of_checkpoints.append(self.best.step)
            start |= self.trackers.start(
                settings, self.folder.path.name, self.first_step, self.folder.starts(), self.log.rows
            )

        def write() -> None:
            self.folder.begin(start | self.identity(), self.log.rows)
            if not self.earlier.results:  # so that a run that never ends can predict too
                self.folder.describe(self.identity(), *self.card_and_files())
            self.best.return_to(self.best.step)

        on_main(write)
        self.progress = Progress(self.metadata["planned_steps"], self.first_step, visible=self.progress.visible)
        if self.first_step:
            self.prepared.pending.forget_rows()  # those from before the loop are in the history
        elif self.accelerator.is_main_process:
            for logged in self.prepared.pending.rows:
                self.best.consider(logged.row)

    def follow_settings_files(self) -> None:
        """One that the script writes, even after its end, is its output. A kill may come before the next checkpoint."""
        names = list(self.metadata["settings_files"])
        cell = (self.metadata["notebook"] or {}).get("running")
        folder = self.folder

        def note() -> None:
            with contextlib.suppress(UserError):
                folder.note_rewritten({name for name in names if settings_files.was_written(name, cell)})

        if names and self.accelerator.is_main_process:
            settings_files.listeners.append(note)

    def identity(self) -> Row:
        steps = self.prepared.position.updates
        return {
            "format_version": formats.FORMAT_VERSION,
            "options": self.settings.config,
            "steps": steps,
        } | self.metadata

    def card_and_files(self) -> tuple[Row, Row]:
        """What model.json adds to the run's identity, and the other JSON files by name."""
        files = dict(self.settings.files)
        return files.pop("model.json", {}) | {"layers": [provenance.describe_layers(self.state.scored)]}, files

    def note_scores(self, split: str, scores: Row) -> None:
        if isinstance(scores, Scores):
            self.panel = split, scores.draw
            self.log.intervals[split] = scores.intervals
        elif not self.panel[1] and split != "scores":
            self.panel = split, None

    def write_logs(self, everyone: Sequence[LogBatch], epoch: int, flush_losses: bool) -> None:
        """Takes every process's pending logs. The order of the rows does not depend on when the syncs fell."""
        if any(batch.terms_disagree for batch in everyone):
            raise UserError(TERMS_DISAGREE)
        log = self.log
        done = self.prepared.position.updates
        rates = self.prepared.pending.rates
        rows = []
        totals = add_up([loss for batch in everyone for loss in batch.losses.values()])
        if not (self.state.scaler or all(math.isfinite(values["loss"]) for values in totals.values())):
            self.check_outcome(done)
            warn_once("a loss that is NaN or infinite has left the weights finite. The logged mean leaves it out.")
        for step, values in totals.items():
            if step > done:  # a script that accumulates by hand has left an update open
                continue
            log.add_values(step, values, self.most_overflows)
            log.rates = [rate for _, its_rates in sorted(rates.get(step, {}).items()) for rate in its_rates]
            self.progress.latest_loss = values["loss"]
            if step % self.settings.log_every == 0 and log.unlogged_losses:
                rows.append(log.take_row(step, epoch))
        if flush_losses and log.unlogged_losses:
            rows.append(log.take_row(done, epoch))
        rates.clear()
        rows += [row for row in self.merger.rows(everyone) if not log.has_just_logged(row)]
        if rows and self.accelerator.is_main_process:
            rows.sort(key=lambda row: row["step"])
            log.rows += rows
            self.folder.append(rows, log.rows)
            self.trackers.send(rows)

    def add_time(self, seconds: float, samples: int, epoch: int) -> None:
        if samples:
            self.log.add_time(seconds, samples, self.steps_since_start)
            speed = f"{self.log.samples_per_second:,.0f} samples/s"
            self.progress.status(f"epoch {epoch}  loss {cell(self.progress.latest_loss)}  {speed}")

    def save(self, weights: Row, rest: Row, aside: Path | None = None) -> None:
        started = time.monotonic()
        self.check_outcome(self.prepared.position.updates)
        self.best.of_checkpoints.append(self.best.step)
        on_main(lambda: self.saver.save(weights, rest, self.progress_file(), aside))
        self.save_seconds.append(time.monotonic() - started)

    def wait_for_save(self) -> None:
        on_main(self.saver.wait)

    def progress_file(self) -> Row:
        self.metadata["code"] = code.describe(self.settings.script) | self.metadata["code"]  # with later imports
        return self.identity() | {
            "position": asdict(self.prepared.position),
            "journal": {name: value for name, value in vars(self.log).items() if name != "rows"},
            "logged_rows": len(self.log.rows),
            "layers": [provenance.describe_layers(model) for model in self.state.models],
        }

    def results(self, ended_early: bool) -> Row:
        log = self.log
        results: Row = self.identity() | {
            "position": asdict(self.prepared.position) | {"samplings": [], "last_drawn": {}},
            "ended_early": ended_early,
            "world_size": self.accelerator.num_processes,
            "device": self.accelerator.device.type,
            "mixed_precision": precision(self.accelerator),
            "resumed_from_step": self.first_step,
            "train_seconds": log.seconds,
            "train_samples_per_second": log.samples_per_second,
            "seconds_per_checkpoint": statistics.mean(self.save_seconds) if self.save_seconds else None,
        }
        if intervals := {split: each for split, each in log.intervals.items() if each}:
            results["intervals"] = intervals
        return results

    def with_scores(self, results: Row) -> Row:
        """The latest of each split, under "splits", and beside the rest unless a record has that name."""
        scored_at = {row["split"]: row["step"] for row in self.log.rows if "split" in row}
        splits = {split: self.log.scores(split) for split in [*scored_at, "scores"]}
        if other_name := next((split for split in VALIDATION if split in splits), None):
            splits["validation"] = splits[other_name]
        earlier = {name for name, scores in formats.splits_of(results).items() if results.get(name) == scores}
        taken = (results.keys() - earlier - {"baseline"}) | formats.OPTIONAL_KEYS
        free = {split: scores for split, scores in splits.items() if split not in taken}
        return results | free | {"splits": splits, "scored_at_step": scored_at}

    def finish(self, results: Row, final: tuple[Row, Row] | None) -> None:
        """`final` is what the script held after its last epoch, unless the newest checkpoint has that."""
        folder = self.folder
        if final:
            self.save(final[0], without_moments(final[1]), aside=self.saver.final(results["steps"]))
        else:
            self.check_outcome(results["steps"])
        results["has_final_state"] = bool(final)
        results["code"] = self.metadata["code"]
        if shape := self.settings.files.get("model.json", {}).get("input_shape"):
            with as_saved([self.state.scored]):
                results["output"] = provenance.example_output(self.state.scored, shape, self.accelerator.device)

        def write() -> None:
            self.saver.wait()
            if not final:
                shutil.rmtree(self.saver.final(results["steps"]), ignore_errors=True)
            if self.log.best:
                results["best_step"] = step if (step := self.best.step_on_disk()) >= 0 else self.best.step
            folder.write_weights(self.state.kept_models(), results, *self.card_and_files())
            results.update(self.with_scores(results))
            self.draw_report(results)
            folder.write_results(results)
            self.saver.tidy(results["steps"])

        on_main(write)
        if self.accelerator.is_main_process:
            self.progress.say(summary.closing_lines(folder.path, results))

    def draw_report(self, results: Row) -> None:
        split, draw = self.panel
        panel = (lambda figure: draw(figure, split)) if draw else None
        try:
            from ..display import report  # matplotlib is slow to import

            png = report.draw_report(results, self.log.rows, split, self.headline, panel)
            self.folder.own.write(self.folder.report, png)
        except (Exception, UserError) as error:
            if self.folder.own.owns(self.folder.report):  # of an earlier result
                self.folder.report.unlink()
            warn(f"report.png could not be drawn, which leaves the weights and results as they are: {error!r}")

    def repair(self) -> None:
        """Writes a finished run's weights again, if they are lost."""

        def write() -> None:
            results = self.folder.results() or {}
            self.folder.write_weights(self.state.kept_models(), results, *self.card_and_files())
            self.folder.write_results(results)

        if self.needs_repair:
            on_main(write)

    def keep_unfinished_weights(self) -> None:
        """No checkpoint has them, and the other processes may be gone."""
        for number, model in enumerate(self.state.kept_models()):
            path = numbered(self.folder.unfinished, number)
            with contextlib.suppress(UserError), self.folder.own.writing(path) as file:
                checkpoint.save_weights(model.state_dict(), file)

    def require_best(self) -> None:
        """Once the results are written, so that nothing is lost."""
        results = self.folder.results() or {}
        if self.settings.best and "best_step" not in results and not self.settings.facts.get("best_is_optional"):
            names = [f"{name} ({split})" for split, scores in formats.splits_of(results).items() for name in scores]
            raise UserError(
                f"best={self.settings.best} names no number that was logged for validation, or without a split, so "
                f"there is no best.safetensors. The rest is in {self.folder.path}. Logged: {a_few(names) or 'nothing'}."
            )

    def add_late(self, row: Row) -> None:
        """A score that is logged after `end_training`, in the main process."""
        results = self.folder.results()
        if not results:
            return
        self.log.rows = self.log.rows or self.folder.history()
        if not self.log.has_just_logged(row):
            self.log.rows.append(row)
            self.folder.append([row], self.log.rows)
        if (updated := self.with_scores(results)) != results:
            self.folder.write_results(updated)

    def close(self) -> None:
        self.progress.close()
        self.release()
        for tracker in self.accelerator.trackers:
            tracker.finish()
