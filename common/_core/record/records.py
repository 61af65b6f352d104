"""What a run reads from its folder and writes there. Every process makes the same calls; the first does the work."""

import hashlib
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from accelerate import Accelerator

from ..errors import UserError, refuse_if_any, warn
from ..processes.group import on_main
from ..saving.files import FORMAT_VERSION, write_whole
from ..saving.outcomes import OutcomeCheck
from ..saving.state import TrainingState, kind_of
from ..settings import Position, Settings, differences
from . import provenance
from .folder import Earlier, RunFolder
from .journal import Journal, Row, plain
from .trackers import Trackers


class Records:
    """Nothing in the folder changes until `begin`. The journal's rows and its best score are the first process's."""

    def __init__(self, accelerator: Accelerator, settings: Settings) -> None:
        self.accelerator, self.settings = accelerator, settings
        self.folder, self.trackers, self.journal = RunFolder(settings.run_dir), Trackers(accelerator), Journal()
        self.about: Row = {}  # what every checkpoint of this start says, and the results too
        self.extra_results: Row = {}
        self.card: Row = {}  # more for model.json
        self.files: Row = {}  # more JSON files, by name
        self.remarks: dict[str, str] = {}  # on a split's scores, for the closing lines
        self.panel: tuple[str, str, Callable[[Any], None] | None] = "scores", "", None  # split, headline, drawing
        self.saved_step, self.saved_at, self.save_seconds = 0, time.monotonic(), list[float]()

    @cached_property
    def earlier(self) -> Earlier:
        """The first look locks the folder."""
        return on_main(self.folder.claim)

    def check_same_run(self, state: TrainingState, loader: Any, accumulation: int, planned: int, seed: int) -> int:
        """Refuses a script that cannot go on with the folder's run. Returns that run's seed."""
        settings, path = self.settings, self.folder.path
        # Whatever, beside the config, decides which samples make up which step.
        shape = {
            "the loader's batch size": loader.total_batch_size,
            "the loader's length": len(loader),
            "the data set's length": len(loader.dataset),
            "gradient_accumulation_steps": accumulation,
            "bitwise": settings.bitwise and f"on, with passes of {settings.micro_batch}",
        }
        self.about.setdefault("schedule_steps", planned)
        self.about |= {"script": settings.script.stem, "seed": seed, "planned_steps": planned}
        self.about |= {"global_batch_size": loader.total_batch_size, "train_samples": len(loader.dataset)}
        self.state, self.check_outcome = state, OutcomeCheck(state)
        self.layers = [provenance.describe_layers(model) for model in state.models]
        self.card["layers"] = [provenance.describe_layers(state.scored)]
        self.about |= {"shape": shape, "platform": self.platform(), "optimizers": describe_optimizers(state)}
        # Tells whether the schedulers were built for another length.
        first_states = sorted(repr(each.state_dict()) for each in state.others.values() if kind_of(each) == "scheduler")
        self.about["schedulers"] = hashlib.sha256(repr(first_states).encode()).hexdigest()[:16]
        if not (record := self.earlier.record):
            return seed
        found = [] if settings.checks_own_config else differences(settings.config, record["options"], "in that run")
        found += differences(shape, record.get("shape", shape), "in that run")
        refuse_if_any(found, f"{path} holds a different run. Repeat its command, or choose another folder:")
        insist = settings.allow_changed_model
        on_main(lambda: provenance.check_unchanged(record, self.layers, settings.script, path, insist))
        self.about["seed"] = record.get("seed", seed)
        if self.about["seed"] != seed:
            warn(f"the script's seed is {seed}, but this run began with {self.about['seed']}, and keeps that.")
        return self.about["seed"]

    def is_finished(self) -> bool:
        """Whether the folder has the result that is asked for. Refuses a length that it cannot have."""
        (_, progress, results), path, asked = self.earlier, self.folder.path, self.about["planned_steps"]
        if results and (results.get("ended_early") or asked in (results["steps"], planned_steps(results))):
            if progress and progress["steps"] > results["steps"]:
                warn(f"{path} also has a newer checkpoint, of step {progress['steps']:,}, from a longer command.")
            return True
        if (done := max((each["steps"] for each in (progress, results) if each), default=0)) > asked:
            raise UserError(
                f"the run in {path} has done {done:,} steps, and this command asks for only {asked:,}. "
                "Ask for more, or choose another folder."
            )
        if results and not progress:
            raise UserError(f"{path} has no whole checkpoint to go on from. Choose another folder.")
        return False

    def check_continuation(self, progress: Row) -> None:
        changed = {name for name, value in self.about.items() if progress.get(name, value) != value}
        if changed >= {"schedule_steps", "schedulers"}:
            raise UserError(
                f"the scheduler saved in {self.folder.path} was built for {progress['schedule_steps']:,} steps, and "
                f"cannot be stretched to {self.about['schedule_steps']:,}. Choose another folder."
            )
        if "platform" in changed and self.settings.bitwise:
            warn(f"bitwise ran on {progress['platform']}, and now on {self.about['platform']}: the bytes may differ.")
        if progress["format_version"] == 1 and (others := ", ".join(self.state.others)):
            warn(f"this checkpoint holds only the model and the optimizer, so [{others}] start afresh.")

    def platform(self) -> str:
        gpu = self.accelerator.device.type == "cuda"
        processor = torch.cuda.get_device_name() if gpu else torch.backends.cpu.get_cpu_capability()
        return f"{processor} with torch {torch.__version__} and mixed precision '{self.precision()}'"

    def precision(self) -> str:
        return self.accelerator.mixed_precision if self.accelerator.native_amp else "no"

    def begin(self) -> None:
        settings, progress = self.settings, self.earlier.progress
        self.about |= on_main(lambda: provenance.describe_code(settings.script, settings.argv))
        if progress:
            self.saved_step = progress["steps"]
            vars(self.journal).update(progress["journal"])
        start = {"step": self.saved_step, "world_size": self.accelerator.num_processes}
        if self.accelerator.is_main_process:
            self.journal.rows = self.folder.history(progress) if progress else []
            start |= self.trackers.start(settings, self.saved_step, self.folder.starts(), self.journal.rows)

        def write() -> None:
            self.folder.begin(self.journal.rows)
            self.folder.record_start(start | self.about, provenance.sources(settings.script))
            if not self.earlier.results:  # so that a run that never ends can predict too
                self.folder.describe(self.identity(self.saved_step), self.card, self.files)
            self.folder.best_step((self.journal.best or {}).get("step"))

        on_main(write)

    def identity(self, step: int) -> Row:
        return {"format_version": FORMAT_VERSION, "options": self.settings.config, "steps": step} | self.about

    def publish(self, rows: list[Row]) -> None:
        if rows and self.accelerator.is_main_process:
            self.journal.rows += rows
            self.folder.append(rows)
            self.trackers.send(rows)

    def keep_if_best(self, step: int, merit: float) -> None:
        """Only the first process acts, so a script may log on that one alone."""
        if not self.accelerator.is_main_process:
            return
        best, by = self.journal.best, self.settings.best
        if best and best.get("by", by) != by:
            warn(f"the best weights went by another score until step {step:,}, so they are picked afresh.")
            best = None
        if not best or merit > best["merit"]:
            self.journal.best = {"step": step, "merit": merit, "by": by}
            self.folder.save_best(self.state.scored.state_dict(), step, merit, first=not best)

    def save(self, position: Position, with_gradients: bool) -> None:
        if self.saved_step == position.updates:
            return
        started = time.monotonic()
        self.check_outcome(position.updates)
        progress = self.identity(position.updates) | {
            "position": asdict(position),
            "journal": {name: value for name, value in vars(self.journal).items() if name != "rows"},
            "logged_rows": len(self.journal.rows),
            "layers": self.layers,
        }
        weights, rest = self.state.capture(with_gradients)
        on_main(lambda: self.folder.save(weights, rest, progress, self.settings.keep))
        self.saved_step, self.saved_at = position.updates, time.monotonic()
        self.save_seconds.append(self.saved_at - started)

    def results(self, position: Position, first_step: int, ended_early: bool) -> Row:
        journal, step = self.journal, position.updates
        splits = dict.fromkeys(row["split"] for row in journal.rows if "split" in row and row["step"] == step)
        return self.identity(step) | {
            "position": asdict(position) | {"samplings": []},
            "ended_early": ended_early,
            "world_size": self.accelerator.num_processes,
            "device": self.accelerator.device.type,
            "mixed_precision": self.precision(),
            "resumed_from_step": first_step,
            "train_seconds": journal.seconds,
            "train_samples_per_second": journal.samples_per_second,
            "seconds_per_checkpoint": statistics.mean(self.save_seconds) if self.save_seconds else None,
            **{split: journal.scores(split, step) for split in splits},
            "scores": journal.scores("scores"),
            **self.extra_results,
        }

    def finish(self, results: Row) -> None:
        def write() -> None:
            if self.journal.best:
                results["best_step"] = self.folder.best_step(self.journal.best["step"])
            self.folder.write_results(self.state.scored.state_dict(), results, self.card, self.files)
            try:
                from ..display import report  # matplotlib is slow to import

                picture = report.draw_report(results, self.journal.rows, *self.panel)
                write_whole(self.folder.path / "report.png", picture)
            except (Exception, UserError) as error:
                (self.folder.path / "report.png").unlink(missing_ok=True)
                warn(f"the weights and results are saved, but report.png could not be drawn: {error!r}")

        self.check_outcome(results["steps"])
        on_main(write)

    def repair(self) -> None:
        """Writes a finished run's weights again."""
        results = dict(self.earlier.results or {})
        on_main(lambda: self.folder.write_results(self.state.scored.state_dict(), results, self.card, self.files))


def planned_steps(results: Row) -> int | None:
    if "planned_steps" in results or "schedule_steps" not in results:
        return results.get("planned_steps")
    return min(results["schedule_steps"], results["options"].get("max_steps") or results["schedule_steps"])  # format 2


def describe_optimizers(state: TrainingState) -> list[Row]:
    """As the script has made them."""
    described = []
    for optimizer in state.optimizers:
        groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
        described.append({"type": type(optimizer).__name__, "groups": plain(groups)})
    return described
