"""What a run reads from its folder and writes there. Every process makes the same calls; the first does the work."""

import statistics
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from common import options
from common._system.files import sync, write_whole
from common._system.leader import on_main
from common.data import Data
from common.errors import UserError, warn
from common.metrics import Metrics
from common.run import _checkpoint, _layers, _origin, _stored, _trackers
from common.run._folder import RunFolder
from common.run._history import Journal, tracker_values
from common.run._position import Position
from common.run._state import TrainingState


class Records:
    """Nothing in the folder changes until `begin`."""

    def __init__(self, accelerator: Accelerator, args: Namespace, data: Data) -> None:
        self.accelerator, self.args, self.data = accelerator, args, data
        self.folder = RunFolder(args.output_dir)
        self.script = Path(options._origin(args)["file"] or f"{args.script}.py").absolute()
        # Sent to the other processes, so they need no shared disk.
        self.checkpoint, self.results = on_main(self.folder.claim)
        self.progress: dict[str, Any] | None = self.checkpoint and self.checkpoint["progress"]
        self.journal, self.saved_step = Journal(), 0
        if earlier := self.progress or self.results:
            try:
                self.folder.refuse_contradictions(earlier, args, data, accelerator.num_processes)
            except UserError:
                self.release()
                raise
        if progress := self.progress:
            self.journal = Journal(
                **progress["journal"] | {"rows": on_main(lambda: self.folder._read_history(progress))}
            )
            self.saved_step = progress["steps"]
        asked = args.global_batch_size or (args.batch_size or 0) * accelerator.num_processes
        self.global_batch: int = earlier["global_batch_size"] if earlier else asked
        if not self.global_batch:
            raise UserError("give --global-batch-size or --batch-size, or set one of them in the script's recipe.")
        self.published_rows, self.saved_at = len(self.journal.rows), time.monotonic()
        self.save_seconds: list[float] = []
        self.fixed: dict[str, Any] = {}  # what every checkpoint of this start says
        self.layers: list[_layers.Layers] = []
        self.scored_layers: _layers.Layers = {}
        self.held: tuple[int, dict[str, bytes]] = (self.saved_step, {})

    def release(self) -> None:
        if self.accelerator.is_main_process:
            self.folder.release()

    def check(self, state: TrainingState, position: Position, schedulers: str) -> None:
        """Ends the program unless this script can go on with the folder's run."""
        path, insist = self.folder.path, options._later_value(self.args, "allow_changed_model")
        self.layers, self.scored_layers = [_layers.describe(m) for m in state.models], _layers.describe(state.scored)
        if earlier := self.progress or self.results:
            on_main(lambda: _origin.check_unchanged(earlier, self.layers, self.script, path, insist))
        if self.results and self.results["steps"] == position.last_step:
            if on_main(lambda: all((path / name).exists() for name in ("model.safetensors", "model.json"))):
                on_main(lambda: self.folder._best_step(self.results.get("best_step")))  # type: ignore[union-attr]
                self.accelerator.print(f"The run in {path} has already finished ({position.last_step:,} steps).")
                self.accelerator.end_training()
                raise SystemExit(0)
            warn(f"the final weights in {path} are missing, and will be written again from the checkpoint.")
        if (done := max(self.saved_step, self.results["steps"] if self.results else 0)) > position.last_step:
            raise UserError(
                f"the run in {path} has done {done:,} steps, and --epochs or --max-steps ask for only "
                f"{position.last_step:,}. Ask for more, or choose another --output-dir."
            )
        if self.results and not self.progress:
            raise UserError(f"{path} has no whole checkpoint to go on from. Choose another --output-dir.")
        self.fixed = {"schedule_steps": position.schedule_steps, "schedulers": schedulers, "platform": self._platform()}
        if self.progress:
            self._check_continuation(self.progress, state)

    def _check_continuation(self, progress: dict[str, Any], state: TrainingState) -> None:
        changed = {name for name, value in self.fixed.items() if progress.get(name, value) != value}
        if changed >= {"schedule_steps", "schedulers"}:
            raise UserError(
                f"the scheduler saved in {self.folder.path} was built for {progress['schedule_steps']:,} steps, and "
                f"cannot be stretched to {self.fixed['schedule_steps']:,}. Choose another --output-dir."
            )
        if "platform" in changed and options._later_value(self.args, "bitwise"):
            warn(f"--bitwise ran on {progress['platform']}, and now on {self.fixed['platform']}: the bytes may differ.")
        if progress["format_version"] == 1 and state.others:
            warn(
                f"this checkpoint holds only the model and the optimizer, so [{', '.join(state.others)}] start afresh."
            )

    def _platform(self) -> str:
        gpu = self.accelerator.device.type == "cuda"
        processor = torch.cuda.get_device_name() if gpu else torch.backends.cpu.get_cpu_capability()
        return f"{processor} with torch {torch.__version__} and mixed precision '{self.accelerator.mixed_precision}'"

    def begin(self) -> None:
        step, name = self.saved_step, self.args.log_with
        self.fixed |= on_main(lambda: _origin.describe(self.script, options._origin(self.args)["argv"]))
        starts = on_main(self.folder._starts)
        run_id = next(
            (start["tracker_id"] for start in reversed(starts) if name and start.get("tracker") == name), None
        )
        run_id = _trackers.start(self.accelerator, options.experiment(self.args), self.folder.path.name, step, run_id)

        def write() -> None:
            self.folder.begin(self.journal.rows)
            start = {"step": step, "world_size": self.accelerator.num_processes, "tracker": name, "tracker_id": run_id}
            self.folder._record_start(start | self.fixed, _origin.sources(self.script))
            if not self.results:  # so that a run that never ends can predict too
                self.folder._describe(self.data, self.identity(step), self.scored_layers)
            self.folder._best_step((self.journal.best or {}).get("step"))

        on_main(write)
        for row in self.journal.rows if name == "tensorboard" else []:
            if row["step"] == step:  # it has just been purged
                self.accelerator.log(tracker_values(row), step=step)

    def identity(self, step: int) -> dict[str, Any]:
        return {
            "format_version": _checkpoint.FORMAT_VERSION,
            "data": self.data.source,
            "data_digest": self.data.digest,
            "reading": options._origin(self.args).get("reading", _stored.NEWEST_READING),
            "data_probe": self.data.probe,
            "options": options.experiment(self.args),
            "train_samples": len(self.data.train),
            "global_batch_size": self.global_batch,
            "steps": step,
        } | self.fixed

    def publish(self) -> None:
        if rows := self.journal.rows[self.published_rows :]:
            on_main(lambda: self.folder.append(rows))
            for row in rows:
                self.accelerator.log(tracker_values(row), step=row["step"])
            self.published_rows += len(rows)

    def hold(self, state: TrainingState, step: int) -> None:
        """Takes a checkpoint into memory. That must be right after an update, before the epoch's closing code."""
        journal = {name: value for name, value in vars(self.journal).items() if name != "rows"}
        progress = self.identity(step) | {
            "journal": journal,
            "logged_rows": len(self.journal.rows),
            "layers": self.layers,
        }
        self.held = step, {}
        on_main(lambda: self.held[1].update(_checkpoint._serialise(*state.capture(), progress)))

    def save(self, state: TrainingState, step: int) -> None:
        if self.saved_step == step:
            return
        started = time.monotonic()
        if self.held[0] != step:
            self.hold(state, step)

        def write() -> None:
            (log := self.folder.path / "metrics.jsonl").touch()
            sync(log)  # the checkpoint relies on its rows
            _checkpoint._write(self.folder.checkpoints, step, self.held[1], self.args.keep_checkpoints)

        on_main(write)
        self.saved_step, self.saved_at, self.held = step, time.monotonic(), (step, {})
        self.save_seconds.append(self.saved_at - started)

    def keep_if_best(self, state: TrainingState, step: int, merit: float, earlier_merits: dict[int, float]) -> None:
        """`earlier_merits` stand in for the record of the best, which checkpoints of format 1 lack."""
        if not self.journal.best and earlier_merits:
            best_step = max(earlier_merits, key=earlier_merits.__getitem__)
            self.journal.best = {"step": best_step, "merit": earlier_merits[best_step]}
        if (first := not self.journal.best) or merit > self.journal.best["merit"]:  # type: ignore[index]
            self.journal.best = {"step": step, "merit": merit}
            on_main(lambda: self.folder.keep_if_best(state.scored, step, merit, first))

    def finish(
        self, state: TrainingState, position: Position, scores: dict[str, Any], scored: dict[str, Metrics]
    ) -> None:
        results = self.identity(position.step) | {
            "world_size": self.accelerator.num_processes,
            "device": self.accelerator.device.type,
            "mixed_precision": self.accelerator.mixed_precision,
            "resumed_from_step": position.first_step,
            "train_seconds": self.journal.seconds,
            "train_samples_per_second": self.journal.samples_per_second,
            "seconds_per_checkpoint": statistics.mean(self.save_seconds) if self.save_seconds else None,
            **scores,
        }

        def write() -> None:
            if self.journal.best:
                results["best_step"] = self.folder._best_step(self.journal.best["step"])
            self.folder.finish(state.scored, self.data, results, b"", self.scored_layers)
            try:
                from common.run._report import draw_report  # matplotlib is slow to import

                write_whole(self.folder.path / "report.png", draw_report(results, self.journal.rows, scored))
            except (Exception, UserError) as error:
                (self.folder.path / "report.png").unlink(missing_ok=True)
                warn(f"the weights and results are saved, but report.png could not be drawn: {error!r}")

        on_main(write)
