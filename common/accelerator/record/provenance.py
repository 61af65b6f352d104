"""What made a run: its command, code, layers and libraries."""

import functools
import math
import os
import shlex
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share

LIBRARIES = ("ddp-recipes", "torch", "torchvision", "accelerate", "datasets", "numpy", "pillow", "timm")

LAYER_LIBRARIES = ("torch", "torchvision", "timm")

Layers = dict[str, dict[str, Any]]


def describe_start(script: Path, argv: list[str]) -> dict[str, Any]:
    return {
        "command": shlex.join([os.path.relpath(script), *argv]),
        "working_folder": os.getcwd(),
        "git_commit": git(script.parent, "rev-parse", "HEAD"),
        "git_uncommitted": bool(git(script.parent, "status", "--porcelain", "--untracked-files=no")),
        "versions": versions(),
    }


@functools.cache
def versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return version(name)
        except PackageNotFoundError:
            return None

    return {name: installed(name) for name in LIBRARIES}


def describe_layers(model: nn.Module) -> Layers:
    """Plain data, to notice an edit that the weights' shapes would not show. Not from `repr`, which torch changes."""
    layers: Layers = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        entry = {key: list(tensor.shape) for key, tensor in layer.named_parameters(recurse=False)}
        # Our faster convolutions, and classes of the script's own, count as the library class that they extend.
        kind = next(kind for kind in type(layer).__mro__ if kind.__module__.split(".")[0] in LAYER_LIBRARIES)
        settings = {key: getattr(layer, key, None) for key in getattr(kind, "__constants__", ()) if key != "inplace"}
        if entry or not any(layer.children()):
            layers[name or "the model"] = {
                "type": "BatchNorm" if isinstance(layer, _BatchNorm) else kind.__name__,
                "shapes": entry,
                **{key: list(v) if isinstance(v, tuple) else v for key, v in settings.items() if is_plain(v)},
            }
    return layers


def example_output(model: nn.Module, shape: list[int], device: torch.device) -> list[float] | None:
    """Some of what it gives for a fixed input, by which the tools notice an edit to `forward`."""
    inputs = torch.arange(math.prod(shape), dtype=torch.float64).mul(0.618).remainder(1).float().view(shape)
    try:
        outputs = model(inputs.to(device)).flatten()
    except Exception:  # a copy of a script may feed its model otherwise
        return None
    return outputs[:: 1 + len(outputs) // 64].tolist()


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def git(folder: Path, *command: str) -> str | None:
    try:
        return subprocess.check_output(["git", *command], cwd=folder, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
