"""Which files the script has written outside its trial folders."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

MOST_SEARCHED = 100_000
CACHE_VARIABLES = ("DDP_RECIPES_CACHE", "HF_HOME", "XDG_CACHE_HOME")


def written_since(start: float, opened: Iterable[str], flags: list[str], scratch: Path) -> list[str]:
    """Python tells of the files that it opens and the folders that it makes. A library's own code, as in torch.save,
    tells nothing, so those folders, the flags' and the working folder are searched too."""
    caches = [Path.home() / ".cache", *(Path(os.environ[name]) for name in CACHE_VARIABLES if os.environ.get(name))]
    ignored = tuple(str(each) for each in [scratch, *caches, "/dev", "/proc"])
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
