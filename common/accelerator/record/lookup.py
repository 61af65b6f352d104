"""Which folder a command trains in.

A default folder is runs/SCRIPT-CONFIG-TAG. CONFIG is a digest of the config, so a start opens no folder of another.
TAG is new for each run, so jobs that begin together do not meet.
"""

import contextlib
import copy
import glob
import itertools
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import code, formats
from ..console import say
from ..errors import warn_once
from ..files import read_json
from ..saving import checkpoint
from ..saving.state import TrainingState
from ..settings import CONTINUE, Settings
from . import identity
from .folder import LOCK_PATIENCE_SECONDS, RunFolder
from .metrics_log import Row

Kept = Callable[[Row, bool], Row]


class Launch:
    """A script may make several runs, as in k-fold. Two of them may differ in nothing that a run can see."""

    id = uuid.uuid4().hex  # the main process's, once there is an accelerator
    accelerators = itertools.count()
    finished: list[str] = []  # each run's digest of its config
    held: Path | None = None  # by this launch's own open run


def config_digest(settings: Settings) -> str:
    """Without the script's flags that were not given, since gaining one changes no run."""
    idle = code.declared_flags(code.describe(settings.script)) - settings.given_flags
    config = {name: value for name, value in settings.binding(settings.first_config).items() if name not in idle}
    return code.digest([settings.script.stem, json.dumps(config, sort_keys=True)])[:8]


def place_in_launch(settings: Settings) -> Row:
    return {"runs": len(Launch.finished), "with_its_config": Launch.finished.count(config_digest(settings))}


def author(settings: Settings) -> Row:
    """Of a state that the script saves itself. Not the config, to which a flag for resuming would add."""
    return {"script": settings.script.stem, "earlier_runs": len(Launch.finished)}


def new_folder(settings: Settings, tag: object) -> Path:
    parts = settings.script.stem, settings.facts.get("label"), config_digest(settings), code.digest(tag)[:6]
    return settings.runs / "-".join(filter(None, parts))


def default_folders(settings: Settings) -> list[Path]:
    pattern = f"{glob.escape(settings.script.stem)}-*{config_digest(settings)}-{'[0-9a-f]' * 6}"
    return sorted(settings.runs.glob(pattern))


def newest_record(path: Path, script: Path) -> Row | None:
    """Of its results, its checkpoints or else its latest start. Nothing is locked, and no weights are read."""
    folder = RunFolder(path)
    saved = map(checkpoint.peek, checkpoint.newest_first(folder.checkpoints))
    records = [each for each in (read_json(folder.results_file), next(filter(is_record, saved), {})) if is_record(each)]
    records = records or [start | {"steps": 0} for start in folder.starts()[-1:] if is_record(start)]
    if not records:
        return None
    return formats.upgraded_record(max(records, key=lambda each: each["steps"]), path, script)


def is_record(content: Row) -> bool:
    return {"steps", "options"} <= content.keys()


def is_finished(folder: Path) -> bool:
    """Quick, since there may be thousands. A script may have put results of its own in the place of the run's."""
    with contextlib.suppress(OSError), open(f"{folder}/results.json", "rb") as file:
        return b'"format_version"' in file.read(32) or bool(read_json(folder / "model.json").get("weights"))
    return False


def unfinished_runs(settings: Settings) -> list[tuple[Path, Row]]:
    """In the default folders of this config, the furthest first."""
    folders = (each for each in default_folders(settings) if not is_finished(each))
    runs = [(each, record) for each in folders if (record := newest_record(each, settings.script))]
    return sorted(runs, key=lambda run: (-run[1]["place_in_launch"]["with_its_config"], -run[1]["steps"]))


def is_free_to_resume(settings: Settings, folder: Path, stored: Row, deadline: float) -> bool:
    """Not if it came later in its launch than this run does, or if another job has it."""
    if stored["place_in_launch"]["with_its_config"] > place_in_launch(settings)["with_its_config"]:
        return False
    return folder == Launch.held or not RunFolder(folder).is_in_use(deadline)


