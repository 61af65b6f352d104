"""Whose file it is. A run replaces or deletes only what it has recorded as its own, and keeps all else.

The record has a line for each content that the run has given a name. It is added before the file changes, so after a
kill the old and the new content both count.
"""

import contextlib
import itertools
import os
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ..errors import UserError, warn
from ..files import cannot_write, checksum, writing


class OwnFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = folder / ".own-files"
        self.as_left: dict[Path, tuple[int, int]] = {}  # the size and checksum of a file that may grow

    @cached_property
    def entries(self) -> set[str]:
        return set(self.record.read_text(errors="replace").splitlines()) if self.record.exists() else set()

    def entry(self, path: Path, crc32: int) -> str:
        return f"{crc32:08x} {path.relative_to(self.folder)}"

    def note(self, path: Path, crc32: int) -> None:
        entry = self.entry(path, crc32)
        self.entries.add(entry)
        unwritten = [entry] if self.record.exists() else self.entries
        append(self.record, "".join(f"{each}\n" for each in unwritten).encode())

    def adopt(self, paths: list[Path]) -> None:
        """Those of a run that has no record. It is written with the next file."""
        self.entries.update(self.entry(path, checksum(path.open("rb"))) for path in paths)

    def owns(self, path: Path) -> bool:
        return path.is_file() and self.entry(path, checksum(path.open("rb"))) in self.entries

    def make_way(self, path: Path) -> None:
        if os.path.lexists(path) and not self.owns(path):
            names = (path.with_name(f"replaced-{number}-{path.name}") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not os.path.lexists(name)))
            warn(f"{path} is not as this run wrote it, so it is kept as {kept}.")

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        with writing(path) as partial:
            yield partial
            self.note(path, checksum(partial.open("rb")))
            self.make_way(path)

    def write(self, path: Path, content: bytes) -> None:
        with self.writing(path) as partial:
            partial.write_bytes(content)
        self.as_left[path] = len(content), zlib.crc32(content)

    def append(self, path: Path, content: bytes) -> bool:
        """Returns False, and does nothing, if the file is no longer as it was left."""
        size, crc32 = self.as_left.get(path, (-1, 0))
        if not (path.is_file() and path.stat().st_size == size):
            return False
        crc32 = zlib.crc32(content, crc32)
        self.note(path, crc32)
        append(path, content)
        self.as_left[path] = size + len(content), crc32
        return True

    def own_lines(self, path: Path) -> list[bytes]:
        """A file that has grown, as far as the run has written it."""
        lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
        count = 0
        crc32 = 0
        for number, line in enumerate(lines, 1):
            crc32 = zlib.crc32(line, crc32)
            if self.entry(path, crc32) in self.entries:
                count = number
        return lines[:count]

    def remove(self, path: Path) -> None:
        """Frees its name."""
        self.make_way(path)
        path.unlink(missing_ok=True)

    def paths(self) -> list[Path]:
        """Those that are still the run's own."""
        named = {self.folder / entry.partition(" ")[2] for entry in self.entries}
        return [path for path in named if path.parent == self.folder and self.owns(path)]

    def forget(self) -> None:
        self.entries.clear()
        self.record.write_bytes(b"")


def append(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise UserError(cannot_write(path, error)) from None
