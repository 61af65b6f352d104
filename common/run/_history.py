"""The record of a run: losses, scores and time. Every process keeps it; the first also writes it out."""

import math
from dataclasses import dataclass, field
from typing import Any

from common.errors import UserError

UNTIMED_STEPS = 3  # after each start: they allocate, tune and compile


@dataclass
class Journal:
    """Plain data that a checkpoint stores, so that a continued run logs what an unbroken one would."""

    rows: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    unlogged_losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    samples: int = 0
    timed_seconds: float = 0.0
    timed_samples: int = 0

    def add_loss(self, step: int, loss: float) -> None:
        require_finite(loss, step)
        self.unlogged_losses.append(loss)

    def log_losses(self, step: int, epoch: int, rate: float) -> None:
        loss = sum(self.unlogged_losses) / len(self.unlogged_losses)
        self.rows.append({"step": step, "epoch": epoch, "loss": loss, "lr": rate})
        self.unlogged_losses = []

    def add_time(self, seconds: float, samples: int, steps_since_start: int) -> None:
        self.seconds += seconds
        self.samples += samples
        if steps_since_start > UNTIMED_STEPS:
            self.timed_seconds += seconds
            self.timed_samples += samples

    @property
    def samples_per_second(self) -> float:
        return self.timed_samples / self.timed_seconds if self.timed_samples else self.samples / self.seconds


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise UserError(f"the loss is {loss} at step {step}: NaN or infinite. Start a new run with a lower --lr.")


def tracker_values(row: dict[str, Any]) -> dict[str, float]:
    split = row.get("split", "train")
    numbers = {name: value for name, value in row.items() if isinstance(value, float)}
    return {f"{split}/{name}": value for name, value in numbers.items()}
