"""What a folder says of its run, and which folder DDP_RECIPES_CONTINUE gives a command."""

import json
import os
import uuid
from dataclasses import replace
from pathlib import Path

from .. import code
from ..errors import UserError, warn_once
from ..settings import CONTINUE, Settings
from . import identity
from .folder import RunFolder
from .metrics_log import Row


class Launch:
    """A script may make several runs, as in k-fold. Two of them may differ in nothing that a run can see."""

    id = uuid.uuid4().hex  # the main process's, once there is an accelerator
    finished: list[str] = []  # each run's digest of its config


def config_digest(settings: Settings) -> str:
    """Without the script's flags that were not given, since gaining one changes no run."""
    idle = code.declared_flags(settings.modules) - settings.given_flags
    config = {name: value for name, value in settings.binding(settings.first_config).items() if name not in idle}
    return code.digest([settings.script.stem, json.dumps(config, sort_keys=True)])[:8]


def place_in_launch(settings: Settings) -> Row:
    return {"runs": len(Launch.finished), "with_its_config": Launch.finished.count(config_digest(settings))}


def author(settings: Settings) -> Row:
    """Of a state that the script saves itself. Not the config, to which a flag for resuming would add."""
    return {"script": settings.script.stem, "earlier_runs": len(Launch.finished)}


def as_asked(stored: Row, settings: Settings) -> Row:
    """The record with the options of its command: without what its script has made of them, or added."""
    options = stored["options"] | stored["asked"]
    return stored | {"options": {name: value for name, value in options.items() if name in settings.config}}


def continued_folder(settings: Settings) -> Path | None:
    """The variable names the folder of one run of the launch: the first that comes as late as that one did."""
    if not os.environ.get(CONTINUE):
        return None
    folder = RunFolder(Path(os.environ[CONTINUE]).expanduser())
    if not (stored := folder.newest_record(settings.script)):
        raise UserError(f"{CONTINUE} names {folder.path}, which holds no run.")
    if settings.run_dir and settings.run_dir.resolve() == folder.path.resolve():
        return folder.path
    count = "with_its_config" if f"-{config_digest(settings)}-" in folder.path.name else "runs"
    if place_in_launch(settings)[count] < stored["place_in_launch"][count]:
        warn_once(f"{CONTINUE} waits for a later run of this launch.")
        return None
    if settings.run_dir and stored["is_result"]:
        raise UserError(
            f"{CONTINUE} names the finished run in {folder.path}, but the command names {settings.run_dir}. "
            "Unset the variable, or name its folder."
        )
    return folder.path


def with_continued_folder(settings: Settings) -> Settings:
    return replace(settings, continued=continued_folder(settings))


def named_run(settings: Settings) -> Row | None:
    """The record of the run in the folder that the command or the variable names."""
    return RunFolder(settings.named_folder).newest_record(settings.script) if settings.named_folder else None


def is_other_command(settings: Settings, stored: Row) -> bool:
    return identity.is_other_run(identity.differences(settings, stored), settings)
