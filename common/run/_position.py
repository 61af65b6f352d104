"""Where a run stands, and where it ends."""

import math
from dataclasses import dataclass


@dataclass
class Position:
    steps_per_epoch: int
    schedule_steps: int  # what a schedule spans; --max-steps may end the run sooner
    last_step: int
    first_step: int  # of this start
    step: int  # updates done
    epoch: int = 0

    @classmethod
    def plan(
        cls, steps_per_epoch: int, epochs: int, max_steps: int | None, epochs_given: bool, done: int
    ) -> "Position":
        schedule_steps = epochs * steps_per_epoch
        if max_steps and not epochs_given:
            schedule_steps = max(schedule_steps, max_steps)
        return cls(steps_per_epoch, schedule_steps, min(schedule_steps, max_steps or schedule_steps), done, done)

    def remaining_epochs(self) -> range:
        """A checkpoint precedes its step's evaluation, so one from an epoch's end re-enters that epoch."""
        first, last = (math.ceil(step / self.steps_per_epoch) for step in (self.step, self.last_step))
        return range(max(1, first), last + 1)

    @property
    def epoch_end(self) -> int:
        return min(self.epoch * self.steps_per_epoch, self.last_step)

    def save_due(self, every_epochs: int, every_steps: int | None) -> bool:
        return (
            self.step == self.last_step
            or (self.step == self.epoch_end and self.epoch % every_epochs == 0)
            or bool(every_steps and self.step % every_steps == 0)
        )
