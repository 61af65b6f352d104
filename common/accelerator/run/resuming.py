"""Taking a run to where its folder left off.

A checkpoint from within an epoch already has the effects of that epoch's opening code, which the resumed script runs
again. So what that code logs is dropped, and if it has changed any state, the checkpoint is restored once more.
"""

import collections
from collections.abc import Callable
from pathlib import Path

from torch.optim.lr_scheduler import LambdaLR

from .. import formats
from ..errors import UserError, warn
from ..processes.exchange import exchange
from ..processes.group import on_main
from ..record.metrics_log import Row
from ..record.recorder import Recorder
from ..saving.state import TrainingState, load_weights
from .prepared import Prepared


class MidEpochResume:
    """Made once the checkpoint is restored, before the epoch's opening code runs again."""

    def __init__(self, prepared: Prepared, state: TrainingState, restore_checkpoint: Callable[[], None]) -> None:
        self.prepared = prepared
        self.state = state
        self.restore_checkpoint = restore_checkpoint
        self.readings = prepared.position.readings
        self.digest = state.digest()
        self.restorations = 0
        for optimizer, groups in zip(state.optimizers, prepared.position.groups_at_opening):
            if len(optimizer.param_groups) > groups:  # the opening code may add them again
                del optimizer.param_groups[groups:]
                optimizer.state.clear()

    def restore(self) -> None:
        """Before each loop that may be the training loop: whatever came before it was opening code."""
        if any(exchange(self.digest != self.state.digest())):
            self.restore_checkpoint()
        self.prepared.position.readings = self.readings
        self.prepared.pending.forget_rows()
        self.restorations += 1


def resume(prepared: Prepared, state: TrainingState, record: Recorder) -> MidEpochResume | None:
    checkpoint, progress, _ = record.earlier
    if not (checkpoint and progress):
        return None
    stretched = progress.get("schedule_steps") != record.metadata["schedule_steps"] or formats.lacks_scheduler(progress)

    def restore_checkpoint() -> None:
        state.restore(checkpoint, progress)
        if stretched:
            stretch_schedules(state)

    restore_checkpoint()
    sampled = len(prepared.position.samplings)
    vars(prepared.position).update(progress["position"])
    replay_samplers(prepared, sampled)
    if unsaved := progress.get("unsaved"):
        warn(
            f"these variables had changed, and a resume does not restore them: {', '.join(unsaved)}. Count steps with "
            "accelerator.updates, and hand other state to accelerator.register_for_checkpointing, as in a dict."
        )
    return MidEpochResume(prepared, state, restore_checkpoint) if prepared.position.batches_in_epoch else None


def stretch_schedules(state: TrainingState) -> None:
    """A LambdaLR is a function of the step, so it can follow a new length from the very next step."""
    for scheduler in state.schedulers():
        groups = scheduler.optimizer.param_groups
        if isinstance(scheduler, LambdaLR) and [group["lr"] for group in groups] == scheduler.get_last_lr():
            scheduler.last_epoch -= 1
            scheduler._step_count = 0  # private: or torch warns that no optimizer has stepped yet
            scheduler.step()
            scheduler._step_count = scheduler.last_epoch + 1


def replay_samplers(prepared: Prepared, done: int) -> None:
    """Drawing the earlier orders again brings any sampler to its state, wherever it keeps that."""
    position = prepared.position
    if position.batches_in_epoch:
        del position.samplings[position.samplings_at_opening :]
    for number, *place in position.samplings[done:]:
        if number < len(prepared.loaders):
            loader = prepared.loaders[number]
            if len(place) == 2:  # a training loop's: the seed, and the epoch from 1
                loader.set_epoch(place[1] - 1)
            collections.deque(loader.batches(tuple(place)), maxlen=0)


def restore_finished(state: TrainingState, record: Recorder, results: Row) -> bool:
    """Gives the script all that it held, but for its optimizers' moments. Returns whether the weights are on disk."""
    folder = record.folder
    whole = on_main(lambda: folder.has_own_weights(results) and bool(folder.read_json("model.json")))
    found: tuple[Path, Row] | None = on_main(lambda: folder.final_state(record.earlier))
    if found:
        state.restore(*found, with_moments=False)
    elif not whole:
        raise UserError(f"{folder.weights} is missing or has changed, and no whole checkpoint holds its step.")
    elif others := ", ".join(state.others):
        warn(f"{folder.path} has no checkpoint of its last step, so the script gets its weights, but not [{others}].")
    if whole:
        load_weights(state.scored, folder.weights)
    else:
        warn(f"the final weights in {folder.path} are missing or have changed, and will be written again.")
    on_main(lambda: folder.best_step(results.get("best_step")))
    return whole
