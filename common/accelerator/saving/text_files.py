"""The text files that the script holds open for writing. A restart empties them, so a checkpoint has their content."""

import contextlib
import gc
import io
import os
import weakref
from pathlib import Path

import psutil

from .. import secrets

Contents = dict[str, str]  # by name; each character stands for one byte


class TextFiles:
    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder.resolve()
        self.descriptors: set[tuple[int, str]] = set()
        self.files = weakref.WeakSet[io.TextIOWrapper]()

    def open_files(self) -> dict[str, io.TextIOWrapper]:
        """A writer or a logger may be all that holds one. The search among all objects waits for a new descriptor."""
        descriptors = set()
        with contextlib.suppress(psutil.Error):
            opened = psutil.Process().open_files()
            descriptors = {(each.fd, each.path) for each in opened if getattr(each, "mode", "w") in ("w", "r+")}
        paths = {number: path for number, path in descriptors if number > 2}
        if paths and descriptors != self.descriptors:
            self.files = weakref.WeakSet(each for each in gc.get_objects() if type(each) is io.TextIOWrapper)
        self.descriptors = descriptors
        emptied = (file for file in self.files if is_emptied_on_opening(file) and file.fileno() in paths)
        return {self.name_of(Path(paths[file.fileno()])): file for file in emptied}

    def name_of(self, path: Path) -> str:
        """One that holds if the run's folder, or the working one, is moved."""
        if path.is_relative_to(self.run_folder):
            return f"<run_dir>/{path.relative_to(self.run_folder)}"
        return os.path.relpath(path)

    def capture(self) -> Contents:
        contents = {}
        for name, file in self.open_files().items():
            file.flush()
            with contextlib.suppress(OSError):  # it has been deleted
                path = next(path for number, path in self.descriptors if number == file.fileno())
                contents[name] = secrets.hidden_in_lines(Path(path).read_bytes()).decode("latin-1")
        return contents

    def restore(self, contents: Contents) -> None:
        if not contents:
            return
        for name, file in self.open_files().items():
            if name in contents:
                file.seek(0)
                file.truncate()
                file.buffer.write(contents[name].encode("latin-1"))
                file.seek(0, os.SEEK_END)  # flushes, and writes no second byte-order mark


def is_emptied_on_opening(file: io.TextIOWrapper) -> bool:
    with contextlib.suppress(ValueError):  # its buffer has been detached
        is_plain = type(file.buffer) in (io.BufferedWriter, io.BufferedRandom)
        return is_plain and not file.closed and "w" in getattr(file, "mode", "")
    return False
