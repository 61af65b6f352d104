"""The run's folder, which only the main process touches: who may use it, and what a run leaves there."""

import contextlib
import json
import os
import shutil
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from torch import nn

from .. import formats, secrets
from ..errors import UserError, refuse_if_any, warn
from ..files import as_json, checksum, read_json, remove_scratch
from ..saving import checkpoint
from ..saving.lock import Lock
from .early_files import EarlyFiles
from .metrics_log import Row
from .own_files import OwnFiles, append

LOCK_PATIENCE_SECONDS = 5  # the workers of a killed launcher may still be saving
CARD = ("format_version", "options", "data_digest", "global_batch_size", "code", "versions", "weights", "output")

# One for each folder: a notebook's cell that is run again takes over what its interrupted run still holds.
locks = weakref.WeakValueDictionary[Path, Lock]()


class ResumePoint(NamedTuple):
    """What the folder holds of its run."""

    checkpoint: Path | None = None
    progress: Row | None = None
    results: Row | None = None

    @property
    def record(self) -> Row | None:
        return self.progress or self.results


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "metrics.jsonl"
        self.weights = path / "model.safetensors"
        self.best = path / "best.safetensors"
        self.unfinished = path / "unfinished.safetensors"  # of a script that did not call `end_training`
        self.card = path / "model.json"
        self.results_file = path / "results.json"
        self.starts_file = path / "run.json"
        self.report = path / "report.png"
        self.checkpoints = path / "checkpoints"
        self.own = OwnFiles(path)
        self.early_files = EarlyFiles(path)
        self.rewritten = path / ".rewritten-settings"  # the names of the files of settings that the run has written
        self.lock = locks.setdefault(path.absolute(), Lock(path.absolute() / ".lock"))

    @staticmethod
    def is_finished(path: Path) -> bool:
        """Quick, since there may be thousands. A script may have put results of its own in the place of the run's."""
        with contextlib.suppress(OSError), open(f"{path}/results.json", "rb") as file:
            return b'"format_version"' in file.read(32) or bool(read_json(path / "model.json").get("weights"))
        return False

    @staticmethod
    def is_vacant(path: Path) -> bool:
        with contextlib.suppress(OSError):
            return set(os.listdir(path)) <= {".lock"}
        return not os.path.lexists(path)

    def newest_record(self, script: Path) -> Row | None:
        """Of its results, its checkpoints or else its latest start. Nothing is locked, and no weights are read."""
        saved = map(checkpoint.peek, checkpoint.newest_first(self.checkpoints))
        records = [
            each for each in (read_json(self.results_file), next(filter(is_record, saved), {})) if is_record(each)
        ]
        records = records or [start | {"steps": 0} for start in self.starts()[-1:] if is_record(start)]
        return self.upgraded(max(records, key=lambda each: each["steps"]), script) if records else None

    def upgraded(self, record: Row, script: Path, batches_per_epoch: int = 1) -> Row:
        record = formats.upgraded_record(record, self.path, script, batches_per_epoch)
        files = record["settings_files"]
        return record | {"settings_files": {name: files[name] for name in files.keys() - self.rewritten_settings()}}

    def rewritten_settings(self) -> set[str]:
        return set(self.rewritten.read_text(errors="replace").splitlines()) if self.rewritten.exists() else set()

    def note_rewritten(self, names: set[str]) -> None:
        for name in names - self.rewritten_settings():
            append(self.rewritten, os.fsencode(f"{name}\n"))

    def claim(self) -> ResumePoint:
        """It stops at a run that cannot be read, which may well be the one that is asked for."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.lock.take(time.monotonic() + LOCK_PATIENCE_SECONDS):
                raise UserError(f"{self.path} is in use by another job. Wait for it, or choose another folder.")
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}. Choose another folder.") from None
        results = self.results()
        folder, progress = checkpoint.newest(self.checkpoints, is_needed=not results) or (None, None)
        if (results or progress or self.starts()) and not self.own.record.exists():
            self.own.adopt(formats.unrecorded_files(self.path))
        return ResumePoint(folder, progress, results)

    def try_to_lock(self, deadline: float) -> bool:
        """False only if another job has the folder."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return self.lock.take(deadline)
        except OSError:  # `claim` says why
            return True

    def remove_if_untrained(self) -> None:
        if not checkpoint.newest_first(self.checkpoints):
            self.clear()
            self.own.record.unlink()
            if self.is_vacant(self.path):
                shutil.rmtree(self.path)

    def refuse_if_in_other_use(self, overwriting: str) -> None:
        """Such a folder was probably named by mistake."""
        paths = self.weights, self.best, self.card, self.results_file, self.starts_file, self.log, self.report
        if not (self.own.entries or self.starts()):
            refuse_if_any(
                [str(path) for path in paths if path.exists()],
                f"these files are in the way. Choose another folder, or pass {overwriting}, which renames them:",
            )

    def clear(self) -> None:
        """Removes what a run has written. What tells which run that was goes last, in case of a kill."""
        paths = self.own.paths()
        for path in set(paths) - {self.results_file}:
            path.unlink()
        remove_scratch(self.checkpoints, r"\.(best(_\d+)?|final)-\d+")
        checkpoint.prune(self.checkpoints, newest=10**8, keep=0)
        for kept in checkpoint.newest_first(self.checkpoints):  # they hold other files too
            kept.rename(kept.with_name(f"replaced-{kept.name}-{time.time_ns()}"))
        if self.results_file in paths:
            self.results_file.unlink()
        self.rewritten.unlink(missing_ok=True)
        self.own.forget()

    def results(self) -> Row | None:
        results = read_json(self.results_file)
        if not {"format_version", "options", "steps"} <= results.keys():
            return None
        formats.require_known(results, self.results_file)
        return results

    def starts(self) -> list[Row]:
        starts = read_json(self.starts_file).get("starts")
        return [each for each in starts if isinstance(each, dict)] if isinstance(starts, list) else []

    def history(self, progress: Row | None = None) -> list[Row]:
        """The log, or as it was when a checkpoint was saved."""
        if progress and progress["history"] is not None:
            return progress["history"]
        rows: list[Row] = []
        with contextlib.suppress(ValueError):
            for line in self.own.own_lines(self.log)[: progress["logged_rows"] if progress else None]:
                rows.append(json.loads(line))
        if progress and (lost := progress["logged_rows"] - len(rows)):
            warn(f"{self.log} has lost {lost:,} of its rows. The weights are not affected.")
        return rows

    def begin(self, start: Row, history: list[Row]) -> None:
        """Takes the log back to where the checkpoint was saved. A finished result stays until there is a new one."""
        remove_scratch(self.path, r"\.partial-\d+-.+")
        remove_scratch(self.checkpoints, r"\.held-back")
        self.early_files.drop_copies()
        self.own.write(self.starts_file, as_json({"starts": [*secrets.hidden(self.starts()), start]}))
        self.own.write(self.log, as_lines(history))

    def append(self, rows: list[Row], whole_log: list[Row]) -> None:
        if not self.own.append(self.log, as_lines(rows)):
            self.own.write(self.log, as_lines(whole_log))

    def has_weights(self, crc32: int | None, model: int = 0) -> bool:
        """Whether model.safetensors is the file that a record names. Without a checksum, whether it can be read."""
        path = numbered(self.weights, model)
        return checkpoint.weights_metadata(path) is not None and crc32 in (None, checksum(path.open("rb")))

    def describe(self, record: Row, card: Row, files: Row) -> None:
        """What prediction needs beside the weights."""
        for name, content in files.items():
            if content:
                self.own.write(self.path / name, as_json(content))
        described = {name: record[name] for name in CARD if name in record} | card
        described["options"] = record["options"] | card.get("options", {})
        self.own.write(self.card, as_json(described))

    def write_weights(self, models: list[nn.Module], results: Row, card: Row, files: Row) -> None:
        """It notes their checksums in `results`, and takes back a results.json that reports on others."""
        for number, model in enumerate(models):
            name = f"weights_{number}" if number else "weights"
            with self.own.writing(numbered(self.weights, number)) as file:
                checkpoint.save_weights(model.state_dict(), file)
                noted = {"step": results["steps"], "crc32": checksum(file.open("rb"))}
                results[name] = noted
                if noted != read_json(self.results_file).get(name):
                    self.own.remove(self.results_file)
        self.describe(results, card, files)

    def write_results(self, results: Row) -> None:
        """results.json says that the files beside it are complete, and are what it reports on."""
        self.own.write(self.results_file, as_json(results))


def numbered(path: Path, model: int) -> Path:
    """As Accelerate numbers them: model.safetensors, model_1.safetensors and so on."""
    return path.with_stem(f"{path.stem}_{model}") if model else path


def is_record(content: Row) -> bool:
    return {"steps", "options"} <= content.keys()


def as_lines(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
