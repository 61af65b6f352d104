"""What a script writes into its default folder before `epochs()`, such as a vocabulary.

Only `epochs()` shows whether the unfinished run there is of the same data, and by then the script has written them
again. So the run's own are copied first, and put back if it is another run.
"""

import contextlib
import itertools
import shutil
from pathlib import Path

from .metrics_log import Row

MOST_FILES = 1000
MOST_BYTES = 2**28  # of one file


class EarlyFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.copies = folder / ".early-files"

    def names(self) -> list[str]:
        """Before the run has written anything."""
        files = (path for path in self.folder.rglob("*") if path.is_file() and path.name != ".lock")
        return [str(path.relative_to(self.folder)) for path in itertools.islice(files, MOST_FILES)]

    def keep_copies(self, starts: list[Row]) -> None:
        """A copy that a killed start has left is the older one, and stays."""
        for name in (name for start in starts[:1] for name in start.get("early_files", ())):
            file = self.folder / name
            copy = self.copies / "whole" / name
            with contextlib.suppress(OSError):
                is_inside = file.resolve().is_relative_to(self.folder.resolve())
                if is_inside and file.stat().st_size <= MOST_BYTES and not copy.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    Path(shutil.copy2(file, self.copies / "partial")).rename(copy)

    def put_back(self) -> None:
        if (self.copies / "whole").is_dir():
            shutil.copytree(self.copies / "whole", self.folder, dirs_exist_ok=True)
        self.drop_copies()

    def drop_copies(self) -> None:
        shutil.rmtree(self.copies, ignore_errors=True)
