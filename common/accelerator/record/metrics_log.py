"""The record of a run: losses, learning rates, scores and time."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError, warn_once

UNTIMED_STEPS = 3  # after each start: they allocate, tune and compile
MOST_OVERFLOWS = 20  # in a row; by then the loss scale has fallen below 1
RESULTS_KEYS = ("options", "steps", "seed", "script", "data", "device", "weights", "shape", "position", "intervals")
VALIDATION = ("validation", "val", "valid", "dev", "eval", "evaluation")
TIMING_NAME = re.compile(
    r"(^|[\W_])(\w*times?|timestamp|s|secs?|seconds|ms|minutes|hours|took|elapsed|duration|eta|speed"
    r"|throughput|[fist]ps|latency|mem|memory|[mg]i?b|rss|pid|rank)($|[\W_])",
    re.IGNORECASE,
)
GATHER = "Gather one value per sample with accelerator.gather_for_metrics, inside the loop, and log their mean."

Row = dict[str, Any]
Key = tuple[int, str]  # a step, and the name of a loss


@dataclass
class MetricsLog:
    """Plain data, so that a continued run logs what an unbroken one would. A checkpoint stores all but the rows."""

    rows: list[Row] = field(default_factory=list)  # the lines of metrics.jsonl
    unlogged_losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    samples: int = 0
    timed_seconds: float = 0.0
    timed_samples: int = 0
    unlogged_values: dict[str, list[float]] = field(default_factory=dict)  # named beside the loss
    best: dict[str, Any] | None = None  # step, merit, and what it goes by
    rates: list[float] = field(default_factory=list)  # learning rates of the latest step
    overflows: int = 0  # steps in a row that fp16's scaler has skipped
    intervals: dict[str, Row] = field(default_factory=dict)  # by split, for its latest scores

    def add_loss(self, step: int, loss: float) -> None:
        require_finite(loss, step)
        self.unlogged_losses.append(loss)

    def add_values(self, step: int, values: dict[str, float], scaler_skips: bool = False) -> None:
        self.overflows = 0 if math.isfinite(values["loss"]) else self.overflows + 1
        if scaler_skips and 0 < self.overflows <= MOST_OVERFLOWS:
            return
        self.add_loss(step, values["loss"])
        for name, value in values.items():
            if name != "loss":
                self.unlogged_values.setdefault(name, []).append(value)

    def take_row(self, step: int, epoch: int) -> Row:
        """The means since the last row."""
        row: Row = {"step": step, "epoch": epoch, "loss": sum(self.unlogged_losses) / len(self.unlogged_losses)}
        row |= {"lr": self.rates[0]} if self.rates else {}
        row |= {f"lr_{number}": rate for number, rate in enumerate(self.rates, 1) if rate != self.rates[0]}
        row |= {name: plain(sum(values) / len(values)) for name, values in self.unlogged_values.items()}
        self.unlogged_losses = []
        self.unlogged_values = {}
        return row

    def add_time(self, seconds: float, samples: int, steps_since_start: int) -> None:
        self.seconds += seconds
        self.samples += samples
        if steps_since_start > UNTIMED_STEPS:
            self.timed_seconds += seconds
            self.timed_samples += samples

    @property
    def samples_per_second(self) -> float:
        return self.timed_samples / self.timed_seconds if self.timed_samples else self.samples / (self.seconds or 1)

    def has_just_logged(self, row: Row) -> bool:
        """A resumed script may log again what it logged at the step of its checkpoint."""
        return row in itertools.takewhile(lambda each: each["step"] >= row["step"], reversed(self.rows))

    def scores(self, split: str, step: int | None = None) -> Row:
        """The latest value under each name."""
        rows = [row for row in self.rows if row.get("split") == split and step in (None, row["step"])]
        return {name: value for row in rows for name, value in row.items() if name not in ("step", "epoch", "split")}


class Scores(dict[str, Any]):
    """Values for `accelerator.log`, with 95% intervals by name, and `draw(figure, split)` for the report's panel."""

    def __init__(
        self, values: Row, intervals: Row | None = None, draw: Callable[[Any, str], None] | None = None
    ) -> None:
        super().__init__(values)
        self.intervals = intervals or {}
        self.draw = draw


class Logged(NamedTuple):
    row: Row
    of_own_batch: set[str]  # the names whose values may be those of this process's latest micro-batch
    is_unshared: bool  # it follows an evaluation of which the processes have told each other nothing


