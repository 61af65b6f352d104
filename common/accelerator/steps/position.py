"""Where a run stands, and how far it is to go."""

import itertools
import math
import sys
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field

MOST_DRAWN_AHEAD = 100_000  # epochs; an iterator that has more is taken to be endless
ENDLESS = sys.maxsize


@dataclass
class Position:
    """A checkpoint stores these under their names."""

    updates: int = 0
    batches: int = 0
    epochs: int = 0  # that are over, with the code after their batches
    batches_in_epoch: int = 0
    readings: int = 0  # evaluation loops since the last update
    groups_at_opening: list[int] = field(default_factory=list)  # how many each optimizer had as the epoch opened
    # The number of the loader and the place of each loop over a sampler that has state of its own.
    samplings: list[list[int]] = field(default_factory=list)
    samplings_at_opening: int = 0
    last_drawn: dict[str, int] = field(default_factory=dict)  # by such a loop, if it was not drawn to its end
    loss_units: list[float] = field(default_factory=list)  # under fp16, for each call of `backward` in a step


class EpochNumbers:
    """Those that the script sees. There may be too many to list."""

    def __init__(self, epochs: int | Iterable[int]) -> None:
        numbers = range(epochs) if isinstance(epochs, int) else epochs
        self.rest = iter(numbers)
        self.drawn: list[int] = []
        if isinstance(numbers, Sized):
            self.count = len(numbers[:ENDLESS] if isinstance(numbers, range) else numbers)
        else:
            self.drawn += itertools.islice(self.rest, MOST_DRAWN_AHEAD)
            self.count = len(self.drawn) if len(self.drawn) < MOST_DRAWN_AHEAD else ENDLESS

    def __getitem__(self, index: int) -> int:
        self.drawn += itertools.islice(self.rest, max(0, index + 1 - len(self.drawn)))
        return self.drawn[index]

    def has(self, index: int) -> bool:
        try:
            self[index]
        except IndexError:
            return False
        return True


@dataclass(frozen=True)
class Length:
    epochs: EpochNumbers
    max_updates: int | None
    batches_per_epoch: int
    accumulation: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.accumulation)

    @property
    def updates(self) -> int:
        """At most: a script may skip batches, or accumulate by hand."""
        by_epochs = self.epochs.count * self.steps_per_epoch
        return min(by_epochs, self.max_updates or by_epochs)

    def is_last_step(self, position: Position) -> bool:
        return position.updates == self.max_updates

    def has_epoch_at(self, position: Position) -> bool:
        is_between_epochs = not position.batches_in_epoch
        return not (is_between_epochs and self.is_last_step(position)) and self.epochs.has(position.epochs)

    def epoch_number(self, position: Position) -> int:
        """Of the latest epoch that has begun."""
        begun = position.epochs + bool(position.batches_in_epoch)
        return self.epochs[min(begun, self.epochs.count) - 1] if begun else 0
