"""What the scripts that use and check a run share: reading its folder, finished or not, and writing their output."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from common.accelerator import (
    as_saved,
    available_cores,
    bfloat16_hint,
    fingerprint,
    formats,
    full_float32,
    local_processes,
    on_main,
    scalars,
    table,
)
from common.accelerator.display import summary
from common.accelerator.record import provenance
from common.accelerator.record.folder import RunFolder
from common.accelerator.saving import checkpoint
from common.accelerator.saving.files import FORMAT_VERSION, as_json, write_whole, writing
from common.cli.compare import newest_step
from common.errors import UserError, warn
from common.metrics import Metrics
from common.tools.tiles import class_map_in_tiles

__all__ = ["read_card", "check_model", "read_weights", "class_map_in_tiles"]
__all__ += ["as_saved", "full_float32", "uncertainty"]
__all__ += ["draw_scores", "draw_overlay", "scalars", "table", "as_json", "write_whole", "writing", "on_main"]
__all__ += ["local_processes", "available_cores", "bfloat16_hint"]


def read_card(run: Path) -> dict[str, Any]:
    """model.json, with what older formats lack."""
    path = run / "model.json"
    try:
        card = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Is {run} a started or finished run?") from None
    except ValueError:
        card = None
    kinds = {"format_version": int, "options": dict}
    if not (isinstance(card, dict) and all(isinstance(card.get(name), kind) for name, kind in kinds.items())):
        raise UserError(f"{path} is damaged, or is not from a run of ours. The training command writes it again.")
    if card["format_version"] > FORMAT_VERSION:
        raise UserError(f"{run} has format version {card['format_version']}. Upgrade ddp-recipes to read it.")
    return formats.upgraded_card(card, RunFolder(run).read_json("results.json"))


def check_model(card: dict[str, Any], model: nn.Module, script: Path, run: Path, insist: bool) -> None:
    provenance.check_unchanged(card, [model], script, run, insist)


def read_weights(run: Path, best: bool) -> tuple[dict[str, Tensor], str]:
    """The weights, and a line that says which they are. Warns if newer ones exist, or if the file has changed."""
    folder = RunFolder(run)
    path = folder.best if best else folder.weights
    if best and not path.exists():
        raise UserError(f"{path} does not exist: it is written once a validation split has been scored.")
    if not path.exists():
        return _checkpoint_weights(run)
    try:
        weights = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        remedy = "Leave out --best." if best else "Run the training command again, which rewrites it."
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None
    record = folder.read_json("results.json") or folder.read_json("model.json")
    if best:
        about = folder.best_metadata()
        step = about.get("step")
        found = str(sum(map(fingerprint, weights.values())))
        unchanged = step is not None and about.get("fingerprint", found) == found
    else:
        step = record.get("weights", {}).get("step", record.get("steps"))
        unchanged = folder.has_own_weights(record) and ("weights" in record or not formats.has_checksum(record))
    if not unchanged:
        remedy = "" if best else " Running the training command again rewrites it, and keeps a copy."
        warn(
            f"{path} is not the file that this run wrote: it is damaged, or was put there. It is used as it is.{remedy}"
        )
        return weights, f"Weights: {path}, of an unknown step"
    if "steps" in record and (newest := newest_step(run)) > record["steps"]:
        warn(f"newer weights exist: {run} was extended to step {newest:,}. Run that command again to finish it.")
    return weights, f"Weights: {path}, of " + (f"step {int(step):,}" if step else "the last step")


def _checkpoint_weights(run: Path) -> tuple[dict[str, Tensor], str]:
    if not (found := checkpoint.newest(run / "checkpoints")):
        raise UserError(f"{run} has no weights: the run ended before its first checkpoint.")
    folder, progress = found
    step = progress["steps"]
    warn(f"{run} has no final weights, so those of step {step:,} are used.")
    averaged = checkpoint.load_plain(folder / checkpoint.REST, lazily=True).get("scored")
    return averaged or safetensors.torch.load_file(folder / checkpoint.WEIGHTS), f"Weights: {folder}, of step {step:,}"


def draw_scores(results: dict[str, Any], metrics: Metrics, split: str) -> bytes:
    from common.accelerator.display import report  # matplotlib is slow to import

    return report.draw_report(results, [], split, metrics.headline, metrics.drawing(split))


def draw_overlay(image: Any, labels: Any, names: list[str]) -> bytes:
    """A PNG of the image, from 0 to 1, under its classes' colours, with a legend."""
    from common.accelerator import as_png
    from common.metrics.panels import overlay_with_legend

    height, width = labels.shape
    zoom = max(1, 900 / max(labels.shape)) / 100
    return as_png(
        lambda figure: overlay_with_legend(figure, image, labels, names), width * zoom + 2, max(6, height * zoom)
    )


def uncertainty(metrics: Metrics, split: str) -> str:
    """A sentence, if the split has few samples."""
    return "".join(summary.uncertainties(split, metrics.sums.get("samples"), metrics._interval()))
