"""What a process has to tell the others at the next sync, so that logging needs no collective."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Loss(NamedTuple):
    """One micro-batch's part of a loss. Its numbers stay on the device until the sync, so that no step waits."""

    step: int
    name: str
    share_of_sum: float | None  # if it is a sum: less than 1 for samples that stand in several places
    value: Any
    weight: Any
    divisor: Any


class Logged(NamedTuple):
    row: dict[str, Any]
    latest_loss: int  # its number among this process's
    own_samples: int | None  # of the micro-batch, if a step has logged it without evaluating


class LogBatch(NamedTuple):
    losses: dict[int, Loss]
    rows: list[Logged]
    terms_disagree: bool


class PendingLogs:
    def __init__(self) -> None:
        self.losses: dict[int, Loss] = {}
        self.latest_loss = 0
        self.disagreements: list[Any] = []  # for each loss, whether its terms need different weights
        self.rates: dict[int, dict[int, list[float]]] = {}  # by step and optimizer, as they were when it stepped
        self.rows: list[Logged] = []
        self.step = 0
        self.rows_of_step: set[str] = set()

    def add_row(self, logged: Logged) -> bool:
        """Returns whether it is new at its step. Each micro-batch's own row is, since it goes into a mean."""
        if logged.row["step"] != self.step:
            self.step = logged.row["step"]
            self.rows_of_step.clear()
        key = repr(logged.row if logged.own_samples is None else logged)
        if key in self.rows_of_step:
            return False
        self.rows_of_step.add(key)
        self.rows.append(logged)
        return True

    def forget_rows(self) -> None:
        self.rows.clear()
        self.rows_of_step.clear()

    def add_loss(self, loss: Loss) -> None:
        self.latest_loss += 1
        self.losses[self.latest_loss] = loss

    def forget_losses(self, step: int) -> None:
        self.losses = {number: loss for number, loss in self.losses.items() if loss.step != step}

    def take(self) -> LogBatch:
        numbers = iter(on_host([each for loss in self.losses.values() for each in loss[3:]]))
        losses = {
            number: loss._replace(value=next(numbers), weight=next(numbers), divisor=next(numbers))
            for number, loss in self.losses.items()
        }
        batch = LogBatch(losses, self.rows, any(on_host(self.disagreements)))
        self.losses = {}
        self.rows = []
        self.disagreements = []
        return batch


def on_host(numbers: list[Any]) -> list[float]:
    """Reads all the tensors among them at once."""
    tensors = [each.reshape(()) for each in numbers if isinstance(each, Tensor)]
    if not tensors:
        return numbers
    read = iter(torch.stack([each.to(tensors[0].device) for each in tensors]).tolist())
    return [next(read) if isinstance(each, Tensor) else each for each in numbers]


def add_up(losses: list[Loss]) -> dict[int, dict[str, float]]:
    """By step and name. Sorted first, so that it does not matter which process had which micro-batch."""
    divisors = {(each.step, each.name): each.divisor for each in losses}  # a step's last micro-batch knows it
    parts = [((each.step, each.name), each.value * each.weight) for each in losses if each.weight]
    totals: dict[int, dict[str, float]] = defaultdict(lambda: {"loss": 0.0})
    for (step, name), part in sorted(parts):
        totals[step][name] = totals[step].get(name, 0.0) + part / divisors[step, name]
    return totals
