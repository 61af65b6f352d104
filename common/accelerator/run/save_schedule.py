"""When to save: every few updates, epochs or minutes, after the last epoch, and when a stop is asked for."""

import time
from dataclasses import dataclass, field

from ..settings import Arguments
from ..steps.position import Length, Position


@dataclass
class SaveSchedule:
    """A request waits for the next place where a checkpoint can be taken."""

    settings: Arguments
    length: Length
    saved_updates: int
    saved_epochs: int
    saved_at: float = field(default_factory=time.monotonic)
    requested: bool = False
    is_postponed: bool = False  # until the epoch's end

    @property
    def age(self) -> float:
        return time.monotonic() - self.saved_at

    def note_step(self, position: Position) -> None:
        if self.settings.save_every and position.updates % self.settings.save_every == 0:
            self.requested = True

    def note_sync(self, age_on_rank_0: float, stopping: bool) -> None:
        if stopping or age_on_rank_0 > 60 * self.settings.save_every_minutes:
            self.requested = True

    def postpone(self) -> None:
        self.requested = False
        self.is_postponed = True

    def note_epoch(self, position: Position) -> None:
        self.requested |= self.is_postponed
        self.is_postponed = False
        if position.epochs % self.settings.save_every_epochs == 0 or not self.length.has_epoch_at(position):
            self.requested = True

    def take_request(self, position: Position) -> bool:
        """Checkpoints are named by their step, so a step is saved only once."""
        due = self.requested and position.updates != self.saved_updates
        self.requested = False
        return due

    def note_saved(self, position: Position) -> None:
        self.saved_updates = position.updates
        self.saved_epochs = position.epochs
        self.saved_at = time.monotonic()

    def holds(self, position: Position) -> bool:
        """Whether the newest checkpoint is from this very place between two epochs."""
        same_place = (self.saved_updates, self.saved_epochs) == (position.updates, position.epochs)
        return same_place and not position.batches_in_epoch
