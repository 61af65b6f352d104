"""A file of settings that the config names counts as code, unless the script itself writes it.

An audit hook tells who has written it: a user may well edit it for the next run while this one trains.
"""

import configparser
import contextlib
import json
import os
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import code, notebook, secrets
from .files import checksum

SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
LARGEST_PARSED = 2**18  # bytes; a larger file is data, and is compared byte for byte

watched: set[str] = set()
written: set[tuple[str, str | None]] = set()  # each file with the notebook's cell, if any, that has written it
listeners: list[Callable[[], None]] = []


def named_in(value: Any) -> list[str]:
    """Whether or not they exist. A command's word may be name=file."""
    if isinstance(value, dict | list):
        values = value.values() if isinstance(value, dict) else value
        return [name for each in values for name in named_in(each)]
    if isinstance(value, str) and value.lower().endswith(SUFFIXES) and "\0" not in value:
        return [value if os.path.isfile(value) else value.rpartition("=")[2]]
    return []


def digests(names: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(OSError):
            found[name] = code.digest(content_of(Path(os.path.expanduser(name))))
    return found


def content_of(file: Path) -> Any:
    """Without comments, layout and secrets, if it can be parsed."""
    if file.stat().st_size <= LARGEST_PARSED:
        with contextlib.suppress(Exception):  # the script may have a parser of its own
            return secrets.blanked(parsed(file.read_text("utf-8-sig"), file.suffix.lower()))
    return checksum(file.open("rb"))


def parsed(text: str, suffix: str) -> Any:
    if suffix == ".json":
        return json.loads(text)
    if suffix == ".toml":
        return tomllib.loads(text)
    if suffix in (".yaml", ".yml"):
        import yaml  # type: ignore[import-untyped]

        return json.loads(json.dumps(yaml.safe_load(text), default=str))
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(text)
    return {name: dict(section) for name, section in parser.items()}


def watch(names: Iterable[str]) -> None:
    files = set(map(real_path, names))
    if files and not watched:
        sys.addaudithook(note_write)
    watched.update(files)


def note_write(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        path = arguments[0]
    elif event == "os.rename":
        path = arguments[1]
    else:
        return
    if not isinstance(path, int) and real_path(path) in watched:
        written.add((real_path(path), notebook.running_cell() if notebook.is_interactive() else None))
        for listener in listeners:
            listener()


def was_written(name: str, cell: str | None) -> bool:
    """Another cell of a notebook is the user's hand, not the run's."""
    return (real_path(name), cell) in written


def real_path(path: Any) -> str:
    return os.path.realpath(os.path.expanduser(os.fsdecode(path)))
