"""Checkpoints: save one atomically, find the newest whole one, prune the oldest.

`accelerator.save_state` writes in place and deletes before it writes, so a kill can cost the run. Here too the tensors
go straight from the live objects into the files.
"""

import collections
import json
import pickle
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from numpy._core.multiarray import _reconstruct, scalar  # private, but these are the names that pickles hold
from torch import Tensor

from ..errors import UserError, warn
from .files import FORMAT_VERSION, as_json, checksum, sync, write_whole, writing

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
    try:
        safetensors.torch.save_file(separate(weights), path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(0, str(error)) from None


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


def save(root: Path, weights: dict[str, Tensor], rest: dict[str, Any], progress: dict[str, Any], keep: int) -> None:
    partial = root / PARTIAL
    try:
        write(partial, weights, rest, progress)
        publish(partial, progress["steps"], keep)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write(folder: Path, weights: dict[str, Tensor], rest: dict[str, Any], progress: dict[str, Any]) -> None:
    """The manifest comes last, so a folder that has one is whole."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with ThreadPoolExecutor() as pool, writing(folder / REST) as rest_file, writing(folder / WEIGHTS) as weights_file:
        save_rest(rest, rest_file)
        sums = {REST: pool.submit(checksum, rest_file.open("rb"))}  # while the disk is busy
        save_weights(weights, weights_file)
        sums[WEIGHTS] = pool.submit(checksum, weights_file.open("rb"))
    write_whole(folder / PROGRESS, as_json(progress))
    checksums = {name: each.result() for name, each in sums.items()}
    checksums[PROGRESS] = checksum((folder / PROGRESS).open("rb"))
    write_whole(folder / MANIFEST, as_json({"format_version": FORMAT_VERSION, "crc32": checksums}))


def publish(folder: Path, step: int, keep: int) -> None:
    """Gives a written checkpoint the name by which a resume finds it, and only then prunes."""
    root = folder.parent
    named = root / f"step-{step:08d}"
    if named.exists():  # `newest` passed it over
        named.rename(root / f"damaged-{named.name}-{time.time_ns()}")
    folder.rename(named)
    sync(root)
    ours = [each for each in newest_first(root) if each <= named and holds_only_our_files(each)]
    for old in ours[keep:]:
        shutil.rmtree(old.rename(folder))  # renamed first, so that a half-deleted one has no step's name


def newest(root: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint, and its progress."""
    folders = newest_first(root)
    for folder in folders:
        try:
            return folder, verified_progress(folder)
        except DAMAGE as error:
            warn(f"passing over the damaged checkpoint {folder}: {str(error).splitlines()[0]}")
    if folders:
        raise UserError(f"every checkpoint in {root} is damaged. To start again, choose another folder.")
    return None


def verified_progress(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {manifest['format_version']}. Upgrade ddp-recipes to read it.")
    for name in CONTENTS:
        if checksum((folder / name).open("rb")) != manifest["crc32"][name]:
            raise ValueError(f"{name} does not match its checksum")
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
