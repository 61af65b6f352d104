"""The run's folder, which only the main process touches: who may use it, and what a run leaves there."""

import contextlib
import itertools
import json
import shlex
import shutil
import time
from pathlib import Path
from typing import IO, NamedTuple

import safetensors
from torch import Tensor

from ..errors import UserError, warn
from ..saving import checkpoint
from ..saving.files import FORMAT_VERSION, as_json, checksum, lock, sync, write_whole, writing
from ..saving.state import fingerprint
from . import secrets
from .metrics_log import Row

LOCK_PATIENCE_SECONDS = 5  # the workers of a killed launcher may still be saving
CARD = ("format_version", "options", "reading", "data_digest", "global_batch_size", "sources", "versions", "weights")


class ResumePoint(NamedTuple):
    """What the folder holds of its run."""

    checkpoint: Path | None
    progress: Row | None
    results: Row | None

    @property
    def record(self) -> Row | None:
        return self.progress or self.results


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.log = self.path / "metrics.jsonl"
        self.weights = self.path / "model.safetensors"
        self.best = self.path / "best.safetensors"
        self.checkpoints = self.path / "checkpoints"
        # From the step of max_updates, before its closing code. Only a longer run may go on from it, after the end.
        self.held_back = self.checkpoints / ".held-back"
        # What the script held at its end, where no checkpoint has that. Only a finished run is restored from it.
        self.final = self.checkpoints / "final"
        self.lock_file: IO[str] | None = None

    def claim(self) -> ResumePoint:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock_file = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}. Choose another folder.") from None
        deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
        while not lock(self.lock_file, wait=False):
            if time.monotonic() > deadline:
                raise UserError(f"{self.path} is in use by another job. Wait for it, or choose another folder.")
            time.sleep(0.1)
        results = self.results()
        try:
            folder, progress = checkpoint.newest(self.checkpoints) or (None, None)
            return ResumePoint(folder, progress, results)
        except UserError:
            if results is None:
                raise
            return ResumePoint(None, None, results)

    def release(self) -> None:
        if self.lock_file:
            self.lock_file.close()

    def results(self) -> Row | None:
        if not (path := self.path / "results.json").exists():
            return None
        results = self.read_json(path.name)
        if not {"format_version", "options", "steps"} <= results.keys():
            raise UserError(f"{path} is damaged or is not ours. Move it away, or choose another folder.")
        if results["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format version {results['format_version']}. Upgrade ddp-recipes to read it.")
        return results

    def read_json(self, name: str) -> Row:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / name).read_bytes()))
        return {}

    def history(self, progress: Row) -> list[Row]:
        """The log as it was when the checkpoint was saved."""
        if "history" in progress:
            return progress["history"]
        rows: list[Row] = []
        with contextlib.suppress(OSError, ValueError), self.log.open("rb") as file:
            for line in itertools.islice(file, progress["logged_rows"]):
                rows.append(json.loads(line))
        if lost := progress["logged_rows"] - len(rows):
            warn(f"{self.log} has lost {lost:,} of its rows. The weights are not affected.")
        return rows

    def begin(self, history: list[Row]) -> None:
        """Takes the log back to where the checkpoint was saved. A finished result stays until there is a new one."""
        for left_by_a_kill in self.path.glob(".partial-*"):
            left_by_a_kill.unlink()
        shutil.rmtree(self.held_back, ignore_errors=True)
        write_whole(self.log, "".join(json.dumps(row) + "\n" for row in history).encode())

    def record_start(self, start: Row, sources: dict[str, bytes]) -> None:
        """Adds to run.json, and keeps every version of the code."""
        for name, content in sources.items():
            copy = self.path / "source" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if copy.exists() and copy.read_bytes() != content:
                copy = copy.with_stem(f"{copy.stem}-{start['sources'][name]}")
            write_whole(copy, content)
        starts = secrets.hidden(self.starts())
        for earlier in starts:
            earlier["command"] = shlex.join(secrets.hidden(shlex.split(earlier.get("command", ""))))
        write_whole(self.path / "run.json", as_json({"starts": [*starts, start]}))

    def starts(self) -> list[Row]:
        return self.read_json("run.json").get("starts", [])

    def append(self, rows: list[Row]) -> None:
        try:
            with self.log.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        except OSError as error:
            raise UserError(
                f"cannot write {self.log}: {error.strerror}. Make room, then run the command again."
            ) from None

    def save(self, weights: dict[str, Tensor], rest: Row, progress: Row, keep: int, held_back: bool = False) -> None:
        self.log.touch()
        sync(self.log)  # the checkpoint relies on its rows
        if held_back:
            checkpoint.write(self.held_back, weights, rest, progress)
        else:
            checkpoint.save(self.checkpoints, weights, rest, progress, keep)

    def publish_held_back(self, step: int, keep: int) -> None:
        if (self.held_back / checkpoint.MANIFEST).exists():
            checkpoint.publish(self.held_back, step, keep)

    def final_state(self, earlier: ResumePoint) -> tuple[Path, Row] | None:
        """The checkpoint that has what the finished run's script held."""
        found = [(earlier.checkpoint, earlier.progress)]
        with contextlib.suppress(*checkpoint.DAMAGE):
            found.insert(0, (self.final, checkpoint.verified_progress(self.final)))
        for folder, progress in found:
            if folder and progress and earlier.results and progress["steps"] == earlier.results["steps"]:
                return folder, progress
        return None

    def save_best(self, weights: dict[str, Tensor], step: int, merit: float, first: bool) -> None:
        """The file carries its own score, so it and the score cannot part in a kill."""
        if first or merit > float(self.best_metadata().get("merit", "-inf")):
            metadata = {
                "step": str(step),
                "merit": repr(merit),
                "fingerprint": str(sum(map(fingerprint, weights.values()))),
            }
            with writing(self.best) as file:
                checkpoint.save_weights(weights, file, metadata)

    def best_metadata(self) -> dict[str, str]:
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(self.best, "pt") as best:
            return best.metadata() or {}
        return {}

    def best_step(self, recorded: int | None) -> int | None:
        if "step" in (metadata := self.best_metadata()):
            return int(metadata["step"])
        if recorded is not None:
            warn(f"{self.best} (step {recorded}) is lost. Only better weights will take its place.")
        return recorded

    def has_own_weights(self, record: Row) -> bool:
        """Whether model.safetensors is the file that the run wrote. Without a checksum, whether it can be read."""
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(self.weights, "pt"):
            return "weights" not in record or checksum(self.weights.open("rb")) == record["weights"]["crc32"]
        return False

    def describe(self, record: Row, card: Row, files: Row) -> None:
        """What prediction needs beside the weights."""
        write_whole(self.path / "model.json", as_json({name: record[name] for name in CARD if name in record} | card))
        for name, content in files.items():
            if content:
                write_whole(self.path / name, as_json(content))

    def write_results(self, weights: dict[str, Tensor], results: Row, card: Row, files: Row) -> None:
        """results.json says that the files beside it are complete, and are what it reports on."""
        earlier = self.read_json("results.json").get("weights", {}).get("crc32")
        with writing(self.weights) as file:
            checkpoint.save_weights(weights, file)
            new = checksum(file.open("rb"))
            results["weights"] = {"step": results["steps"], "crc32": new}
            if self.weights.exists() and (found := checksum(self.weights.open("rb"))) not in (earlier, new):
                copy = self.weights.rename(self.path / f"replaced-{found:08x}.safetensors")
                warn(f"{self.weights} was not known to be the file that this run wrote, so it is kept as {copy}.")
            if new != earlier:
                (self.path / "results.json").unlink(missing_ok=True)
        self.describe(results, card, files)
        write_whole(self.path / "results.json", as_json(results))
