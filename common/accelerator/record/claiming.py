"""Taking a folder for a run: it is locked, and refused if it holds another run. Nothing in it changes."""

from typing import NamedTuple

from torch.optim.lr_scheduler import LambdaLR

from ..errors import UserError, refuse_if_any, warn
from ..processes.group import on_main
from ..saving.state import TrainingState
from ..settings import CONTINUE, Settings
from ..steps.position import Length
from . import identity, provenance
from .folder import ResumePoint, RunFolder
from .identity import Difference, Verdict
from .metrics_log import Row
from .run_dir import RunDir


class Claim(NamedTuple):
    folder: RunFolder
    earlier: ResumePoint
    is_finished: bool
    is_early: bool  # a default folder that the script has used before `epochs()`


def claim(run_dir: RunDir, settings: Settings, metadata: Row, state: TrainingState, length: Length) -> Claim:
    """Every process calls it."""
    now = metadata | {
        "layers": [provenance.describe_layers(model) for model in state.models],
        "versions": provenance.versions(),
        "is_stretchable": all(isinstance(each, LambdaLR) for each in state.schedulers()),
    }
    folder = RunFolder(run_dir.for_run(settings, now))
    try:
        earlier = on_main(lambda: resume_point(folder, settings, now, length, run_dir.is_early))
        return Claim(folder, earlier, is_finished(folder, settings, now, earlier), run_dir.is_early)
    except BaseException:
        if folder.lock.is_held:
            folder.early_files.put_back()
        folder.lock.release()
        raise


def resume_point(folder: RunFolder, settings: Settings, now: Row, length: Length, is_early: bool) -> ResumePoint:
    """What the folder holds of this run."""
    checkpoint, *records = folder.claim()
    progress, results = (each and folder.upgraded(each, settings.script, length.batches_per_epoch) for each in records)
    if progress and results and not folder.own.owns(folder.results_file):  # it may be a stray copy
        results = results if identity.is_same_run(identity.differences(settings, results, now), settings) else None
    if not (stored := results or progress):
        start = folder.newest_record(settings.script)
        if is_early and start and start.get("launch") != now["launch"]:  # the script may have read its files
            refuse_unless_same(folder, settings, identity.differences(settings, start, now))
        if settings.must_go_on:
            folder.refuse_if_in_other_use(settings.overwriting)
        if folder.weights.exists():  # of a run that nothing tells of any more, so they are kept
            folder.own.forget()
        return ResumePoint()
    if results and not settings.named_folder:
        raise UserError(f"another run has just finished in {folder.path}. Run the command again.")
    is_extended = bool(progress and results and progress["steps"] > results["steps"])
    if progress and is_extended and stored["planned_steps"] != now["planned_steps"]:
        stored = progress
    found = identity.differences(settings, stored, now)
    if settings.run_dir and not settings.must_go_on and identity.is_other_run(found, settings):
        return ResumePoint()
    refuse_unless_same(folder, settings, found)
    return ResumePoint(checkpoint, progress, results)


def refuse_unless_same(folder: RunFolder, settings: Settings, found: list[Difference]) -> None:
    path = folder.path
    is_other = bool(identity.texts(found, Verdict.OTHER_RUN))
    causes = identity.texts(found)
    if identity.is_same_run(found, settings):
        if causes:
            warn(f"going on with the run in {path}, although {'; '.join(causes)}.")
        return
    instead = f"name another folder, or pass {settings.overwriting}"
    if not settings.named_folder:
        instead = "name a folder, or delete that one, which the script has used before epochs()"
    going_on = f"To go on with it all the same, set {CONTINUE}={path} for one launch"
    if settings.continued:
        heading = f"{CONTINUE} allows other code, but {path} holds a different run:"
    elif is_other:
        heading = f"{path} holds a different run. Repeat its command, {instead}:"
    elif identity.is_other_run(found, settings):
        heading = f"{path} holds a different run. {going_on}. Otherwise {instead}:"
    else:
        heading = f"{path} may hold a different run. {going_on}. Otherwise name another folder:"
    refuse_if_any(causes, heading)


def is_finished(folder: RunFolder, settings: Settings, now: Row, earlier: ResumePoint) -> bool:
    """Whether the folder has the result that is asked for. Refuses a length that it cannot have."""
    _, progress, results = earlier
    asked = now["planned_steps"]
    if results:
        same_length = results["planned_epochs"] in (None, now["planned_epochs"]) and results["planned_steps"] == asked
        if same_length or results["steps"] == asked or results["ended_early"]:
            return True
    done = max((each["steps"] for each in (progress, results) if each), default=0)
    if done > asked:
        raise UserError(
            f"the run in {folder.path} has done {done:,} steps, and this command asks for only {asked:,}. "
            "Ask for more, or choose another folder."
        )
    if results and not progress and not results["has_final_state"]:
        raise UserError(f"{folder.path} has no whole checkpoint to go on from. Choose another folder.")
    if progress and settings.bitwise and progress["platform"] not in (None, now["platform"]):
        warn(f"bitwise ran on {progress['platform']}, and now on {now['platform']}: the bytes may differ.")
    return False
