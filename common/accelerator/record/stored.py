"""Reading a run's folder without taking it over, for the tools that use a run."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from .. import code, formats, secrets
from ..errors import UserError, a_few, warn
from ..files import read_json
from ..saving import checkpoint
from ..saving.state import weights_fingerprint
from . import identity, provenance
from .folder import RunFolder
from .metrics_log import Row

OUTPUT_TOLERANCE = 2e-3  # of its size: another device rounds otherwise


def read_card(run: Path, script: Path = Path()) -> Row:
    """model.json. `script` is the one that is to build the model."""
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
    formats.require_known(card, run)
    return formats.upgraded_card(card, read_json(run / "results.json"), run, script)


def read_weights(run: Path, best: bool) -> tuple[dict[str, Tensor], str]:
    """The weights, and a line that says which they are. Refuses a file that the run did not write."""
    folder = RunFolder(run)
    path = folder.best if best else folder.weights
    if best and not path.exists():
        raise UserError(f"{path} does not exist: it is written once a validation split has been scored.")
    noted = read_card(run)["weights"]
    if not best and not (path.exists() and (noted or not checkpoint.newest_first(folder.checkpoints))):
        return checkpoint_weights(run)
    remedy = "Leave out --best." if best else "Run the training command again, which rewrites it."
    try:
        weights = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None
    if best:
        noted = checkpoint.weights_metadata(path) or {}
        found = str(weights_fingerprint(weights))
        is_whole = "step" in noted and noted.get("fingerprint", found) == found
    else:
        is_whole = bool(noted) and folder.has_weights(noted["crc32"])
    if not is_whole:
        raise UserError(f"{path} fails its checksum, so it is not the file that this run wrote. {remedy}")
    finished = read_json(folder.results_file).get("steps")
    if finished and (newest := formats.newest_step(run)) > finished:
        warn(f"newer weights exist: {run} was extended to step {newest:,}. Run that command again to finish it.")
    return weights, f"Weights: {path}, of " + (f"step {int(noted['step']):,}" if noted["step"] else "the last step")


def checkpoint_weights(run: Path) -> tuple[dict[str, Tensor], str]:
    if not (found := checkpoint.newest(run / "checkpoints")):
        raise UserError(f"{run} has no weights: the run ended before its first checkpoint.")
    folder, progress = found
    step = progress["steps"]
    warn(f"{run} has no final weights, so those of step {step:,} are used.")
    averaged = checkpoint.load_plain(folder / checkpoint.REST, lazily=True).get("scored")
    return averaged or safetensors.torch.load_file(folder / checkpoint.WEIGHTS), f"Weights: {folder}, of step {step:,}"


@torch.no_grad()
def check_model(card: Row, model: nn.Module, script: Path, run: Path, insist: bool) -> None:
    """Refuses a model that is not the run's. Where the run has noted an output, it loads the final weights."""
    card = read_card(run, script)
    problems = identity.texts(identity.layer_differences([provenance.describe_layers(model)], card["layers"]))
    edited = code.edited(card["code"], script)
    may_differ = edited or card.get("versions") != provenance.versions() or secrets.HIDDEN in repr(card["options"])
    if card["output"] and may_differ and not (problems or insist):
        model.load_state_dict(read_weights(run, best=False)[0])
        output = provenance.example_output(model.eval(), card["input_shape"], next(model.parameters()).device)
        stored = torch.tensor(card["output"])
        margin = OUTPUT_TOLERANCE * stored.abs().max()
        if len(output or []) != len(stored) or not (torch.tensor(output) - stored).abs().max() <= margin:
            problems.append(f"it no longer gives its stored output (edited: {a_few(edited) or 'no file of yours'})")
    elif edited:
        problems.append(f"{a_few(edited)} has been edited, and the run has no stored output to check the model by")
    if problems and not insist:
        raise UserError(
            f"the model is not the one that the run in {run} trained: {problems[0]}.\nUndo the edit, "
            "or go on with --allow-changed-model."
        )
