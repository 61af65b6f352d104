"""What a run reads from its folder and writes there. Every process makes the same calls; the main one does the work."""

import contextlib
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from accelerate import Accelerator

from .. import formats
from ..batches.loader import Loader
from ..display import summary
from ..display.console import Progress, cell
from ..errors import UserError, warn
from ..processes.group import on_main
from ..run.position import Length
from ..run.prepared import Prepared
from ..saving import checkpoint
from ..saving.files import FORMAT_VERSION, write_whole
from ..saving.outcomes import OutcomeCheck
from ..saving.state import TrainingState, without_moments
from . import identity, provenance, secrets
from .best import BestWeights
from .folder import ResumePoint, RunFolder
from .metrics_log import MetricsLog, Row, Scores, add_up, merged
from .trackers import Trackers


class Recorder:
    """It locks the folder, and refuses one that holds another run. Nothing there changes until `begin`.

    The log's rows are the main process's.
    """

    def __init__(
        self, accelerator: Accelerator, prepared: Prepared, state: TrainingState, loader: Loader, length: Length
    ) -> None:
        self.accelerator = accelerator
        self.prepared = prepared
        self.settings = prepared.settings
        self.state = state
        self.folder = RunFolder(self.settings.run_dir)
        self.log = MetricsLog()
        self.trackers = Trackers(accelerator)
        self.best = BestWeights(self.settings.best, state.scored, self.folder, self.log)
        self.check_outcome = OutcomeCheck(state)
        self.progress = Progress(0, visible=accelerator.is_main_process)
        self.panel: tuple[str, Any] = "scores", None  # the split that the report leads with, and its drawing
        self.save_seconds: list[float] = []
        self.needs_repair = False
        with self.releasing_on_failure():
            self.earlier = self.read_earlier(length)
            self.metadata = identity.describe(accelerator, self.settings, state, loader, length)
            self.is_finished = self.check_same_run()

    @contextlib.contextmanager
    def releasing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.folder.release()
            raise

    def read_earlier(self, length: Length) -> ResumePoint:
        folder, *records = on_main(self.folder.claim)
        return ResumePoint(
            folder, *(each and formats.upgraded_record(each, length.batches_per_epoch) for each in records)
        )

    def check_same_run(self) -> bool:
        """Returns whether the folder has this run's result already."""
        settings = self.settings
        prepared = self.prepared
        if earlier := self.earlier.record:
            code = self.state.models, settings.script, self.folder.path, settings.allow_changed_model
            on_main(
                lambda: identity.refuse_other_run(settings, self.metadata, earlier)
            )  # other machines' paths may differ
            on_main(lambda: provenance.check_unchanged(earlier, *code))
            if (seed := earlier.get("seed", prepared.seed)) != prepared.seed:
                warn(f"the script's seed is {prepared.seed}, but this run began with {seed}, and keeps that.")
                prepared.seed = seed
        self.metadata["seed"] = prepared.seed
        finished = identity.is_finished(settings, self.metadata, self.earlier)
        if self.earlier.progress and not finished:
            identity.check_continuation(settings, self.metadata, self.earlier.progress, self.state)
        return finished

    @property
    def first_step(self) -> int:
        return self.earlier.progress["steps"] if self.earlier.progress else 0

    @property
    def steps_since_start(self) -> int:
        return self.prepared.position.updates - self.first_step

    def begin(self) -> None:
        settings = self.settings
        progress = self.earlier.progress
        argv = secrets.hidden_in_command(settings.argv, settings.secret_values)
        self.metadata |= on_main(lambda: provenance.describe_code(settings.script, argv))
        if progress:
            vars(self.log).update(progress["journal"])
        start = {"step": self.first_step, "world_size": self.accelerator.num_processes}
        if self.accelerator.is_main_process:
            self.log.rows = self.folder.history(progress) if progress else []
            self.best.recover_from_log()
            start |= self.trackers.start(settings, self.first_step, self.folder.starts(), self.log.rows)

        def write() -> None:
            sources = provenance.sources(settings.script)
            sources = {name: secrets.hidden_in_source(each, settings.secret_values) for name, each in sources.items()}
            self.folder.begin(self.log.rows)
            self.folder.record_start(start | self.metadata, sources)
            if not self.earlier.results:  # so that a run that never ends can predict too
                self.folder.describe(self.identity(), *self.card_and_files())
            self.folder.best_step((self.log.best or {}).get("step"))

        on_main(write)
        self.progress = Progress(self.metadata["planned_steps"], self.first_step, visible=self.progress.visible)
        if self.first_step:
            self.prepared.pending.forget_rows()  # those from before the loop are in the history
        elif self.accelerator.is_main_process:
            for row in self.prepared.pending.rows:
                self.best.consider(row, in_step=False)

    def identity(self) -> Row:
        steps = self.prepared.position.updates
        return {"format_version": FORMAT_VERSION, "options": self.settings.config, "steps": steps} | self.metadata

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

    def write_logs(self, all_pending: Sequence[tuple[list[Any], list[Row]]], epoch: int, flush_losses: bool) -> None:
        """Takes every process's pending logs. The order of the rows does not depend on when the syncs fell."""
        log = self.log
        done = self.prepared.position.updates
        rates = self.prepared.pending.rates
        rows = []
        for step, values in add_up([part for parts, _ in all_pending for part in parts]).items():
            if step > done:  # a script that accumulates by hand has left an update open
                continue
            log.add_values(step, values, scaler_skips=bool(self.state.scaler))
            log.rates = [rate for _, its_rates in sorted(rates.get(step, {}).items()) for rate in its_rates]
            self.progress.latest_loss = values["loss"]
            if step % self.settings.log_every == 0 and log.unlogged_losses:
                rows.append(log.take_row(step, epoch))
        if flush_losses and log.unlogged_losses:
            rows.append(log.take_row(done, epoch))
        rates.clear()
        rows += [row for row in merged([logged for _, logged in all_pending]) if not log.has_just_logged(row)]
        if rows and self.accelerator.is_main_process:
            rows.sort(key=lambda row: row["step"])
            log.rows += rows
            self.folder.append(rows)
            self.trackers.send(rows)

    def add_time(self, seconds: float, samples: int, epoch: int) -> None:
        if samples:
            self.log.add_time(seconds, samples, self.steps_since_start)
            speed = f"{self.log.samples_per_second:,.0f} samples/s"
            self.progress.status(f"epoch {epoch}  loss {cell(self.progress.latest_loss)}  {speed}")

    def save(self, captured: tuple[Row, Row, list[str]], held_back: bool = False) -> None:
        weights, rest, unsaved = captured
        started = time.monotonic()
        self.check_outcome(self.prepared.position.updates)
        progress = self.progress_file() | {"unsaved": unsaved}
        on_main(lambda: self.folder.save(weights, rest, progress, self.settings.keep_checkpoints, held_back))
        self.save_seconds.append(time.monotonic() - started)

    def progress_file(self) -> Row:
        return self.identity() | {
            "position": asdict(self.prepared.position),
            "journal": {name: value for name, value in vars(self.log).items() if name != "rows"},
            "logged_rows": len(self.log.rows),
            "layers": [provenance.describe_layers(model) for model in self.state.models],
        }

    def results(self, ended_early: bool) -> Row:
        log = self.log
        scored_at = {row["split"]: row["step"] for row in log.rows if "split" in row}
        results: Row = self.identity() | {
            "position": asdict(self.prepared.position) | {"samplings": []},
            "ended_early": ended_early,
            "world_size": self.accelerator.num_processes,
            "device": self.accelerator.device.type,
            "mixed_precision": identity.precision(self.accelerator),
            "resumed_from_step": self.first_step,
            "train_seconds": log.seconds,
            "train_samples_per_second": log.samples_per_second,
            "seconds_per_checkpoint": statistics.mean(self.save_seconds) if self.save_seconds else None,
            "scored_at_step": scored_at,
        }
        if intervals := {split: each for split, each in log.intervals.items() if each}:
            results["intervals"] = intervals
        return {split: log.scores(split) for split in [*scored_at, "scores"]} | results

    def finish(self, results: Row, is_saved: bool) -> None:
        """With `is_saved`, the newest checkpoint has what the script held after its last epoch."""
        folder = self.folder
        self.check_outcome(results["steps"])
        results["has_final_state"] = not is_saved
        weights, rest = self.state.capture(spent=set(self.state.parameters()))

        def write() -> None:
            if is_saved:
                shutil.rmtree(folder.final, ignore_errors=True)
            else:
                checkpoint.write(folder.final, weights, without_moments(rest), self.progress_file())
            if self.log.best:
                results["best_step"] = folder.best_step(self.log.best["step"])
            self.draw_report(results)
            folder.write_results(self.state.scored.state_dict(), results, *self.card_and_files())
            folder.publish_held_back(results["steps"], self.settings.keep_checkpoints)

        on_main(write)
        self.progress.say(summary.closing_lines(folder.path, results))

    def draw_report(self, results: Row) -> None:
        path = self.folder.path / "report.png"
        split, draw = self.panel
        panel = (lambda figure: draw(figure, split)) if draw else None
        headline = (self.settings.best or "").partition(":")[2]
        try:
            from ..display import report  # matplotlib is slow to import

            write_whole(path, report.draw_report(results, self.log.rows, split, headline, panel))
        except (Exception, UserError) as error:
            path.unlink(missing_ok=True)
            warn(f"report.png could not be drawn, which leaves the weights and results as they are: {error!r}")

    def repair(self) -> None:
        """Writes a finished run's weights again, if they are lost."""

        def write() -> None:
            results = self.folder.results() or {}
            self.folder.write_results(self.state.scored.state_dict(), results, *self.card_and_files())

        if self.needs_repair:
            on_main(write)

    def close(self) -> None:
        self.progress.close()
        self.folder.release()
        for tracker in self.accelerator.trackers:
            tracker.finish()
