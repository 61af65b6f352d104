"""The record of a run: losses, scores and time. Every process keeps it; the first also writes it out."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError

UNTIMED_STEPS = 3  # after each start: they allocate, tune and compile
RESERVED = ("step", "epoch", "lr", "split")


@dataclass
class Journal:
    """Plain data, so that a continued run logs what an unbroken one would. A checkpoint stores all but the rows."""

    rows: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    unlogged_losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    samples: int = 0
    timed_seconds: float = 0.0
    timed_samples: int = 0
    unlogged_values: dict[str, list[float]] = field(default_factory=dict)  # named beside the loss
    best: dict[str, float] | None = None  # step and merit

    def add_loss(self, step: int, loss: float) -> None:
        require_finite(loss, step)
        self.unlogged_losses.append(loss)

    def log_losses(self, step: int, epoch: int, rate: float) -> None:
        loss = sum(self.unlogged_losses) / len(self.unlogged_losses)
        named = {name: _or_none(sum(values) / len(values)) for name, values in self.unlogged_values.items()}
        self.rows.append({"step": step, "epoch": epoch, "loss": loss, "lr": rate, **named})
        self.unlogged_losses, self.unlogged_values = [], {}

    def add_time(self, seconds: float, samples: int, steps_since_start: int) -> None:
        self.seconds += seconds
        self.samples += samples
        if steps_since_start > UNTIMED_STEPS:
            self.timed_seconds += seconds
            self.timed_samples += samples

    @property
    def samples_per_second(self) -> float:
        return self.timed_samples / self.timed_seconds if self.timed_samples else self.samples / (self.seconds or 1)


class _StepLog:
    """The losses since the last meeting. They stay on the device until then, so that no step waits for it."""

    def __init__(self, accumulation: int, dtype: torch.dtype) -> None:
        self.accumulation, self.dtype = accumulation, dtype
        self.values: dict[tuple[int, str], list[tuple[Tensor, float]]] = {}
        self.rates: dict[int, float] = {}

    def add(self, step: int, weight: float, values: dict[str, Any]) -> None:
        for name, value in values.items():
            value = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value))
            if name in RESERVED or value.numel() != 1:
                raise UserError(f"end_batch takes single numbers, under other names than {RESERVED}: see {name}.")
            self.values.setdefault((step, name), []).append((value, weight))

    def means(self) -> list[float]:
        """Over this process's passes, for each step and name."""
        if not (passes := list(self.values.values())):
            return []
        entries = [entry for each in passes for entry in each]
        device = entries[0][0].device
        flat = torch.cat([value.to(device).view(1) for value, _ in entries]).to("cpu", self.dtype)
        weights = torch.tensor(
            [w if len(each) == self.accumulation else 1 for each in passes for _, w in each], dtype=self.dtype
        )
        weighted = torch.where(weights > 0, flat * weights, 0)
        return (
            weighted.tolist()
            if self.accumulation == 1
            else [x.mean().item() for x in weighted.split(list(map(len, passes)))]
        )

    def close(self, means: list[float], journal: Journal, epoch: int, epoch_end: int, log_every: int) -> float:
        """Moves all processes' `means` into the journal, and returns the mean loss."""
        if self.dtype == torch.float64:  # hides the order in which the processes were added
            means = torch.tensor(means, dtype=torch.float32).tolist()
        by_step: dict[int, dict[str, float]] = {}
        for (step, name), mean in zip(self.values, means):
            by_step.setdefault(step, {})[name] = mean
        total = sum(values["loss"] for values in by_step.values())
        for step, values in by_step.items():
            journal.add_loss(step, values.pop("loss"))
            for name, value in values.items():
                journal.unlogged_values.setdefault(name, []).append(value)
            if step % log_every == 0 or step == epoch_end:
                journal.log_losses(step, epoch, self.rates[step])
        self.values, self.rates = {}, {}
        return total / len(by_step)


def _or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise UserError(f"the loss is {loss} at step {step}: NaN or infinite. Start a new run with a lower --lr.")


def tracker_values(row: dict[str, Any]) -> dict[str, float]:
    split = row.get("split", "train")
    numbers = {name: value for name, value in row.items() if isinstance(value, float)}
    return {f"{split}/{name}": value for name, value in numbers.items()}
