"""What made a run: its command, code, layers and libraries, and whether those have changed since."""

import hashlib
import os
import shlex
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share

from ..errors import UserError, warn

LIBRARIES = ("ddp-recipes", "torch", "torchvision", "accelerate", "datasets", "numpy", "pillow", "timm")

LAYER_LIBRARIES = ("torch", "torchvision", "timm")

Layers = dict[str, dict[str, Any]]


class Change(NamedTuple):
    text: str
    libraries: set[str]


def describe_code(script: Path, argv: list[str]) -> dict[str, Any]:
    return {
        "command": shlex.join([os.path.relpath(script), *argv]),
        "working_folder": os.getcwd(),
        "git_commit": git(script.parent, "rev-parse", "HEAD"),
        "git_uncommitted": bool(git(script.parent, "status", "--porcelain", "--untracked-files=no")),
        "sources": {name: digest(content) for name, content in sources(script).items()},
        "versions": versions(),
    }


def sources(script: Path) -> dict[str, bytes]:
    """The script, and the modules of the user's own that it has imported from its folder."""
    ours = f"{Path(__file__).parents[__name__.count('.') - 1]}{os.sep}"  # the top package, or a copy of this one
    names = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        beside = file.startswith(f"{script.parent}{os.sep}") and file.endswith(".py")
        if beside and not (file.startswith(ours) or "-packages" in file or name.startswith("common.")):
            names.add(os.path.relpath(file, script.parent))
    files = [script.name, *sorted(names)]
    return {name: (script.parent / name).read_bytes() for name in files if (script.parent / name).is_file()}


def versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return version(name)
        except PackageNotFoundError:
            return None

    return {name: installed(name) for name in LIBRARIES}


def check_unchanged(earlier: dict[str, Any], models: list[nn.Module], script: Path, run: Path, insist: bool) -> None:
    """Refuses a changed model, and warns of any other edit. `earlier` is a checkpoint's progress or a model.json."""
    files = {name: script.parent / name for name in earlier.get("sources", {})}
    edited = [
        n for n, file in files.items() if not file.is_file() or digest(file.read_bytes()) != earlier["sources"][n]
    ]
    change = next(filter(None, map(first_change, models, earlier.get("layers", []))), None)
    if change and not insist and (edited or not is_from_upgrade(change, earlier.get("versions", {}))):
        raise UserError(
            f"the model is not the one that the run in {run} trained: {change.text}.\nUndo the edit "
            f"({run / 'source'} has a copy), or train into another folder. To go on, pass allow_changed_model=True "
            "(--allow-changed-model)."
        )
    if change:
        warn(f"the model differs from the one that the run in {run} trained: {change.text}.")
    elif edited:
        warn(f"{', '.join(edited)} has changed since the run in {run} used it. {run / 'source'} has a copy.")


def is_from_upgrade(change: Change, earlier_versions: dict[str, str | None]) -> bool:
    """Whether a library that defines the changed layer, or a layer that holds it, has another version now."""
    return any(earlier_versions.get(library) != versions()[library] for library in change.libraries)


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


def first_change(model: nn.Module, before: Layers) -> Change | None:
    now = describe_layers(model)
    for name in now | before:
        if text := difference(name, now.get(name), before.get(name)):
            holders = [layer for path, layer in model.named_modules() if f"{name}.".startswith(f"{path}.") or not path]
            # A container of torch's holds whatever the script has put into it.
            defining = [each for each in holders if type(each).__module__ != nn.Sequential.__module__]
            libraries = {type(each).__module__.split(".")[0] for each in defining}
            return Change(text, libraries.intersection(LAYER_LIBRARIES))
    return None


def difference(name: str, now: dict[str, Any] | None, before: dict[str, Any] | None) -> str | None:
    """Settings that only one side has are passed over: torch adds some from time to time."""
    if not (now and before):
        return f"layer {name} ({(now or before or {})['type']}) is {'new' if now else 'gone'}"
    if now["type"] != before["type"]:
        return f"layer {name} is {now['type']}, but was {before['type']}"
    for key, value in now.items():
        if value != before.get(key, value):
            return f"layer {name} has {key} {value}, but had {before[key]}"
    return None


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def git(folder: Path, *command: str) -> str | None:
    try:
        return subprocess.check_output(["git", *command], cwd=folder, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
