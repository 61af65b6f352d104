"""best.safetensors. Only the main process acts, so a script may log on that one alone."""

import collections
from typing import Any

from torch import nn

from ..errors import warn
from .folder import RunFolder
from .metrics_log import VALIDATION, MetricsLog, Row


class BestWeights:
    """They go by a score that is logged for the validation split or, until there is one, without a split."""

    def __init__(self, criterion: str | None, model: nn.Module, folder: RunFolder, log: MetricsLog) -> None:
        self.criterion = criterion
        self.model = model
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
            self.folder.save_best(self.model.state_dict(), step, merit, [self.of_result, *self.of_checkpoints])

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
