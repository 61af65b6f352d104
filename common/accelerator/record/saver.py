"""A run's checkpoints: the save that is in flight, and which earlier ones stay."""

import contextlib
import shutil
from concurrent import futures
from pathlib import Path

from torch import Tensor

from .. import formats
from ..errors import UserError
from ..files import cannot_write, read_json, remove_scratch, sync
from ..saving import checkpoint
from .folder import RunFolder
from .metrics_log import Row

BRIEF_SECONDS = 0.1  # a small checkpoint is whole by then, so that training has none in flight


class Saver:
    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.folder = folder
        self.root = folder.checkpoints
        self.keep = keep
        # From the step of max_updates, before the epoch has ended. Only a longer run may go on from it, after the end.
        self.at_max_updates = self.root / ".held-back"
        self.in_flight: list[futures.Future[None]] = []

    def save(self, weights: dict[str, Tensor], rest: Row, progress: Row, aside: Path | None = None) -> None:
        """Returns once the files are written. Syncing, checksums, renaming and pruning go on beside training."""
        self.wait()
        partial = aside or self.root / checkpoint.PARTIAL

        def seal() -> None:
            for file in self.folder.log, self.folder.own.record:  # the checkpoint relies on the log's rows
                with contextlib.suppress(FileNotFoundError):
                    sync(file)
            checkpoint.seal(partial)
            if not aside:
                checkpoint.publish(partial, progress["steps"])
                self.prune(progress["steps"])

        try:
            checkpoint.write(partial, weights, rest, progress)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(cannot_write(self.root, error)) from None
        pool = futures.ThreadPoolExecutor(1)
        self.in_flight = [pool.submit(seal)]
        pool.shutdown(wait=False)
        futures.wait(self.in_flight, BRIEF_SECONDS)

    def failure(self) -> str | None:
        """Why the checkpoint in flight could not be sealed, if that is known by now."""
        if not (error := next((each.exception() for each in self.in_flight if each.done()), None)):
            return None
        if not isinstance(error, OSError):
            raise error
        shutil.rmtree(self.root / checkpoint.PARTIAL, ignore_errors=True)
        return cannot_write(self.root, error)

    def wait(self) -> None:
        futures.wait(self.in_flight)
        if failure := self.failure():
            raise UserError(failure)

    def prune(self, newest: int) -> None:
        """A finished result keeps its checkpoint for as long as it stands."""
        checkpoint.prune(self.root, newest, self.keep, spared=read_json(self.folder.results_file).get("steps"))

    def tidy(self, step: int) -> None:
        """Once the results are written."""
        if (self.at_max_updates / checkpoint.MANIFEST).exists():
            checkpoint.publish(self.at_max_updates, step)
        self.prune(step)
        for file in filter(self.folder.own.owns, self.folder.path.glob("unfinished*.safetensors")):
            file.unlink()
        remove_scratch(self.root, r"\.(best(_\d+)?|final)-\d+", spared=[self.final(step)])

    def final(self, step: int) -> Path:
        """What the script held at its end, where no checkpoint has that. Only a finished run is restored from it."""
        return formats.final_state_folders(self.root, step)[0]

    def final_state(self, step: int, is_apart: bool | None) -> Path | None:
        """The checkpoint that has what the finished run's script held. If that was saved apart, no other has it."""
        folders = formats.final_state_folders(self.root, step)
        if not is_apart:
            folders.append(self.root / f"step-{step:08d}")
        for folder in folders:
            with contextlib.suppress(*checkpoint.DAMAGE):
                if checkpoint.verified_progress(folder)["steps"] == step:
                    return folder
        return None
