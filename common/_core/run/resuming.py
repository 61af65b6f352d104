"""Taking a run to where its folder left off.

A checkpoint from within an epoch already has the effects of that epoch's opening code, which the resumed script runs
again. So what that code logs is dropped, and if it has changed any state, the checkpoint is restored once more.
"""

import collections
from pathlib import Path

from accelerate.utils import gather_object

from ..batches.loader import Loader
from ..errors import UserError, warn
from ..processes.group import on_main
from ..record.journal import Row
from ..record.records import Records
from ..saving.state import TrainingState, load_weights
from ..settings import Position


class Reopening:
    """Made once the checkpoint is restored, and ended when the opening code has run."""

    def __init__(self, state: TrainingState, checkpoint: Path, position: Position) -> None:
        self.state, self.checkpoint, self.position, self.readings = state, checkpoint, position, position.readings
        self.digest: str | None = state.digest()
        for optimizer, groups in zip(state.optimizers, position.groups_at_opening):
            if len(optimizer.param_groups) > groups:  # the opening code may add them again
                del optimizer.param_groups[groups:]
                optimizer.state.clear()
                self.digest = None

    def end(self) -> None:
        if any(gather_object([self.digest is None or self.digest != self.state.digest()])):
            self.state.restore(self.checkpoint)
        self.position.readings = self.readings


def replay_samplers(loaders: list[Loader], position: Position, done: int) -> None:
    """Drawing the earlier orders again brings any sampler to its state, wherever it keeps that."""
    if position.batches_in_epoch:
        del position.samplings[position.samplings_at_opening :]
    for number, *place in position.samplings[done:]:
        if number < len(loaders):
            if len(place) == 2:  # the seed and an epoch
                loaders[number].set_epoch(place[1] - 1)
            collections.deque(loaders[number].batches(tuple(place)), maxlen=0)


def restore_finished(records: Records, state: TrainingState, results: Row) -> bool:
    """Gives the script its final weights, but not its optimizers. Returns whether the folder has those weights."""
    (checkpoint, progress, _), folder = records.earlier, records.folder
    whole = on_main(lambda: folder.has_own_weights(results) and bool(folder.read_json("model.json")))
    if checkpoint and progress and progress["steps"] == results["steps"]:
        state.restore(checkpoint, with_optimizers=False)
    elif not whole:
        raise UserError(f"{folder.weights} is missing or has changed, and no whole checkpoint holds its step.")
    if whole:
        load_weights(state.scored, folder.weights)
    else:
        warn(f"the final weights in {folder.path} are missing or have changed, and will be written again.")
    on_main(lambda: folder.best_step(results.get("best_step")))
    return whole
