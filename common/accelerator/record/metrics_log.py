"""The record of a run: losses, learning rates, scores and time."""

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError

UNTIMED_STEPS = 3  # after each start: they allocate, tune and compile
VALIDATION = ("validation", "val", "valid", "dev", "eval", "evaluation")

Row = dict[str, Any]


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
    overflows: int = 0  # steps in a row whose loss was not finite
    intervals: dict[str, Row] = field(default_factory=dict)  # by split, for its latest scores

    def add_values(self, step: int, values: dict[str, float], most_overflows: int) -> None:
        loss = values["loss"]
        self.overflows = 0 if math.isfinite(loss) else self.overflows + 1
        if self.overflows > most_overflows:
            raise UserError(
                f"the loss is {loss} at step {step}: NaN or infinite. The last good checkpoint stands. "
                "Look for NaN in the data, or start a new run with a lower learning rate."
            )
        if self.overflows:
            return
        self.unlogged_losses.append(loss)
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


def plain(value: Any) -> Any:
    """As JSON holds it, which has no NaN. What is no number, text or collection of those becomes None."""
    text = json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else None, skipkeys=True)
    return json.loads(text, parse_constant=lambda _: None)


def tracker_values(row: Row) -> dict[str, float]:
    return with_split(
        {name: value for name, value in row.items() if isinstance(value, float)}, row.get("split", "train")
    )


def with_split(values: Row, split: str) -> Row:
    """As a tracker names them."""
    return values if split == "scores" else {f"{split}/{name}": value for name, value in values.items()}
