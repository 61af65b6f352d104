"""Files that are whole or absent, whenever the process is killed."""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from .errors import UserError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Gives a file to fill, which takes the place of `path` once it is on the disk."""
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")  # a folder: safetensors adds a file of its own
    partial = scratch / path.name
    try:
        scratch.mkdir(exist_ok=True)
        partial.touch()
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    except OSError as error:
        raise UserError(cannot_write(path, error)) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def cannot_write(path: Path, error: OSError) -> str:
    return f"cannot write {path}: {error.strerror}. Fix that, then run the same command again."


def write_whole(path: Path, content: bytes) -> None:
    with writing(path) as partial:
        partial.write_bytes(content)


def checksum(file: IO[bytes]) -> int:
    """Takes an open file, which may be renamed meanwhile, and closes it."""
    crc32 = 0
    with file:
        while piece := file.read(2**20):
            crc32 = zlib.crc32(piece, crc32)
    return crc32


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is absent or holds anything but an object."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def remove_scratch(folder: Path, pattern: str, spared: Collection[Path] = ()) -> None:
    """Hidden files and folders that a run has used on its way."""
    for path in folder.glob(".*"):
        if re.fullmatch(pattern, path.name) and path not in spared:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
