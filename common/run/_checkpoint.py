"""Checkpoints: save one atomically, find the newest whole one, prune the oldest.

`accelerator.save_state` writes in place and deletes before it writes, so a kill can cost the run.
"""

import collections
import io
import json
import pickle
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy._core.multiarray import _reconstruct, scalar
from torch import nn

from common._system.files import as_json, sync, write_whole
from common.errors import UserError, warn

FORMAT_VERSION = 2
CONTENTS = ("model.safetensors", "optimizer.pt", "progress.json")
MANIFEST = "manifest.json"

Checkpoint = dict[str, Any]  # "model", "optimizer" (with all other state) and "progress"


def weights_file(network: nn.Module, metadata: dict[str, str] | None = None) -> bytes:
    return _weights_file(network.state_dict(), metadata)


def _weights_file(weights: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # `save` refuses shared memory, and tied weights must load under each of their names.
    owners = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in weights.values())
    plain = {
        name: tensor.to("cpu", copy=owners[tensor.untyped_storage().data_ptr()] > 1).contiguous()
        for name, tensor in weights.items()
    }
    return safetensors.torch.save(plain, metadata)


def save(root: Path, network: nn.Module, optimizer_state: dict[str, Any], progress: dict[str, Any], keep: int) -> None:
    _write(root, progress["steps"], _serialise(network.state_dict(), optimizer_state, progress), keep)


def _serialise(weights: dict[str, torch.Tensor], rest: dict[str, Any], progress: dict[str, Any]) -> dict[str, bytes]:
    torch.save(rest, file := io.BytesIO())  # keeps memory layouts, which fused optimizers rely on
    return dict(zip(CONTENTS, (_weights_file(weights), file.getvalue(), as_json(progress))))


def _write(root: Path, step: int, files: dict[str, bytes], keep: int) -> None:
    checksums = {name: zlib.crc32(content) for name, content in files.items()}
    files = files | {MANIFEST: as_json({"format_version": FORMAT_VERSION, "crc32": checksums})}
    final, partial = root / f"step-{step:08d}", root / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        for name, content in files.items():
            write_whole(partial / name, content)
        if final.exists():  # `load_newest` passed it over
            final.rename(root / f"damaged-{final.name}-{time.time_ns()}")
        partial.rename(final)
        sync(root)
        ours = [folder for folder in _newest_first(root) if folder <= final and _holds_only_our_files(folder)]
        for folder in ours[keep:]:
            shutil.rmtree(folder.rename(partial))  # renamed first, so a half-deleted one has no step name
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def load_newest(root: Path) -> Checkpoint | None:
    folders = _newest_first(root)
    for folder in folders:
        try:
            return _load(folder)
        except (OSError, ValueError, KeyError, TypeError, pickle.UnpicklingError) as error:
            warn(f"passing over the damaged checkpoint {folder}: {str(error).splitlines()[0]}")
    if folders:
        raise UserError(f"every checkpoint in {root} is damaged. To start again, choose another --output-dir.")
    return None


def _load(folder: Path) -> Checkpoint:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {manifest['format_version']}. Upgrade ddp-recipes to read it.")
    weights, optimizer, progress = contents = [(folder / name).read_bytes() for name in CONTENTS]
    for name, content in zip(CONTENTS, contents):
        if zlib.crc32(content) != manifest["crc32"][name]:
            raise ValueError(f"{name} does not match its checksum")
    return {
        "model": {name: tensor.clone() for name, tensor in safetensors.torch.load(weights).items()},
        "optimizer": _load_plain(optimizer),
        "progress": json.loads(progress),
    }


def _load_plain(content: bytes) -> Any:
    """Tensors, containers and NumPy's numbers, which turn up in rates and counters. Nothing that runs code."""
    numbers = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    with torch.serialization.safe_globals([np.ndarray, np.dtype, _reconstruct, scalar, *numbers]):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _newest_first(root: Path) -> list[Path]:
    found = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d{8}", path.name) and path.is_dir())
    return sorted(found, reverse=True)


def _holds_only_our_files(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()} - {".DS_Store"}
    return not folder.is_symlink() and names == {*CONTENTS, MANIFEST}