def follow_continue(settings: Settings) -> None:
    """The variable names the folder of one run of the launch: the first that comes as late as that one did."""
    if not os.environ.get(CONTINUE):
        return
    folder = Path(os.environ[CONTINUE]).expanduser()
    if not (settings.run_dir and settings.run_dir.resolve() == folder.resolve()):
        if settings.run_dir and newest_record(settings.run_dir, settings.script):
            return
        theirs = (newest_record(folder, settings.script) or {}).get("place_in_launch", formats.FIRST_IN_LAUNCH)
        ours = place_in_launch(settings)
        has_config = folder.name in (each.name for each in default_folders(settings))
        count = "with_its_config" if has_config else "runs"
        if ours[count] < theirs[count]:
            return warn_once(f"{CONTINUE} waits for a later run of this launch.")
    settings.continued = folder


def runs_to_continue(settings: Settings, kept: Kept | None = None) -> Iterator[tuple[Path, Row, Row]]:
    """Before the data is known: the runs that the config and the code do not rule out.

    Each comes with its record, and the options that the command takes from it: those that the run has worked out, and
    those that `kept(record, is_edited)` gives.
    """
    follow_continue(settings)
    if named := settings.named_folder:
        runs = [(named, record) for record in [newest_record(named, settings.script)] if record]
    else:
        runs = unfinished_runs(settings)
    deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
    modules = code.describe(settings.script)
    for folder, stored in runs:
        taken = worked_out(settings.config, stored)
        if kept:
            taken |= kept(stored, bool(code.edited(modules, stored["code"], settings.script)))
        asked = copy.copy(settings)
        asked.config = settings.config | taken
        is_other = identity.compare_command(asked, modules, stored).is_other_run(settings)
        if settings.must_go_on or not is_other and (named or is_free_to_resume(settings, folder, stored, deadline)):
            yield folder, stored, taken


def worked_out(config: Row, stored: Row) -> Row:
    """What the run has added to such a config, or has made of it."""
    changed = {name for name, value in stored["asked"].items() if config.get(name) == value}
    return {name: value for name, value in stored["options"].items() if name in changed or name not in config}


def first_folder(settings: Settings, within_run: bool) -> Path:
    """For a script that uses its folder before `epochs()`."""
    settings.tag = Launch.id, next(Launch.accelerators)
    found = None if within_run else next(runs_to_continue(settings), None)
    return settings.named_folder or (found[0] if found else new_folder(settings, settings.tag))


def choose_folder(settings: Settings, now: Row, state: TrainingState) -> Path:
    """Among the default folders: that of this run if it is unfinished, or else a new one."""
    chosen = settings.folder if settings.folder_was_read else new_folder(settings, settings.tag)
    deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
    passed_over = []
    for folder, stored in unfinished_runs(settings):
        found = identity.compare(settings, now, state, stored)
        if stored["steps"] > now["planned_steps"]:
            found.other.append("it has done more steps than this one asks for")
        is_open_to_us = folder == chosen or not settings.folder_was_read
        if is_open_to_us and found.is_same_run(settings) and is_free_to_resume(settings, folder, stored, deadline):
            return folder
        if stored["steps"]:
            passed_over.append((move_away(settings, folder) if folder == chosen else folder, "an unfinished", found))
    finished = filter(is_finished, default_folders(settings))
    newest = max(finished, key=os.path.getmtime, default=None)
    if newest and (results := newest_record(newest, settings.script)):
        found = identity.compare(settings, now, state, results)
        passed_over += [(newest, "a finished", found)] * (not found.other)
    if passed_over:
        say(why_anew(*min(passed_over, key=lambda each: bool(each[2].other))))
    is_taken = chosen.exists() and not settings.folder_was_read
    return new_folder(settings, uuid.uuid4()) if is_taken else chosen


def why_anew(folder: Path, kind: str, found: identity.Differences) -> str:
    causes = found.other or found.code + found.unknown
    line = f"Training anew. {folder} holds {kind} run of this command"
    line += f", but {causes[0]}." if causes else "."
    return line if found.other else f"{line} To go on with that one, set {CONTINUE}={folder}"


def move_away(settings: Settings, path: Path) -> Path:
    """The script has used this folder already, so the other run that lies there goes to a new one."""
    folder = RunFolder(path)
    moved = new_folder(settings, uuid.uuid4())
    try:
        folder.claim()
        shutil.copytree(path, moved.with_name(f".{moved.name}"), symlinks=True).rename(moved)
        folder.clear()
    finally:
        folder.lock.release()
    return moved
