"""best.safetensors. Only the main process acts, so a script may log on that one alone."""

import collections
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import warn
from ..files import remove_scratch
from ..saving import checkpoint
from ..saving.state import TrainingState, weights_fingerprint
from .folder import RunFolder, numbered
from .metrics_log import VALIDATION, MetricsLog, Row


class BestWeights:
    """They go by a score that is logged for the validation split or, until there is one, without a split."""

    def __init__(self, criterion: str | None, state: TrainingState, folder: RunFolder, log: MetricsLog) -> None:
        self.criterion = criterion
        self.state = state
        self.folder = folder
        self.log = log
        self.of_result: int | None = None  # the step of a finished result's best weights
        self.of_checkpoints: collections.deque[int | None] = collections.deque(maxlen=2)  # one may be in flight

    @property
    def step(self) -> int | None:
        return self.log.best["step"] if self.log.best else None

    def consider(self, row: Row) -> None:
        if row["split"] in ("scores", *VALIDATION) and (merit := self.merit(row)) is not None:
            self.keep_if_best(row["step"], merit, "scores" if row["split"] == "scores" else "validation")

    def merit(self, row: Row) -> Any:
        """Higher is better."""
        direction, _, name = (self.criterion or "").partition(":")
        if not isinstance(row.get(name), int | float):
            return None
        return row[name] if direction == "max" else -row[name]

    def keep_if_best(self, step: int, merit: float, split: str) -> None:
        best = self.log.best
        if best and best.get("split", split) != split:
            if split != "validation":
                return
            best = None
        if best and best.get("by") != self.criterion and not self.agrees_with_log(best):
            warn(f"the best weights went by another score until step {step:,}, so they are picked afresh.")
            best = None
        if not best or merit > best["merit"]:
            self.log.best = {"step": step, "merit": merit, "by": self.criterion, "split": split}
            self.save(step, merit)

    def files(self) -> list["BestFile"]:
        models = self.state.kept_models()
        return [BestFile(self.folder, numbered(self.folder.best, number), each) for number, each in enumerate(models)]

    def save(self, step: int, merit: float) -> None:
        for file in self.files():
            file.save(step, merit, needed=[self.of_result, *self.of_checkpoints])

    def return_to(self, step: int | None, is_final: bool = False) -> None:
        for file in self.files():
            file.return_to(step, is_final)

    def step_on_disk(self) -> int:
        return self.files()[0].step_on_disk()

    def agrees_with_log(self, best: Row) -> bool:
        """A run may have picked by the same score without naming it."""
        return any(row["step"] == best["step"] and self.merit(row) == best["merit"] for row in self.log.rows)

    def recover_from_log(self) -> None:
        """Where the checkpoint has no note of the best weights, though validation scores were logged."""
        merits = [(self.merit(row), -row["step"]) for row in self.log.rows if row.get("split") == "validation"]
        if not self.log.best and (merits := [each for each in merits if each[0] is not None]):
            merit, step = max(merits)
            if self.folder.best.exists():
                self.log.best = {"step": -step, "merit": merit, "by": self.criterion}


@dataclass
class BestFile:
    """One model's."""

    folder: RunFolder
    path: Path
    model: nn.Module

    def save(self, step: int, merit: float, needed: list[int | None]) -> None:
        """Earlier best weights are parked for as long as a checkpoint or a result needs them."""
        weights = self.model.state_dict()
        metadata = {"step": str(step), "merit": repr(merit), "fingerprint": str(weights_fingerprint(weights))}
        with self.folder.own.writing(self.path) as file:
            checkpoint.save_weights(weights, file, metadata)
            if self.step_on_disk() in needed:
                self.park()
        remove_scratch(self.folder.checkpoints, rf"\.{self.path.stem}-\d+", spared=list(map(self.parked, needed)))

    def return_to(self, step: int | None, is_final: bool) -> None:
        """The file may be from a later step than the checkpoint or the result that the run goes on from."""
        found = self.step_on_disk()
        if self.parked(step).exists() and found != step:
            self.park()
            self.parked(step).rename(self.path)
        elif step is None and found >= 0 and not is_final:
            self.park()
        elif step is not None and found < 0:
            warn(f"{self.path} (step {step}) is lost. Only better weights will take its place.")

    def step_on_disk(self) -> int:
        step = (checkpoint.weights_metadata(self.path) or {}).get("step", "")
        return int(step) if step.isdecimal() else -1

    def parked(self, step: int | None) -> Path:
        return self.folder.checkpoints / f".{self.path.stem}-{step}"

    def park(self) -> None:
        self.folder.own.make_way(self.path)
        if self.path.exists():
            self.folder.checkpoints.mkdir(exist_ok=True)
            self.path.rename(self.parked(self.step_on_disk()))
