"""Finding a user's files among the clutter, and reading split names from folders and files."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from common.errors import UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".heic", ".heif"}  # Pillow cannot read the last two: named, not skipped
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls"}
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "validation")


def clean(name: str) -> str:
    """macOS stores an accent as a second character, and old archives hold names that are not UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def children(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder), key=clean)
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}.") from None
    return [folder / name for name in names if not name.startswith((".", "~$")) and name.lower() not in CLUTTER]


def subfolders(folder: Path) -> list[Path]:
    return [child for child in children(folder) if child.is_dir()]


def walk(path: Path, suffixes: set[str] | None = None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files below `path`, or `path` itself, in an order that is the same on every machine."""
    if not path.is_dir():
        if suffixes is None or path.suffix.lower() in suffixes:
            yield path
    elif (real := path.resolve()) not in above and not (above and _is_run_folder(path)):
        for child in children(path):
            yield from walk(child, suffixes, (*above, real))


def _is_run_folder(path: Path) -> bool:
    return (path / ".lock").exists() and (path / "metrics.jsonl").exists()


def file_states(path: Path) -> Iterator[tuple[object, ...]]:
    for file in walk(path):
        if file.suffix not in (".log", ".out") and file.exists():
            state = file.stat()
            yield str(file.relative_to(path)), state.st_size, state.st_mtime_ns, state.st_ctime_ns


def split_folders(root: Path) -> dict[str, Path]:
    """The folder of each split; without such folders, the root holds the training split."""
    found: dict[str, Path] = {}
    for folder in subfolders(root):
        if split := SPLIT_NAMES.get(folder.name.lower()):
            if split in found:
                raise UserError(f"{found[split]} and {folder} are both the {split} split. Keep one.")
            found[split] = folder
    # Alone, a folder called "train" beside others is a class of vehicle.
    others = [folder for folder in subfolders(root) if folder not in found.values()]
    is_class = len(found) == 1 and others and not any(subfolders(folder) for folder in found.values())
    return found if found and not is_class else {"train": root}


def files_by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Groups files such as train.csv, test-00000-of-00001.parquet and val/part.parquet."""
    found: dict[str | None, list[Path]] = {}
    for file in files:
        words = re.split(r"[^a-z]+", str(file.relative_to(root)).lower())
        found.setdefault(next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None), []).append(file)
    if None in found:
        found.setdefault("train", found[None])
    return {split: found[split] for split in ("train", "validation", "test") if split in found}
