"""What made a run: its command, code and libraries, and whether the code has changed since."""

import hashlib
import os
import shlex
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import common
from common.errors import UserError, warn
from common.run._layers import Layers, first_difference

LIBRARIES = ("ddp-recipes", "torch", "torchvision", "accelerate", "datasets", "numpy", "pillow", "timm")


def describe(script: Path, argv: list[str]) -> dict[str, Any]:
    return {
        "command": shlex.join([os.path.relpath(script), *argv]),
        "working_folder": os.getcwd(),
        "git_commit": _git(script.parent, "rev-parse", "HEAD"),
        "git_uncommitted": bool(_git(script.parent, "status", "--porcelain", "--untracked-files=no")),
        "sources": {name: _digest(content) for name, content in sources(script).items()},
        "versions": versions(),
    }


def sources(script: Path) -> dict[str, bytes]:
    """The script, and the modules of the user's own that it has imported from its folder."""
    folder, ours = f"{script.parent}{os.sep}", f"{Path(common.__file__).parent}{os.sep}"
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    names = {
        name.removeprefix(folder) for name in loaded if name and name.startswith(folder) and not name.startswith(ours)
    }
    if "common.scripts" in sys.modules and Path(str(sys.modules["common.scripts"].__file__)).parent == script.parent:
        names = set()  # the shipped scripts stand alone
    files = [script.name, *sorted(name for name in names if name.endswith(".py") and "-packages" not in name)]
    return {name: (script.parent / name).read_bytes() for name in files if (script.parent / name).is_file()}


def versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return version(name)
        except PackageNotFoundError:
            return None

    return {name: installed(name) for name in LIBRARIES}


def check_unchanged(earlier: dict[str, Any], layers: list[Layers], script: Path, run: Path, insist: bool) -> None:
    """Refuses a changed model, and warns of any other edit. `earlier` is a checkpoint's progress or a model.json."""
    files = {name: script.parent / name for name in earlier.get("sources", {})}
    edited = [
        n for n, file in files.items() if not file.is_file() or _digest(file.read_bytes()) != earlier["sources"][n]
    ]
    change = next(filter(None, map(first_difference, layers, earlier.get("layers", []))), None)
    upgraded = not edited and earlier.get("versions") != versions()  # a library has changed its own layers
    if change and not insist and not upgraded:
        raise UserError(
            f"the model is not the one that the run in {run} trained: {change}.\nUndo the edit ({run / 'source'} has "
            "a copy), train into another --output-dir, or insist with --allow-changed-model."
        )
    if change:
        warn(f"the model differs from the one that the run in {run} trained: {change}.")
    elif edited:
        warn(f"{', '.join(edited)} has changed since the run in {run} used it. {run / 'source'} has a copy.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _git(folder: Path, *command: str) -> str | None:
    try:
        return subprocess.check_output(["git", *command], cwd=folder, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