class PendingLogs:
    """What this process has to tell at the next sync, so that logging needs no collective.

    Each micro-batch's part of each loss stays on the device until then, so that no step waits for it.
    """

    def __init__(self) -> None:
        self.losses: list[tuple[Key, Tensor, Any]] = []  # with their weights
        self.latest_loss: Tensor | None = None
        self.doubts: list[Any] = []  # whether a loss's terms disagree
        self.divisors: dict[Key, Any] = {}
        self.rates: dict[int, dict[int, list[float]]] = {}  # by step and optimizer, as they were when it stepped
        self.rows: list[Logged] = []
        self.step = 0
        self.rows_of_step: set[str] = set()

    def add_row(self, logged: Logged) -> bool:
        """Returns whether it is new at its step: a loop's body may log the same in each micro-batch."""
        row = logged.row
        if row["step"] != self.step:
            self.step = row["step"]
            self.rows_of_step.clear()
        if repr(row) in self.rows_of_step:
            return False
        self.rows_of_step.add(repr(row))
        self.rows.append(logged)
        return True

    def forget_rows(self) -> None:
        self.rows.clear()
        self.rows_of_step.clear()

    def add_loss(self, step: int, name: str, value: Tensor, weight: float | Tensor) -> None:
        # A copy, since a model may return its loss in a CUDA graph's memory, which the next call takes back.
        self.latest_loss = value.detach().clone()
        self.losses.append(((step, name), self.latest_loss, weight))

    def forget_losses(self, step: int) -> None:
        self.losses = [loss for loss in self.losses if loss[0][0] != step]

    def take(self) -> tuple[list[tuple[Key, float]], list[Logged], bool]:
        keys = [key for key, _, _ in self.losses]
        values = on_host([value for _, value, _ in self.losses])
        weights = on_host([weight for _, _, weight in self.losses])
        divisors = on_host([self.divisors.get(key, 1) for key in keys])
        parts = [(key, x * weight / total) for key, x, weight, total in zip(keys, values, weights, divisors) if weight]
        rows = self.rows
        self.losses = []
        self.divisors = {}
        self.rows = []
        doubts = on_host(self.doubts)
        self.doubts = []
        return parts, rows, any(doubts)


def on_host(numbers: list[Any]) -> list[float]:
    """Reads all the tensors among them at once."""
    tensors = [each.reshape(()) for each in numbers if isinstance(each, Tensor)]
    if not tensors:
        return numbers
    read = iter(torch.stack([each.to(tensors[0].device) for each in tensors]).tolist())
    return [next(read) if isinstance(each, Tensor) else each for each in numbers]


def add_up(parts: list[tuple[Key, float]]) -> dict[int, dict[str, float]]:
    """By step and name. Sorted first, so that it does not matter which process had which micro-batch."""
    totals: dict[int, dict[str, float]] = defaultdict(lambda: {"loss": 0.0})
    for (step, name), value in sorted(parts):
        totals[step][name] = totals[step].get(name, 0.0) + value
    return totals


def merged(by_process: list[list[Logged]]) -> list[Row]:
    """The main process's rows, and those that only others have logged. Refuses a score of one process's samples."""
    groups: dict[Any, dict[int, list[Logged]]] = {}  # by step, split and names, and then by rank
    for rank, theirs in enumerate(by_process):
        for logged in theirs:
            row = logged.row
            groups.setdefault((row["step"], row["split"], *row), {}).setdefault(rank, []).append(logged)
    rows = []
    for rank, theirs in enumerate(by_process):
        for logged in theirs:
            row = logged.row
            group = groups[row["step"], row["split"], *row]
            if len(group) < len(by_process):
                refuse_unshared(logged)
            first = group[min(group)]
            if rank == min(group):
                rows.append(row)
            elif all(other_scores(row, each.row) for each in first):
                refuse_other_scores(other_scores(row, first[-1].row), logged)
    return rows


def other_scores(ours: Row, theirs: Row) -> list[str]:
    def is_alike(first: Any, second: Any) -> bool:
        are_floats = isinstance(first, float) and isinstance(second, float)
        return first == second or are_floats and math.isclose(first, second, rel_tol=1e-5)

    return [name for name in score_names(ours) if not is_alike(ours[name], theirs[name])]


def score_names(row: Row) -> list[str]:
    names = [name for name, value in row.items() if not isinstance(value, str) and not TIMING_NAME.search(name)]
    return [name for name in names if not re.fullmatch(r"(logged_)?step|epoch|lr|learning_rate", name)]


def refuse_other_scores(names: list[str], logged: Logged) -> None:
    if scores := [name for name in names if name not in logged.of_own_batch]:
        raise UserError(
            f"the logged '{scores[0]}' differs between the processes, so it is of each one's own samples. {GATHER} "
            "If it is no score, log it on the main process alone."
        )
    warn_once("what a step logs of its own batch is the main process's. The row of 'loss' is the whole batch's.")


def refuse_unshared(logged: Logged) -> None:
    if logged.is_unshared and (names := score_names(logged.row)):
        raise UserError(
            f"'{names[0]}' was logged after a loop over a prepared loader from which nothing was gathered, so it is "
            f"of one process's share of the samples. {GATHER}"
        )


def plain(value: Any) -> Any:
    """As JSON holds it, which has no NaN. What is no number, text or collection of those becomes None."""
    text = json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else None, skipkeys=True)
    return json.loads(text, parse_constant=lambda _: None)


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise UserError(
            f"the loss is {loss} at step {step}: NaN or infinite. The last good checkpoint stands. "
            "Look for NaN in the data, or start a new run with a lower learning rate."
        )


def tracker_values(row: Row) -> dict[str, float]:
    return with_split(
        {name: value for name, value in row.items() if isinstance(value, float)}, row.get("split", "train")
    )


def with_split(values: Row, split: str) -> Row:
    """As a tracker names them."""
    return values if split == "scores" else {f"{split}/{name}": value for name, value in values.items()}
