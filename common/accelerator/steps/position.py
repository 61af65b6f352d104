"""Where a run stands, and how far it is to go."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field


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


@dataclass(frozen=True)
class Length:
    epochs: Sequence[int]  # the numbers that the script sees
    max_updates: int | None
    batches_per_epoch: int
    accumulation: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.accumulation)

    @property
    def updates(self) -> int:
        """At most: a script may skip batches, or accumulate by hand."""
        by_epochs = len(self.epochs) * self.steps_per_epoch
        return min(by_epochs, self.max_updates or by_epochs)

    def is_last_step(self, position: Position) -> bool:
        return position.updates == self.max_updates

    def has_epoch_at(self, position: Position) -> bool:
        is_between_epochs = not position.batches_in_epoch
        return position.epochs < len(self.epochs) and not (is_between_epochs and self.is_last_step(position))

    def epoch_number(self, position: Position) -> int:
        """Of the latest epoch that has begun."""
        begun = position.epochs + bool(position.batches_in_epoch)
        return self.epochs[min(begun, len(self.epochs)) - 1] if begun else 0
