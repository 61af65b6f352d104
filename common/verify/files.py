"""The files outside the trial folders: those that were there are put back, and new ones are named."""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

MOST_SEARCHED = 100_000
CACHE_VARIABLES = ("DDP_RECIPES_CACHE", "HF_HOME", "XDG_CACHE_HOME")


def ignored_places(scratch: Path) -> tuple[str, ...]:
    caches = [Path.home() / ".cache", *(Path(os.environ[name]) for name in CACHE_VARIABLES if os.environ.get(name))]
    return tuple(str(each) for each in [scratch, *caches, "/dev", "/proc"])


def guard(scratch: Path, start: float, opened: set[str]) -> None:
    """In a trial's process: copies each older file before the script writes, replaces or deletes it."""
    ignored = ignored_places(scratch)

    def keep(path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            return
        opened.add(os.path.abspath(path))
        for file in files_at(os.path.realpath(path), ignored):
            copy = scratch / "kept" / file.lstrip("/")
            with contextlib.suppress(FileExistsError, FileNotFoundError):  # another process was quicker
                if not copy.exists() and os.stat(file).st_mtime < start:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    os.link(own := shutil.copy2(file, scratch / f"copy-{os.getpid()}"), copy)
                    os.unlink(own)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            keep(arguments[0])
        elif event in ("os.rename", "os.truncate", "shutil.rmtree") or event == "os.remove" and arguments[1] == -1:
            for path in arguments[: 1 + (event == "os.rename")]:
                keep(path)

    def guarded(write: Any, place: int) -> Any:
        def keep_and_write(*args: Any, **kwargs: Any) -> Any:
            keep(args[place])
            return write(*args, **kwargs)

        return keep_and_write

    sys.addaudithook(audit)
    # These two open their files in native code, of which Python hears nothing. Both names are private.
    torch.serialization._open_zipfile_writer = guarded(torch.serialization._open_zipfile_writer, 0)
    safetensors.torch.serialize_file = guarded(safetensors.torch.serialize_file, 1)


def put_back(scratch: Path) -> None:
    for copy in (each for each in (scratch / "kept").rglob("*") if each.is_file()):
        original = Path("/", copy.relative_to(scratch / "kept"))
        original.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(copy, original)


def written_since(start: float, opened: Iterable[str], flags: list[str], scratch: Path) -> list[str]:
    """A library's native code tells Python nothing, so the flags' folders and the working folder are searched too."""
    ignored = ignored_places(scratch)
    named = (os.path.abspath(word.rpartition("=")[2]) for word in flags)
    places = {os.getcwd(), *opened, *named}
    own_output = {os.fstat(descriptor).st_ino for descriptor in (1, 2)}
    found = set()
    for place in places:
        for file in itertools.islice(files_at(place, ignored), MOST_SEARCHED):
            with contextlib.suppress(OSError):
                if (status := os.stat(file)).st_mtime >= start and status.st_ino not in own_output:
                    found.add(os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file)
    return sorted(found)


def files_at(place: str, ignored: tuple[str, ...]) -> Iterator[str]:
    if place.startswith(ignored) or "__pycache__" in place:
        return
    if os.path.isfile(place):
        yield place
    for folder, folders, names in os.walk(place):
        hidden = [each for each in folders if each.startswith((".", "__pycache__"))]
        folders[:] = [each for each in folders if each not in hidden and not f"{folder}/{each}".startswith(ignored)]
        yield from (os.path.join(folder, name) for name in names)
