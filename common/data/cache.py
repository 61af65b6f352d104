"""Decoded data on disk, which a machine's processes map and share. An entry has its name only once it is whole."""

import contextlib
import glob
import hashlib
import json
import math
import os
import shutil
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from common.accelerator import Lock, as_json, read_json, write_whole
from common.data.splits import Arrays
from common.errors import UserError

FORMAT = 6  # raise it whenever the same files would decode differently


class Writer:
    """Appends samples to one file per split and array, so memory does not grow with the data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.origins: dict[str, str] = {}  # where each split came from
        self.skipped: list[str] = []  # paths or columns
        self.notes: list[str] = []  # warnings, repeated at every start
        self.doubts: list[tuple[str, str]] = []  # stops, each with the name that --accept answers it by
        self.files: dict[str, IO[bytes]] = {}
        self.layout: dict[str, dict[str, Any]] = {}
        self.content = hashlib.sha256()

    def skip(self, name: str, note: str) -> None:
        self.skipped.append(name)
        self.notes.append(note)

    def restart(self) -> None:
        """Forgets the samples."""
        for file in self.files.values():
            file.close()
        self.files = {}
        self.layout = {}
        self.content = hashlib.sha256()

    def require_room(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if size > free:
            raise UserError(
                f"the decoded data needs {size / 1e9:,.1f} GB, and {self.folder.parents[1]} has {free / 1e9:,.1f} GB "
                "free. Use a smaller --image-size, or point DDP_RECIPES_CACHE at a larger disk."
            )

    def add(self, split: str, names: Iterable[Any], **arrays: np.ndarray) -> None:
        lines = json.dumps(list(names), separators=("\n", ""))[1:-1] + "\n"
        self._file(f"{split}.names").write(lines.encode())
        arrays |= _traits(arrays["inputs"], arrays["targets"])
        if "packed" in arrays:  # one sample's bytes, of any length
            start = self._file(f"{split}.packed").tell()
            arrays["packed_span"] = np.array([[start, start + len(arrays["packed"])]])
        for key, array in arrays.items():
            content = array.tobytes()
            self._file(f"{split}.{key}").write(content)
            self.layout.setdefault(split, {})[key] = [array.dtype.str, array.shape[1:]]
            if not key.startswith(("packed", "trait")):  # compressed bytes vary with zlib's version
                self.content.update(split.encode() + content)

    def add_trait(self, name: str, values: np.ndarray) -> None:
        """Of the training split, once that is whole."""
        self._file(f"train.{name}").write(values.tobytes())
        self.layout["train"][name] = [values.dtype.str, ()]

    def mark(self, name: str) -> None:
        """A trait that holds for all samples."""
        for split, arrays in self.layout.items():
            self._file(f"{split}.{name}").write(b"\1")
            arrays[name] = ["|b1", ()]

    def training_array(self, name: str) -> np.ndarray:
        self._file(f"train.{name}").flush()
        dtype, shape = self.layout["train"][name]
        return np.memmap(self.folder / f"train.{name}", dtype, mode="r").reshape(-1, *shape)

    def close(self, spec: dict[str, Any], notes: list[str]) -> None:
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        self.content.update(as_json(spec))
        sizes = {name: file.tell() for name, file in self.files.items()}
        index = {
            "spec": spec,
            "notes": self.notes + notes,
            "doubts": self.doubts,
            "digest": self.content.hexdigest()[:16],
            "layout": self.layout,
        }
        write_whole(
            self.folder / "index.json",
            as_json(index | {"sizes": sizes, "origins": self.origins, "skipped": self.skipped}),
        )

    def _file(self, name: str) -> IO[bytes]:
        if name not in self.files:
            self.files[name] = (self.folder / name).open("wb")
        return self.files[name]


def _traits(inputs: np.ndarray, targets: np.ndarray) -> Arrays:
    """What the checks need of each sample, so that a later start need not read them all."""
    if inputs.dtype == np.uint8:
        hashes = [hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in inputs]
        contrast = [max(int(plane.max()) - int(plane.min()) for plane in image.T) for image in inputs]
        return {
            "trait_hash": np.frombuffer(b"".join(hashes), np.uint64),
            "trait_contrast": np.array(contrast, np.uint8),
        }
    bits = np.column_stack([inputs, targets]).view(np.uint32)
    return {"trait_hash": bits @ np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64)}


Builder = Callable[[Writer], None]


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ddp-recipes"
    return Path(os.environ.get("DDP_RECIPES_CACHE") or default).expanduser()


def fingerprint(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(value).encode())
    return digest.hexdigest()[:16]


def find(identity: list[Any], version: str = "*", digest: str | None = None) -> Path | None:
    entries = filter(_is_whole, _home(identity).glob(f"version-{version}"))
    return next((entry for entry in entries if digest in (None, read_json(entry / "index.json")["digest"])), None)


def find_or_build(identity: list[Any], version: str, build: Builder) -> Path:
    """`identity` says which data and how it is decoded; `version` changes whenever its files do."""
    home = _home(identity)
    entry = home / f"version-{version}"
    if _is_whole(entry):  # without the lock, which a read-only cache cannot give
        return entry
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = Lock(home / "lock", spans_machines=False)  # two machines may well both build
        with lock.held:
            lock.take(deadline=math.inf)
            if not _is_whole(entry):
                _remove_outdated(home, entry)
                _build(entry, build)
    except OSError as error:
        raise UserError(f"cannot prepare the data in {home}: {error}. DDP_RECIPES_CACHE moves the cache.") from None
    return entry


def _remove_outdated(home: Path, entry: Path) -> None:
    """Some clusters' locks hold only within a machine, so another machine may be building here too."""
    others = [each for each in home.glob("version-*") if each != entry or not _is_whole(entry)]
    unfinished = home.glob(f"partial-{glob.escape(socket.gethostname())}@*")
    abandoned = [each for each in unfinished if not psutil.pid_exists(int(each.name.rpartition("@")[2]))]
    for folder in others + abandoned:
        shutil.rmtree(folder, ignore_errors=True)


def _build(entry: Path, build: Builder) -> None:
    partial = entry.with_name(f"partial-{socket.gethostname()}@{os.getpid()}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    writer = Writer(partial)
    try:
        build(writer)
        partial.rename(entry)
    except OSError:
        if not _is_whole(entry):  # or another machine was quicker
            raise
    finally:
        for file in writer.files.values():
            with contextlib.suppress(OSError):
                file.close()
        shutil.rmtree(partial, ignore_errors=True)


def open_entry(entry: Path) -> tuple[dict[str, Arrays], dict[str, Any]]:
    """The splits' arrays, and what the reader has noted of them."""
    index = json.loads((entry / "index.json").read_bytes())
    stored = {
        split: {
            key: np.asarray(np.memmap(entry / f"{split}.{key}", dtype, mode="r")).reshape(-1, *shape)
            for key, (dtype, shape) in (arrays | {"names": ["u1", []]}).items()
        }
        for split, arrays in index["layout"].items()
    }
    return stored, index


def _home(identity: list[Any]) -> Path:
    return cache_root() / fingerprint([FORMAT, *identity])


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / "index.json").read_bytes())["sizes"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
