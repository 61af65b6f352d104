"""The record of a run: losses, rates, scores and time."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

UNTIMED_STEPS = 3  # after each start: they allocate, tune and compile
RESERVED = ("step", "epoch", "lr", "split")

Row = dict[str, Any]
Key = tuple[int, str]  # a step, and the name of a loss


@dataclass
class Journal:
    """Plain data, so that a continued run logs what an unbroken one would. A checkpoint stores all but the rows."""

    rows: list[Row] = field(default_factory=list)  # the lines of metrics.jsonl
    unlogged_losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    samples: int = 0
    timed_seconds: float = 0.0
    timed_samples: int = 0
    unlogged_values: dict[str, list[float]] = field(default_factory=dict)  # named beside the loss
    best: dict[str, Any] | None = None  # step, merit, and what it goes by
    rates: list[float] = field(default_factory=list)  # of the latest step

    def add_loss(self, step: int, loss: float) -> None:
        require_finite(loss, step)
        self.unlogged_losses.append(loss)

    def add_values(self, step: int, values: dict[str, float]) -> None:
        self.add_loss(step, values["loss"])
        for name in (name for name in values if name != "loss"):
            self.unlogged_values.setdefault(name, []).append(values[name])

    def take_row(self, step: int, epoch: int) -> Row:
        """The means since the last row."""
        row: Row = {"step": step, "epoch": epoch, "loss": sum(self.unlogged_losses) / len(self.unlogged_losses)}
        row |= {"lr": self.rates[0]} if self.rates else {}
        row |= {f"lr_{number}": rate for number, rate in enumerate(self.rates, 1) if rate != self.rates[0]}
        row |= {name: plain(sum(values) / len(values)) for name, values in self.unlogged_values.items()}
        self.unlogged_losses, self.unlogged_values = [], {}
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

    def scores(self, split: str, step: int | None = None) -> Row:
        """The latest value under each name."""
        rows = [row for row in self.rows if row.get("split") == split and step in (None, row["step"])]
        return {name: value for row in rows for name, value in row.items() if name not in ("step", "epoch", "split")}


class Losses:
    """Each pass's part of each step's losses. They stay on the device until a check-in, so no step waits for it."""

    def __init__(self) -> None:
        self.parts: list[tuple[Key, Tensor, float]] = []
        self.divisors: dict[Key, float] = {}

    def add(self, key: Key, value: Tensor, weight: float) -> None:
        if weight:
            self.parts.append((key, value.detach(), weight))

    def forget(self, step: int) -> None:
        self.parts = [part for part in self.parts if part[0][0] != step]

    def take(self) -> list[tuple[Key, float]]:
        values = [value.to(self.parts[0][1].device).reshape(()) for _, value, _ in self.parts]
        numbers = torch.stack(values).tolist() if values else []
        taken = [(key, x * weight / self.divisors.get(key, 1)) for (key, _, weight), x in zip(self.parts, numbers)]
        self.parts, self.divisors = [], {}
        return taken


def add_up(parts: list[tuple[Key, float]]) -> dict[int, dict[str, float]]:
    """By step and name. Sorted first, so that it does not matter which process had which pass."""
    totals: dict[int, dict[str, float]] = defaultdict(lambda: {"loss": 0.0})
    for (step, name), value in sorted(parts):
        totals[step][name] = totals[step].get(name, 0.0) + value
    return totals


def plain(value: Any) -> Any:
    """As JSON holds it, which has no NaN. What is no number, text or collection of those becomes None."""
    text = json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else None, skipkeys=True)
    return json.loads(text, parse_constant=lambda _: None)


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise UserError(
            f"the loss is {loss} at step {step}: NaN or infinite. The last good checkpoint stands. "
            "Look for NaN in the data, or start a new run with a lower rate."
        )


def tracker_values(row: Row) -> dict[str, float]:
    prefix = {"scores": ""}.get(split := row.get("split", "train"), f"{split}/")
    return {prefix + name: value for name, value in row.items() if isinstance(value, float)}
