"""Taking a run to where its folder left off.

Code between `for epoch` and `for batch` runs again when a run resumes within an epoch. The checkpoint has its effects
already. So what that code logs is dropped, and if it has changed any state, the checkpoint is loaded once more.
"""

import math
from collections.abc import Callable

from torch.optim.lr_scheduler import LambdaLR

from .. import formats
from ..batches.loader import draw_until
from ..errors import UserError, warn
from ..files import read_json
from ..processes.exchange import exchange
from ..processes.group import from_main, on_main
from ..record.metrics_log import Row
from ..record.recorder import Recorder
from ..saving.state import TrainingState, load_weights
from ..saving.variables import Variables
from ..steps.prepared import Prepared


class MidEpochResume:
    """Made once the checkpoint is restored, before the code above the loop over batches runs again."""

    def __init__(self, prepared: Prepared, state: TrainingState, restore_checkpoint: Callable[[], None]) -> None:
        self.prepared = prepared
        self.state = state
        self.restore_checkpoint = restore_checkpoint
        self.readings = prepared.position.readings
        self.digest = state.digest()
        self.restorations = 0
        for optimizer, groups in zip(state.optimizers, prepared.position.groups_at_opening):
            if len(optimizer.param_groups) > groups:  # the code before the loop may add them again
                del optimizer.param_groups[groups:]
                optimizer.state.clear()

    def restore(self) -> None:
        """Before each loop that may be the training loop: whatever came before it has run for the second time."""
        if any(exchange(self.digest != self.state.digest())):
            self.restore_checkpoint()
        self.prepared.position.readings = self.readings
        self.prepared.pending.forget_rows()
        self.restorations += 1


def resume(prepared: Prepared, state: TrainingState, variables: Variables, record: Recorder) -> MidEpochResume | None:
    checkpoint, progress, _ = record.earlier
    if not (checkpoint and progress):
        if folder := from_main(prepared.loaded_own_state):
            raise UserError(
                f"this script saved {folder} within its loop, and load_state brings back no place in the run, so every "
                "epoch would be trained again. To resume, run the first command again as it was. For a warm start, "
                "load only the weights, with load_state_dict."
            )
        return None

    def restore_checkpoint() -> None:
        variables.adopt(state.restore(checkpoint, progress))

    restore_checkpoint()
    sampled = len(prepared.position.samplings)
    vars(prepared.position).update(progress["position"])
    replay_samplers(prepared, sampled)
    if progress["unsaved"]:
        warn(f"the release that saved this checkpoint did not save these variables: {', '.join(progress['unsaved'])}.")
    return MidEpochResume(prepared, state, restore_checkpoint) if prepared.position.batches_in_epoch else None


def stretch_schedules(state: TrainingState, record: Recorder) -> None:
    """A LambdaLR is a function of the step, so it can follow a new length from the very next step."""
    progress = record.earlier.progress
    if (
        not progress
        or progress["schedule_steps"] == record.metadata["schedule_steps"]
        and not formats.lacks_scheduler(progress)
    ):
        return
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
            last = position.last_drawn.get(str([number, *place]), math.inf)
            draw_until(enumerate(loader.batches(tuple(place))), last)


def restore_finished(state: TrainingState, variables: Variables, record: Recorder, results: Row) -> bool:
    """Gives the script all that it held, but for its optimizers' moments. Returns whether the weights are on disk."""
    folder = record.folder
    noted = [results.get("weights", {})]
    while f"weights_{len(noted)}" in results:
        noted.append(results[f"weights_{len(noted)}"])
    has_weights = on_main(lambda: all(folder.has_weights(each.get("crc32"), n) for n, each in enumerate(noted)))
    whole = has_weights and on_main(lambda: "format_version" in read_json(folder.card))
    if found := on_main(lambda: record.saver.final_state(results["steps"], results["has_final_state"])):
        variables.adopt(state.restore(found, results, with_moments=False))
    elif not whole:
        raise UserError(f"{folder.weights} is missing or has changed, and no whole checkpoint holds its step.")
    elif results["has_variables"] or len(state.others) > len(state.schedulers()):
        raise UserError(
            f"{folder.path} has lost the checkpoint of its last step, so the script cannot be given what it held then. "
            f"Load {folder.weights} yourself, or train into another folder."
        )
    if whole:
        load_weights(state.scored, folder.weights)
    else:
        warn(f"the final weights in {folder.path} are missing or have changed, and will be written again.")
    on_main(lambda: record.best.return_to(results["best_step"], is_final=True))
    return whole
