"""The run's folder, which only the main process touches: who may use it, and what a run leaves there."""

import contextlib
import itertools
import json
import shutil
import time
from collections.abc import Collection
from concurrent import futures
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors
from torch import Tensor

from .. import formats
from ..errors import UserError, refuse_if_any, warn
from ..saving import checkpoint
from ..saving.files import as_json, cannot_write, checksum, lock, sync, write_whole, writing
from ..saving.state import weights_fingerprint
from . import secrets
from .metrics_log import Row

LOCK_PATIENCE_SECONDS = 5  # the workers of a killed launcher may still be saving
BRIEF_SECONDS = 0.1  # a small checkpoint is whole by then, so that training has none in flight
CARD = ("format_version", "options", "data_digest", "global_batch_size", "code", "versions", "weights", "output")
ELSEWHERE = "Move them away, choose another folder, or pass --overwrite (overwrite=True)"
FILES = (
    "model.safetensors",
    "unfinished.safetensors",
    "best.safetensors",
    "report.png",
    "model.json",
    "metrics.jsonl",
    "run.json",
)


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
        self.unfinished = self.path / "unfinished.safetensors"  # of a script that did not call `end_training`
        self.checkpoints = self.path / "checkpoints"
        # From the step of max_updates, before the epoch has ended. Only a longer run may go on from it, after the end.
        self.held_back = self.checkpoints / ".held-back"
        self.lock_file: IO[str] | None = None
        self.sealing: futures.Future[None] | None = None  # of the checkpoint in flight

    def claim(self, overwrite: bool) -> ResumePoint:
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
        results = None
        try:
            results = self.results()
            folder, progress = checkpoint.newest(self.checkpoints) or (None, None)
            return ResumePoint(folder, progress, results)
        except UserError:
            if results is None and not overwrite:
                raise
            return ResumePoint(None, None, results)

    def release(self) -> None:
        if self.sealing:
            futures.wait([self.sealing])
        if self.lock_file:
            self.lock_file.close()

    def refuse_foreign_files(self, files: Row, has_run: bool) -> None:
        """Those that lie where the run would write, and that no run has written."""
        names = [] if has_run or "starts" in self.read_json("run.json") else list(FILES)
        if names:  # a look at the data may have left its description
            names += [name for name, content in files.items() if not self.holds_alike(name, content)]
        foreign = [self.path / name for name in dict.fromkeys(names) if (self.path / name).exists()]
        if self.best.exists() and self.best not in foreign and not has_run and "merit" not in self.best_metadata():
            foreign.append(self.best)
        refuse_if_any(list(map(str, foreign)), f"a run would replace these files. {ELSEWHERE}:")

    def holds_alike(self, name: str, content: Any) -> bool:
        return not content or isinstance(content, dict) and self.read_json(name).keys() == content.keys()

    def clear(self, files: Row) -> None:
        """Removes what an earlier run has written. What tells which run that was goes last, in case of a kill."""
        for name in *FILES[:-1], *files:
            (self.path / name).unlink(missing_ok=True)
        self.remove(".best-*", ".final-*")
        checkpoint.prune(self.checkpoints, newest=10**8, keep=0)
        for kept in checkpoint.newest_first(self.checkpoints):  # they hold other files too
            kept.rename(kept.with_name(f"replaced-{kept.name}-{time.time_ns()}"))
        (self.path / "results.json").unlink(missing_ok=True)
        write_whole(self.path / "run.json", as_json({"starts": []}))

    def remove(self, *patterns: str, spared: Collection[Path] = ()) -> None:
        for path in (each for pattern in patterns for each in self.checkpoints.glob(pattern) if each not in spared):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def results(self) -> Row | None:
        if not (path := self.path / "results.json").exists():
            return None
        results = self.read_json(path.name)
        if not {"format_version", "options", "steps"} <= results.keys():
            raise UserError(f"{path} is damaged or is not ours. Move it away, or choose another folder.")
        formats.require_known(results, path)
        return results

    def read_json(self, name: str) -> Row:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / name).read_bytes()))
        return {}

    def history(self, progress: Row) -> list[Row]:
        """The log as it was when the checkpoint was saved."""
        if progress["history"] is not None:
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
            shutil.rmtree(left_by_a_kill) if left_by_a_kill.is_dir() else left_by_a_kill.unlink()
        shutil.rmtree(self.held_back, ignore_errors=True)
        write_whole(self.log, "".join(json.dumps(row) + "\n" for row in history).encode())

    def record_start(self, start: Row) -> None:
        write_whole(self.path / "run.json", as_json({"starts": [*secrets.hidden(self.starts()), start]}))

    def starts(self) -> list[Row]:
        return self.read_json("run.json").get("starts", [])

    def append(self, rows: list[Row]) -> None:
        try:
            with self.log.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        except OSError as error:
            raise UserError(cannot_write(self.log, error)) from None

    def save(self, weights: dict[str, Tensor], rest: Row, progress: Row, keep: int, aside: Path | None = None) -> None:
        """Returns once the files are written. Syncing, checksums, renaming and pruning go on beside training."""
        self.wait()
        partial = aside or self.checkpoints / checkpoint.PARTIAL

        def seal() -> None:
            self.log.touch()
            sync(self.log)  # the checkpoint relies on its rows
            checkpoint.seal(partial)
            if not aside:
                checkpoint.publish(partial, progress["steps"])
                self.prune(progress["steps"], keep)

        try:
            checkpoint.write(partial, weights, rest, progress)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(cannot_write(self.checkpoints, error)) from None
        pool = futures.ThreadPoolExecutor(1)
        self.sealing = pool.submit(seal)
        pool.shutdown(wait=False)
        futures.wait([self.sealing], BRIEF_SECONDS)

    def failure(self) -> str | None:
        """Why the checkpoint in flight could not be sealed, if that is known by now."""
        if not (self.sealing and self.sealing.done() and (error := self.sealing.exception())):
            return None
        if not isinstance(error, OSError):
            raise error
        self.remove(checkpoint.PARTIAL)
        return cannot_write(self.checkpoints, error)

    def wait(self) -> None:
        futures.wait([self.sealing] if self.sealing else [])
        if failure := self.failure():
            raise UserError(failure)

    def prune(self, newest: int, keep: int) -> None:
        """A finished result keeps its checkpoint for as long as it stands."""
        checkpoint.prune(self.checkpoints, newest, keep, spared=self.read_json("results.json").get("steps"))

    def tidy(self, step: int, keep: int) -> None:
        """Once the results are written."""
        if (self.held_back / checkpoint.MANIFEST).exists():
            checkpoint.publish(self.held_back, step)
        self.prune(step, keep)
        self.unfinished.unlink(missing_ok=True)
        self.remove(".best-*", ".final-*", spared=[self.final(step)])

    def final(self, step: int) -> Path:
        """What the script held at its end, where no checkpoint has that. Only a finished run is restored from it."""
        return formats.final_state_folders(self.checkpoints, step)[0]

    def final_state(self, step: int) -> Path | None:
        """The checkpoint that has what the finished run's script held."""
        for folder in *formats.final_state_folders(self.checkpoints, step), self.checkpoints / f"step-{step:08d}":
            with contextlib.suppress(*checkpoint.DAMAGE):
                if checkpoint.verified_progress(folder)["steps"] == step:
                    return folder
        return None

    def save_best(self, weights: dict[str, Tensor], step: int, merit: float, needed: Collection[int | None]) -> None:
        """Earlier best weights are set aside for as long as a checkpoint or a result `needs` them."""
        if self.best.exists() and "merit" not in self.best_metadata():
            self.set_aside(self.best)
        metadata = {
            "step": str(step),
            "merit": repr(merit),
            "fingerprint": str(weights_fingerprint(weights)),
        }
        with writing(self.best) as file:
            checkpoint.save_weights(weights, file, metadata)
            if (earlier := int(self.best_metadata().get("step", -1))) in needed:
                self.checkpoints.mkdir(exist_ok=True)
                self.best.rename(self.checkpoints / f".best-{earlier}")
        self.remove(".best-*", spared=[self.checkpoints / f".best-{each}" for each in needed])

    def return_to_best(self, step: int | None, is_final: bool = False) -> None:
        """best.safetensors may be from a later step than the checkpoint or the result that the run goes on from."""
        found = int(self.best_metadata().get("step", -1))
        if (wanted := self.checkpoints / f".best-{step}").exists() and found != step:
            if self.best.exists():
                self.best.rename(self.checkpoints / f".best-{found}")
            wanted.rename(self.best)
        elif step is None and found >= 0 and not is_final:
            self.checkpoints.mkdir(exist_ok=True)
            self.best.rename(self.checkpoints / f".best-{found}")
        elif step is not None and found < 0:
            warn(f"{self.best} (step {step}) is lost. Only better weights will take its place.")

    def best_metadata(self) -> dict[str, str]:
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(self.best, "pt") as best:
            return best.metadata() or {}
        return {}

    def has_own_weights(self, crc32: int | None) -> bool:
        """Whether model.safetensors is the file that the run wrote. Without a checksum, whether it can be read."""
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(self.weights, "pt"):
            return crc32 in (None, checksum(self.weights.open("rb")))
        return False

    def set_aside(self, path: Path) -> None:
        copy = path.rename(self.path / f"replaced-{checksum(path.open('rb')):08x}{path.suffix}")
        warn(f"{path} was not known to be the file that this run wrote, so it is kept as {copy}.")

    def describe(self, record: Row, card: Row, files: Row) -> None:
        """What prediction needs beside the weights."""
        write_whole(self.path / "model.json", as_json({name: record[name] for name in CARD if name in record} | card))
        for name, content in files.items():
            if content:
                write_whole(self.path / name, as_json(content))

    def write_weights(self, weights: dict[str, Tensor], results: Row, card: Row, files: Row) -> None:
        """It notes their checksum in `results`, and takes back a results.json that reports on others."""
        stored = self.read_json("results.json")
        if (self.path / "results.json").exists() and "format_version" not in stored:
            self.set_aside(self.path / "results.json")
        known = [each.get("weights", {}).get("crc32") for each in (stored, self.read_json("model.json"))]
        with writing(self.weights) as file:
            checkpoint.save_weights(weights, file)
            new = checksum(file.open("rb"))
            results["weights"] = {"step": results["steps"], "crc32": new}
            if self.weights.exists() and checksum(self.weights.open("rb")) not in (*known, new):
                self.set_aside(self.weights)
            if new != known[0]:
                (self.path / "results.json").unlink(missing_ok=True)
        self.describe(results, card, files)

    def write_report(self, png: bytes, replaces_ours: bool) -> None:
        path = self.path / "report.png"
        if path.exists() and not (replaces_ours or b"ddp-recipes" in path.read_bytes()):
            self.set_aside(path)
        write_whole(path, png)

    def write_results(self, results: Row) -> None:
        """results.json says that the files beside it are complete, and are what it reports on."""
        write_whole(self.path / "results.json", as_json(results))
