"""Finding a user's files among the clutter, and reading split names from folders and files."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from common.errors import UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".heic", ".heif"}  # Pillow cannot read the last two: named, not skipped
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls"}
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "validation")
_ALSO_VALIDATION = ("dev", "eval", "evaluation")  # beside a training split, if nothing else is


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
    return any(
        (path / a).exists() and (path / b).exists() for a, b in [(".lock", "metrics.jsonl"), ("data.json", "data.png")]
    )


def file_states(path: Path) -> Iterator[tuple[object, ...]]:
    for file in walk(path):
        if file.suffix not in (".log", ".out") and file.exists():
            state = file.stat()
            yield str(file.relative_to(path)), state.st_size, state.st_mtime_ns, state.st_ctime_ns


def split_folders(root: Path) -> dict[str, Path]:
    """The folder of each split; without such folders, the root holds the training split."""
    found: dict[str, Path] = {}
    splits = name_splits(folder.name for folder in subfolders(root))
    for folder in subfolders(root):
        if split := splits.get(folder.name):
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
        name = str(file.relative_to(root))
        found.setdefault(split_in(name, weak=False) or ("dev" if split_in(name) else None), []).append(file)
    if "dev" in found:
        found.setdefault("validation" if "train" in found else None, found["dev"])
    if None in found:
        found.setdefault("train", found[None])
    return {split: found[split] for split in ("train", "validation", "test") if split in found}


def split_in(name: str, weak: bool = True) -> str | None:
    words = re.split(r"[^a-z]+", name.lower())
    sure = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
    return sure or ("validation" if weak and set(words) & set(_ALSO_VALIDATION) else None)


def name_splits(names: Iterable[str]) -> dict[str, str]:
    """Which of these are splits: train and val, or names that differ only in those words, as seg_train and seg_test."""
    families: dict[tuple[str, ...], dict[str, str]] = {}
    for name in sorted(names):
        if split := split_in(name):
            rest = tuple(piece for piece in re.split(r"([a-z]+)", name.lower()) if piece and not split_in(piece))
            families.setdefault(rest, {})[name] = split
    whole = (family for family in families.values() if "train" in family.values() and len(set(family.values())) > 1)
    plain = families.get((), {})
    family = plain if "train" in plain.values() else next(whole, plain)
    sure = {name: split for name, split in family.items() if split_in(name, weak=False)}
    return family if "train" in sure.values() and "validation" not in sure.values() else sure


def wrappers(folder: Path) -> list[Path]:
    """The chain of lone folders in which an archive's content lies, outermost first."""
    inside = [child for child in subfolders(folder) if not _is_run_folder(child)] if folder.is_dir() else []
    return [inside[0], *wrappers(inside[0])] if len(inside) == 1 and not inside[0].is_symlink() else []


def inside_wrappers(folder: Path) -> Path:
    return next((each for each in reversed(wrappers(folder)) if subfolders(each)), folder)


def inside_double(folder: Path) -> Path:
    return folder / folder.name if subfolders(folder) == [folder / folder.name] else folder


def topmost(left_out: Iterable[str], used: Iterable[str]) -> list[str]:
    """Names the files that were left out, by their folder where nothing in it is used."""
    needed = {parent for folder in {Path(name).parent for name in used} for parent in (folder, *folder.parents)}
    tops = (
        next(path for path in [*reversed(Path(name).parents), Path(name)] if path not in needed) for name in left_out
    )
    return list(dict.fromkeys(map(str, tops)))
