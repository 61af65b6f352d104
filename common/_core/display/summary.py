"""A run's first and last lines."""

from ..batches.passes import Cut
from ..processes.machine import bfloat16_hint
from ..record.journal import Row
from ..record.records import Records
from .console import cell, scalars, table


def opening_lines(records: Records, cut: Cut, first_step: int) -> str:
    state, about, config, accelerator = records.state, records.about, records.settings.config, records.accelerator
    name = config.get("model") if isinstance(config.get("model"), str) else type(state.scored).__name__
    count = sum(parameter.numel() for model in state.models for parameter in model.parameters())
    lines = {"model": f"{name}, {count:,} parameters, seed {about['seed']}"}
    if "recipe" in config:
        lines["model"] += f", recipe {config['recipe']}"
    if len(state.models) > 1 and state.scored is state.models[0]:
        lines["weights"] = "model.safetensors will hold only this model. Name others with epochs(weights=)."

    division = f"processes: {cut.processes}"
    if cut.usual_size:
        passes, real = cut.passes(cut.usual_size)
        division += f", forward passes each: {cut.turns(cut.usual_size)}, samples in a pass: {passes[0].fresh}"
        if cut.batchnorm and real > 1 and not (cut.limit or cut.synced_batchnorm):
            lines["note"] = "BatchNorm sees one process's samples. Fix the size of a pass for the same result anywhere."
    batch = about["global_batch_size"] or "the batch sampler's size"
    if (accumulation := about["shape"]["gradient_accumulation_steps"]) > 1:
        batch = f"{batch}, accumulated {accumulation} times"
    lines["steps"] = f"{about['planned_steps']:,} with a global batch of {batch} ({division})"
    lines["output"] = (
        f"{records.folder.path}, resuming from step {first_step}" if first_step else f"{records.folder.path}"
    )

    kernels = sum(parameter.numel() for parameter in state.models[0].parameters() if parameter.ndim > 3)
    if kernels > 10**6 and (accelerator.device.type, accelerator.mixed_precision) == ("cpu", "no") and bfloat16_hint():
        lines["hint"] = str(bfloat16_hint())
    return "\n".join(f"{topic:<7} {text}" for topic, text in lines.items())


def row_line(row: Row) -> str:
    values = (f"{name} {cell(value)}" for name, value in scalars(row).items() if name not in ("step", "epoch", "split"))
    split = "" if row["split"] == "scores" else f" {row['split']}"
    return f"epoch {row['epoch']}{split}:  {'  '.join(values)}"


def closing_lines(records: Records, results: Row) -> str:
    splits = dict.fromkeys(row["split"] for row in records.journal.rows if results.get(row.get("split", "")))
    scores = table([{"split": name, **scalars(results[name])} for name in splits])
    source = f"on {results['data']} " if "data" in results else ""
    return (
        f"\n{scores}\n" * bool(splits)
        + "".join(f"{records.remarks[name]}\n" for name in splits if records.remarks.get(name))
        + f"\nTrained {source}for {results['steps']:,} steps in {results['train_seconds']:,.1f} s "
        f"({results['train_samples_per_second']:,.0f} samples/s). Results are in {records.folder.path}"
    )
