"""A run's first and last lines."""

from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..batches.micro_batches import Splitter
from ..console import cell, scalars, table
from ..errors import a_few, printable
from ..processes.machine import bfloat16_hint
from ..saving.state import TrainingState
from ..settings import CONTINUE

TIE = 0.005  # between a model and a baseline

Row = dict[str, Any]


def opening_lines(accelerator: Accelerator, state: TrainingState, splitter: Splitter, metadata: Row) -> str:
    config = metadata["options"]
    name = config.get("model") if isinstance(config.get("model"), str) else type(state.scored).__name__
    count = sum(parameter.numel() for model in state.models for parameter in model.parameters())
    lines = {"model": f"{name}, {count:,} parameters, seed {metadata['seed']}"}
    if not metadata["is_seeded"]:
        lines["model"] += " (the script set none)"
    if "description" in metadata:
        lines["model"] += f", {metadata['description']}"
    if len(kept := state.kept_models()) > 1:
        files = ["model", *(f"model_{number}" for number in range(1, len(kept)))]
        lines["weights"] = ", ".join(f"{type(each).__name__} in {file}.safetensors" for each, file in zip(kept, files))

    division = f"processes: {splitter.processes}"
    if size := splitter.usual_size:
        parts, real = splitter.split(size)
        division += f", micro-batches each: {splitter.per_process(size)}, samples in one: {parts[0].unique}"
        if splitter.batchnorm and real > 1 and not (splitter.limit or splitter.synced_batchnorm):
            lines["note"] = "BatchNorm sees one process's samples. Fix the micro-batch for the same result anywhere."
    batch = metadata["global_batch_size"] or "the batch sampler's size"
    if (accumulation := metadata["shape"]["gradient_accumulation_steps"]) > 1:
        batch = f"{batch}, accumulated {accumulation} times"
    lines["steps"] = f"{metadata['planned_steps']:,} with a global batch of {batch} ({division})"
    lines["output"] = str(metadata["folder"])
    if metadata["steps"]:
        lines["output"] += f", resuming from step {metadata['steps']}"
    if metadata["overruled_folder"]:
        lines["output"] += f", as {CONTINUE} says, and not {metadata['overruled_folder']}"
    if metadata["hidden"]:
        lines["secrets"] = f"kept out of the run's files: {a_few(metadata['hidden'])}"

    kernels = sum(parameter.numel() for parameter in state.models[0].parameters() if parameter.ndim > 3)
    float32_on_cpu = (accelerator.device.type, accelerator.mixed_precision) == ("cpu", "no")
    if kernels > 10**6 and float32_on_cpu and (hint := bfloat16_hint()):
        lines["hint"] = hint
    return "\n".join(f"{topic:<7} {text}" for topic, text in lines.items())


def row_line(row: Row) -> str:
    values = (
        f"{name} {cell(value)}"
        for name, value in scalars(row).items()
        if name not in ("step", "epoch", "split") and value is not None
    )
    split = "" if row["split"] == "scores" else f" {row['split']}"
    return f"epoch {row['epoch']}{split}:  {'  '.join(values)}"


def closing_lines(folder: Path, results: Row) -> str:
    lines = [""]
    if splits := [split for split in results["scored_at_step"] if results["splits"][split]]:
        lines += [score_lines(results, splits), ""]
    source = f"on {results['data']} " if "data" in results else ""
    steps = "1 step" if results["steps"] == 1 else f"{results['steps']:,} steps"
    lines.append(
        f"Trained {source}for {steps} in {results['train_seconds']:,.1f} s "
        f"({results['train_samples_per_second']:,.0f} samples/s). Results are in {folder}"
    )
    if splits:
        lines += [*lost_to_baseline(results, splits[-1]), *about_columns(results)]
    if "closing_note" in results:
        lines.append(results["closing_note"])
    return "\n".join(lines)


def lost_to_baseline(results: Row, split: str) -> list[str]:
    """By the first of these scores that the run has, against the better baseline."""
    scores = results["splits"][split]
    name = next((name for name in ("r2", "miou", "accuracy") if scores.get(name) is not None), None)
    rivals = [(results.get(rival, {}).get(split, {}).get(name), rival) for rival in ("baseline", "linear_baseline")]
    theirs, rival = max((each for each in rivals if each[0] is not None), default=(None, ""))
    if not name or theirs is None or theirs <= scores[name] + TIE:
        return []
    line = f"The model has lost to the {rival.replace('_', ' ')}: its {split} {name} is {cell(scores[name])}"
    return [f"{line}, worse than {cell(theirs)}."]


def about_columns(results: Row) -> list[str]:
    lines = []
    falls = [f"{name[:40]} {fall:.3g}" for name, fall in important_columns(results).items() if fall > 0]
    if falls:
        lines.append(f"Importance, as the fall in r2 when a column is shuffled: {', '.join(falls[:5])}")
    if names := results.get("giving_away"):
        lines.append(
            f"A line on {a_few(names)} already gives the target. Leave out with --drop whatever is not known when you "
            "predict, or the score means nothing."
        )
    return lines


def important_columns(results: Row) -> dict[str, float]:
    """Those that were measured, largest first."""
    falls = results.get("importance")
    return {name: fall for name, fall in falls.items() if isinstance(fall, float)} if isinstance(falls, dict) else {}


def score_lines(results: Row, splits: list[str]) -> str:
    """A table with the baseline, then each list of names among the scores, and the intervals."""
    scores = results.get("splits", results)
    rows = [{"split": split, **scalars(scores[split])} for split in splits]
    for name in "linear_baseline", "baseline":
        if results.get(name) and name not in splits:
            rows.append({"split": name.replace("_", " "), **scalars(results[name])})
    lines = [table([{name: value for name, value in row.items() if value is not None} for row in rows])]
    for split in splits:
        for name, value in scores[split].items():
            if value and isinstance(value, list) and isinstance(value[0], str):
                lines.append(f"{split}, {name.replace('_', ' ')}: {a_few(value)}")
        samples = cell(scores[split].get("samples"))
        for name, (low, high) in results.get("intervals", {}).get(split, {}).items():
            lines.append(
                f"With only {samples} {split} samples, {name} is uncertain: {low:.3g} to {high:.3g} (95% interval)."
            )
    return printable("\n".join(lines))


def already_finished(folder: Path, results: Row) -> str:
    line = f"The run in {folder} has already finished ({results['steps']:,} steps)."
    if not results.get("ended_early"):
        return line
    return (
        f"{line} It ended early: the script left its loop over the epochs, by `break` or an error that it caught. "
        f"To train on from its last checkpoint, delete {folder / 'results.json'} and run the command again. "
        "For a budget of steps that can be raised later, use epochs(max_updates=)."
    )
