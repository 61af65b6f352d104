"""Checkpoints: save one atomically, find the newest whole one, prune the oldest.

`accelerator.save_state` writes in place and deletes before it writes, so a kill can cost the run. Here too the tensors
go straight from the live objects into the files.
"""

import collections
import contextlib
import json
import pickle
import re
import shutil
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from numpy._core.multiarray import _reconstruct, scalar  # private, but these are the names that pickles hold
from torch import Tensor

from .. import formats
from ..errors import UserError, warn
from ..files import as_json, checksum, read_json, sync

WEIGHTS = "model.safetensors"
REST = "optimizer.pt"
PROGRESS = "progress.json"
CONTENTS = WEIGHTS, REST, PROGRESS
MANIFEST = "manifest.json"
PARTIAL = ".partial"
DAMAGE = (OSError, ValueError, KeyError, TypeError, RuntimeError, pickle.UnpicklingError)


def separate(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses shared memory, and tied weights must load under each of their names."""
    owners = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in weights.values())
    return {
        name: tensor.to("cpu", copy=owners[tensor.untyped_storage().data_ptr()] > 1).contiguous()
        for name, tensor in weights.items()
    }


def save_weights(weights: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(separate(weights), path, metadata)
        path.chmod(usual_mode)  # safetensors makes its files private
    except safetensors.SafetensorError as error:
        raise OSError(0, str(error)) from None


def weights_metadata(path: Path) -> dict[str, str] | None:
    """None if the file cannot be read."""
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as weights:
        return weights.metadata() or {}
    return None


def save_rest(rest: dict[str, Any], path: Path) -> None:
    """torch's format keeps memory layouts, which fused optimizers rely on."""
    computes_crc32 = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)  # torch never checks its own
    try:
        torch.save(rest, path)
    except RuntimeError as error:
        raise OSError(0, f"the disk may be full ({error})") from None
    finally:
        torch.serialization.set_crc32_options(computes_crc32)


def write(folder: Path, weights: dict[str, Tensor], rest: dict[str, Any], progress: dict[str, Any]) -> None:
    """Only this needs the live tensors. The files reach the system's cache, not yet the disk."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / PROGRESS).write_bytes(as_json(progress))
    with ThreadPoolExecutor(1) as pool:
        weights_written = pool.submit(save_weights, separate(weights), folder / WEIGHTS)
        save_rest(rest, folder / REST)
        weights_written.result()


def seal(folder: Path) -> None:
    """The manifest comes last, so a folder that has one is whole."""
    checksums = {name: checksum((folder / name).open("rb")) for name in CONTENTS}
    for name in CONTENTS:
        sync(folder / name)
    (folder / MANIFEST).write_bytes(as_json({"format_version": formats.FORMAT_VERSION, "crc32": checksums}))
    sync(folder / MANIFEST)
    sync(folder)


def publish(folder: Path, step: int) -> None:
    """Gives a sealed checkpoint the name by which a resume finds it."""
    named = folder.with_name(f"step-{step:08d}")
    if named.exists():  # `newest` passed it over
        set_aside(named)
    folder.rename(named)
    sync(folder.parent)


def prune(root: Path, newest: int, keep: int, spared: int | None = None) -> None:
    """A checkpoint's manifest is the record of its own files."""
    ours = [each for each in newest_first(root) if int(each.name[5:]) <= newest and holds_only_our_files(each)]
    for old in ours[keep:]:
        if int(old.name[5:]) == spared:
            continue
        try:
            require_intact(old)
        except DAMAGE:
            set_aside(old)
            continue
        shutil.rmtree(root / PARTIAL, ignore_errors=True)
        shutil.rmtree(old.rename(root / PARTIAL))  # renamed first, so that a half-deleted one has no step's name


def set_aside(folder: Path) -> None:
    folder.rename(folder.with_name(f"damaged-{folder.name}-{time.time_ns()}"))


def newest(root: Path, is_needed: bool = True) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint, and its progress."""
    folders = newest_first(root)
    for folder in folders:
        try:
            return folder, verified_progress(folder)
        except DAMAGE as error:
            warn(f"passing over the damaged checkpoint {folder}: {str(error).splitlines()[0]}")
    if folders and is_needed:
        raise UserError(f"every checkpoint in {root} is damaged. To start again, choose another folder.")
    return None


def require_intact(folder: Path) -> None:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    formats.require_known(manifest, folder)
    for name in CONTENTS:
        if checksum((folder / name).open("rb")) != manifest["crc32"][name]:
            raise ValueError(f"{name} does not match its checksum")


def peek(folder: Path) -> dict[str, Any]:
    """Its progress, or nothing if that file is damaged. The other files are not checked."""
    with contextlib.suppress(*DAMAGE):
        content = (folder / PROGRESS).read_bytes()
        if zlib.crc32(content) == read_json(folder / MANIFEST)["crc32"][PROGRESS]:
            return json.loads(content)
    return {}


def verified_progress(folder: Path) -> dict[str, Any]:
    require_intact(folder)
    load_plain(folder / REST, lazily=True)
    return json.loads((folder / PROGRESS).read_bytes())


def load_plain(file: Path | BinaryIO, lazily: bool = False) -> Any:
    """Tensors, containers and NumPy's numbers, which turn up in settings and counters. Nothing that runs code."""
    numbers = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    with torch.serialization.safe_globals([np.ndarray, np.dtype, _reconstruct, scalar, *numbers]):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=lazily)


def newest_first(root: Path) -> list[Path]:
    found = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d{8}", path.name) and path.is_dir())
    return sorted(found, reverse=True)


def holds_only_our_files(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()} - {".DS_Store"}
    return not folder.is_symlink() and names == {*CONTENTS, MANIFEST}
