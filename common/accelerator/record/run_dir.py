"""The folder that a command trains in. It is settled once: when the script first asks for it, or else at `epochs()`.

A default folder is runs/SCRIPT-RECIPE-CONFIG-TAG. CONFIG is a digest of the config. TAG is one of the code, of the data
if that is known by then, and of a number that counts past the names that are taken. No digest can forgive the rounding
of data, or an edit that the user allows, so the unfinished runs of this CONFIG are compared with this one in full.
"""

import contextlib
import itertools
import os
import re
import threading
import time
from pathlib import Path
from typing import ClassVar

from accelerate import PartialState

from .. import code
from ..console import say
from ..processes.group import on_main
from ..processes.service import Service
from ..settings import CONTINUE, Settings
from . import identity, lookup
from .folder import LOCK_PATIENCE_SECONDS, RunFolder
from .identity import Verdict
from .metrics_log import Row


class RunDir:
    unsettled: ClassVar[dict[str, "RunDir"]] = {}  # by the name of its service

    def __init__(self, settings: Settings, service_name: str) -> None:
        self.settings = settings
        self.path = settings.named_folder
        self.is_early = False  # a default folder that the script has used before `epochs()`
        self.held: RunFolder | None = None  # by the main process, so that no other job takes it meanwhile
        self.settling = threading.Lock()
        self.service = Service(service_name, lambda: str(self.ask()))

    @classmethod
    def of(cls, settings: Settings) -> "RunDir":
        """Any one process may ask first, so the main one answers without a collective.

        A library may make an accelerator on only some processes. So one that has no config shares the script's folder.
        """
        name = f"folder {lookup.Launch.id} {len(lookup.Launch.finished)}"
        if settings.named_folder or PartialState().num_processes == 1:
            return cls(settings, name)
        if name not in cls.unsettled:
            cls.unsettled[name] = cls(settings, name)
            cls.unsettled[name].service.start()
        return cls.unsettled[name]

    def ask(self) -> Path:
        with self.settling:
            if not self.path:
                self.is_early = True
                is_main = PartialState().is_main_process
                self.path = self.settle(self.settings, None) if is_main else Path(self.service.ask())
            return self.path

    def for_run(self, settings: Settings, now: Row) -> Path:
        """Every process calls it."""
        if not settings.named_folder:
            self.service.stop()
            self.unsettled.pop(self.service.name, None)
            self.path, self.is_early = on_main(lambda: (self.path or self.settle(settings, now), self.is_early))
        assert self.path
        return self.path

    def settle(self, settings: Settings, now: Row | None) -> Path:
        others = default_folders(settings)
        of_config = [each for each in others if f"-{lookup.config_digest(settings)}-" in each.name]
        if resumed := same_unfinished_run(of_config, settings, now):
            self.held = resumed
            if not now:
                resumed.early_files.keep_copies(resumed.starts())
            return resumed.path
        if line := passed_over(of_config, others, settings, now):
            say(line)
        self.held = next_free_folder(settings, now)
        return self.held.path

    def withdraw(self) -> None:
        """After a run that took no step. The script has not seen its default folder, so the next may have another."""
        if self.settings.named_folder or self.is_early:
            return
        if self.held:
            RunFolder(self.held.path).remove_if_untrained()
        self.path = None
        self.service = Service(f"{self.service.name} again", self.service.answer)
        self.service.start()


def default_folders(settings: Settings) -> list[Path]:
    """Of this script."""
    pattern = re.compile(rf"{re.escape(settings.script.stem)}-(.+-)?[0-9a-f]{{8}}-[0-9a-f]{{6}}")
    with contextlib.suppress(OSError):
        return [settings.runs / name for name in sorted(os.listdir(settings.runs)) if pattern.fullmatch(name)]
    return []


def differences(settings: Settings, stored: Row, now: Row | None) -> list[identity.Difference]:
    found = identity.differences(settings, stored if now else lookup.as_asked(stored, settings), now)
    if now and stored["steps"] > now["planned_steps"]:
        found.append(identity.Difference(Verdict.OTHER_RUN, "it has done more steps than this one asks for"))
    return found


def same_unfinished_run(paths: list[Path], settings: Settings, now: Row | None) -> RunFolder | None:
    """The furthest that no other job is training, and that came no later in its launch than this run does."""
    place = lookup.place_in_launch(settings)["with_its_config"]
    same = []
    for folder in (RunFolder(path) for path in paths if not RunFolder.is_finished(path)):
        if not (stored := folder.newest_record(settings.script)):
            continue
        its_place = stored["place_in_launch"]["with_its_config"]
        if its_place <= place and identity.is_same_run(differences(settings, stored, now), settings):
            same.append(((its_place, stored["steps"]), folder))
    deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
    for _, folder in sorted(same, key=lambda each: each[0], reverse=True):
        if folder.try_to_lock(deadline) and not RunFolder.is_finished(folder.path):
            return folder
        folder.lock.release()
    return None


def next_free_folder(settings: Settings, now: Row | None) -> RunFolder:
    known: list[object] = [sorted(each["digest"] for each in settings.modules.values()), settings.cell]
    if now:
        known += [now["seed"], now.get("data_digest"), now["train_samples"]]
        known += [each["in memory"][0] for each in now["data_sketches"]]  # without its floats, which may round
    parts = settings.script.stem, settings.facts.get("label"), lookup.config_digest(settings)
    stem = "-".join(filter(None, parts))
    for number in itertools.count():
        path = settings.runs / f"{stem}-{code.digest([known, number])[:6]}"
        if RunFolder.is_vacant(path):
            folder = RunFolder(path)
            # Another job may have come and gone before this one has the lock.
            if not folder.lock.is_held and folder.try_to_lock(deadline=0) and RunFolder.is_vacant(path):
                return folder
    raise AssertionError


def passed_over(of_config: list[Path], others: list[Path], settings: Settings, now: Row | None) -> str | None:
    """A line on the run that the user may have meant: the script's latest if unfinished, or else this config's."""
    for path in dict.fromkeys([*latest(others), *latest(of_config)]):
        stored = RunFolder(path).newest_record(settings.script)
        if not (stored and stored["steps"]):
            continue
        found = differences(settings, stored, now)
        is_other = bool(identity.texts(found, Verdict.OTHER_RUN))
        if stored["is_result"] and is_other:
            continue
        line = f"Training anew. {path} holds {'a finished' if stored['is_result'] else 'an unfinished'} run"
        line += f", but {identity.texts(found)[0]}." if found else " of this command."
        return line if is_other else f"{line} To go on with that one, set {CONTINUE}={path}"
    return None


def latest(paths: list[Path]) -> list[Path]:
    def changed_at(path: Path) -> float:
        with contextlib.suppress(OSError):
            return os.path.getmtime(f"{path}/metrics.jsonl")
        return 0

    return sorted(paths, key=changed_at)[-1:]
