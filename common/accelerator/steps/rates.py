"""A step has one learning rate. One that follows the loop's own count runs ahead, since that counts micro-batches."""

from typing import Any

from ..batches.micro_batches import MicroBatch
from ..errors import UserError
from ..saving.state import TrainingState


class RateCheck:
    """Each micro-batch's rates are those as it calls `step`, or else as its body ends."""

    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.micro_batch: MicroBatch | None = None  # until its rates are compared
        self.at_start: list[Any] = []
        self.of_first: list[Any] = []
        self.first_has_set_them = False

    def rates(self) -> list[Any]:
        """With the place of each unprepared scheduler, which may change a rate only now and then."""
        groups = (group for optimizer in self.state.optimizers for group in optimizer.param_groups)
        return [[float(group.get("lr") or 0) for group in groups], [each.last_epoch for each in self.state.unprepared]]

    def begin(self, micro_batch: MicroBatch) -> None:
        self.micro_batch = micro_batch if micro_batch.per_process > 1 else None
        if self.micro_batch:
            self.at_start = self.rates()

    def compare(self) -> None:
        if not (micro_batch := self.micro_batch):
            return
        self.micro_batch = None
        rates = self.rates()
        if micro_batch.first:
            self.of_first = rates
            self.first_has_set_them = rates != self.at_start
        is_set_once = micro_batch.last and self.at_start == self.of_first and not self.first_has_set_them
        if rates != self.of_first and not is_set_once:
            raise UserError(
                "the learning rate changes between the micro-batches of a step, so its schedule runs ahead. Pass a "
                "scheduler to accelerator.prepare. Set a rate of your own from accelerator.updates, and not from a "
                "count of the loop: that counts micro-batches."
            )
