"""Reading a run folder from outside, whether the run is finished, stopped or still going."""

import contextlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from common.errors import UserError, warn
from common.run import _checkpoint, _layers, _origin

NEWEST_READING = 2  # of data: a run keeps the one that it began with


def reading(run: Path) -> int:
    for path in [*sorted(run.glob("checkpoints/step-*/progress.json"), reverse=True), run / "results.json"]:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return json.loads(path.read_bytes()).get("reading", 1)
    return NEWEST_READING


def read_card(run: Path) -> dict[str, Any]:
    card = json.loads((run / "model.json").read_bytes())
    if card["format_version"] > _checkpoint.FORMAT_VERSION:
        raise UserError(f"{run} has format version {card['format_version']}. Upgrade ddp-recipes to read it.")
    if "data_digest" not in card:  # format 1 has these in its results alone
        with contextlib.suppress(OSError, ValueError, KeyError):
            results = json.loads((run / "results.json").read_bytes())
            card |= {name: results[name] for name in ("data_digest", "global_batch_size")}
    return card


def check_model(card: dict[str, Any], model: nn.Module, script: Path, run: Path, insist: bool) -> None:
    _origin.check_unchanged(card, [_layers.describe(model)], script, run, insist)


def read_weights(run: Path, best: bool) -> dict[str, Tensor]:
    path = run / ("best.safetensors" if best else "model.safetensors")
    if path.exists():
        return safetensors.torch.load_file(path)
    if best:
        raise UserError(f"{path} does not exist: it is written once a validation split has been scored.")
    if not (saved := _checkpoint.load_newest(run / "checkpoints")):
        raise UserError(f"{run} has no weights: the run ended before its first checkpoint.")
    warn(f"{run} has no final weights, so those of step {saved['progress']['steps']:,} are used.")
    return saved["optimizer"].get("scored") or saved["model"]
