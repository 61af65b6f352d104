"""What the shipped scripts' flags mean: the accelerator's arguments, the loaders, the length and what is scored when.

It uses only what any script can: the accelerator's public arguments and methods.
"""

import math
import os
import zlib
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import InitProcessGroupKwargs
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from common import Accelerator, continuing, options
from common.accelerator import CONTINUE, join_processes, tune_gpus
from common.data import Data, Split, decisions, explaining
from common.errors import UserError, warn
from common.sampling import ShuffledKeys

Transform = Callable[[Tensor, Namespace, Tensor | None], Tensor]
_LATEST_ROWS_NOTE = "The model has not learnt from the latest rows. For the final one, train with --val-fraction 0."
_COLUMN_FLAGS = ("target", "drop", "categorical", "missing", "date_format", "labels", "label_pattern")
_POINTS = 6  # on a curve
_EVALUATION_BATCH = 32  # per process, unless --batch-size is given or the samples are small


def accelerator_arguments(
    args: Namespace, all_parameters_used: bool = False, best: str | None = None
) -> dict[str, Any]:
    """`best` is the score that picks the best weights unless --best-by names another, as in "max:accuracy"."""
    group = InitProcessGroupKwargs(timeout=timedelta(seconds=args.timeout))
    join_processes(group)
    if torch.cuda.is_available():
        tune_gpus(args.bitwise)
    which_run = {
        "run_dir": args.output_dir,
        "config": options.experiment(args) | _local_paths(args),
        "may_change": _may_change(args),
        "allow_changed_model": args.allow_changed_model,
        "overwrite": args.overwrite,
    }
    continuing.take_decisions(args, which_run)
    if not args.global_batch_size and args.batch_size:
        args.global_batch_size = args.batch_size * PartialState().num_processes
    return which_run | {
        "best": args.best_by or best,
        "micro_batch": args.batch_size,
        "bitwise": args.bitwise,
        "bitwise_threads": args.bitwise_threads,
        "allow_unused_parameters": not all_parameters_used,
        "save_every": args.checkpoint_every_steps,
        "save_every_epochs": args.checkpoint_period,
        "save_every_minutes": args.checkpoint_minutes,
        "keep_checkpoints": args.keep_checkpoints,
        "log_every": args.log_every,
        "log_with": args.log_with,
        "kwargs_handlers": [group],
    }


def loaders(
    accelerator: Accelerator, args: Namespace, data: Data, transform: Transform | None = None, with_keys: bool = False
) -> tuple[DataLoader, dict[str, DataLoader]]:
    """The training loader, and one for each split to score. Batches are (inputs, targets), and then the keys.

    `transform(inputs, args, keys)` is applied to each batch, and gets no keys in evaluation.
    """

    def collate(training: bool) -> Callable[[Any], Any]:
        def arrange(batch: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
            inputs, targets, keys = batch
            if transform:
                inputs = transform(inputs, args, keys.to(inputs.device, non_blocking=True) if training else None)
            return (inputs, targets, keys) if with_keys else (inputs, targets)

        return arrange

    for split in data.train, *data.evaluation:
        split.workers = args.workers
    if not (global_batch := args.global_batch_size):
        raise UserError("give --global-batch-size or --batch-size, or set one of them in the script's recipe.")
    shuffled = ShuffledKeys(len(data.train), global_batch, args.seed)
    train_loader = data.train.loader(shuffled, accelerator.device, collate(training=True))
    return train_loader, {
        split.name: evaluation_loader(accelerator, split, args.batch_size, global_batch, collate(training=False))
        for split in data.evaluation
    }


def evaluation_loader(
    accelerator: Accelerator, split: Split, micro_batch: int | None, global_batch: int, collate: Any = None
) -> DataLoader:
    size = _evaluation_batch_size(split, micro_batch, global_batch)
    batches = BatchSampler(range(len(split)), size * accelerator.num_processes, drop_last=False)
    loader = split.loader(batches, accelerator.device, collate)
    loader.micro_batch = size  # type: ignore[attr-defined]  # more fits without gradients than in training
    return loader


def run_length(args: Namespace, loader: DataLoader, min_steps: int = 1) -> tuple[range, int]:
    """The epochs to run, from 1, and the steps of the schedule, which --max-steps may cut short.

    Unless they are given, --epochs is multiplied until a small data set makes `min_steps`, and scores are spread out.
    """
    batch_size = getattr(loader.batch_sampler, "batch_size", args.global_batch_size)
    if "global_batch_size" in args.given and batch_size != args.global_batch_size:
        raise UserError(
            f"--global-batch-size is {args.global_batch_size}, but the loader's batch size is {batch_size}."
        )
    if "epochs" in (kept := options.context_of(args).kept):
        args.epochs = kept["epochs"]
    elif "epochs" not in args.given:
        factor = math.ceil(min_steps / (args.epochs * len(loader)))
        args.epochs *= factor
        if factor > 1:
            options.adapt(args, {"score_period": max(1, args.epochs // _POINTS)})
    schedule_steps = args.epochs * len(loader)
    if args.max_steps and "epochs" not in args.given:
        schedule_steps = max(schedule_steps, args.max_steps)
    steps = min(schedule_steps, args.max_steps or schedule_steps)
    return range(1, math.ceil(steps / len(loader)) + 1), schedule_steps


def describe_run(accelerator: Accelerator, args: Namespace, schedule_steps: int, data: Data | None = None) -> None:
    """Tells the run its flags, which a resume must repeat, and what predict.py needs to know of the data."""
    if getattr(args, "sync_batchnorm", False) and accelerator.device.type == "cpu":
        raise UserError("--sync-batchnorm needs GPUs. Leave it out on CPU.")
    facts = {
        "schedule_steps": schedule_steps,
        "given": args.given,
        "at_shared_default": sorted(options.left_at_shared_default(args)),
        "best_is_optional": True,  # the data may have no validation split
        "label": args.recipe,
        "description": f"recipe {args.recipe}"
        + ("" if "recipe" in args.given or args.recipe == "reference" else ", for your own data"),
        "train_legend": "train (smoothed labels)" if getattr(args, "label_smoothing", 0) else "train",
    }
    accelerator.describe(flags=options.experiment(args), command=options.context_of(args).command, facts=facts)
    if data:
        if args.best_by and "validation" not in data.summary["splits"]:
            warn("--best-by has no effect without a validation split, which --val-fraction holds out.")
        facts = {"data": data.source, "data_digest": data.digest, "baseline": data.baseline.get("scores", {})}
        if linear := data.baseline.get("linear"):
            facts["linear_baseline"] = linear
        if data.holds_out_latest:
            facts["closing_note"] = _LATEST_ROWS_NOTE
        facts["title"] = f"{data.source[-70:]} ({args.recipe} recipe)"
        card = {"task": data.task, "spec": data.spec, "input_shape": data.input_shape, "tile_side": data.tile_side}
        # They name columns and cells, whatever those are called, and prediction reads by them.
        card["options"] = {name: getattr(args, name) for name in _COLUMN_FLAGS if name in args}
        card["baseline_answer"] = data.baseline.get("answer")
        files = {"held_out.json": data.held_out_names(), "data.json": data.summary, "model.json": card}
        files["trained_on.json"] = data.trained_on()
        files["splits.json"] = splits = decisions.encoded([data.train, *data.evaluation])
        facts["split_digest"] = zlib.crc32(" ".join(each["rows"] for each in splits.values()).encode())
        accelerator.describe(facts=facts, files=files)


def explain(accelerator: Accelerator, model: torch.nn.Module, args: Namespace, data: Data) -> None:
    """Adds a table's `importance`, and the columns that give its target away, to the results."""
    if not data.evaluation:
        return
    model = accelerator.unwrap_model(model, keep_torch_compile=False)
    rows_trained = accelerator.updates * min(args.global_batch_size, len(data.train))
    facts: dict[str, Any] = {"importance": explaining.importance(model, data, rows_trained)}
    if names := explaining.giving_away(data):
        facts["giving_away"] = names
    accelerator.describe(facts=facts)


class Scoring:
    """The first split, which is validation if there is one, is scored every few epochs, and all are at the end."""

    def __init__(self, loaders: dict[str, DataLoader], period: int) -> None:
        self._loaders = list(loaders.items())
        self._period = period
        # How many of them the latest weights were scored on. A resume scores them again, for the report's panel.
        self._scored = 0

    def after_epoch(self, epoch: int) -> list[tuple[str, DataLoader]]:
        self._scored = 0 if epoch % self._period else 1
        return self._loaders[: self._scored]

    def at_end(self) -> list[tuple[str, DataLoader]]:
        return self._loaders[self._scored :]


def _evaluation_batch_size(split: Split, micro_batch: int | None, global_batch: int) -> int:
    return max(micro_batch or min(global_batch, _EVALUATION_BATCH), split.cheap_batch)


def _local_paths(args: Namespace) -> dict[str, Path]:
    """These may differ between machines. The data is compared by its content, once it is loaded."""
    given = {name: value for name, value in vars(args).items() if value and name[0] != "_"}
    return {name: Path(value) for name, value in given.items() if name == "data" or isinstance(value, Path)}


def _may_change(args: Namespace) -> set[str]:
    """Without a named folder, another micro-batch or a longer schedule is another run from its first step."""
    if args.output_dir or os.environ.get(CONTINUE):
        return options.MAY_CHANGE
    is_constant = args.schedule == "constant" and not args.warmup
    return options.MAY_CHANGE - ({"batch_size"} if is_constant else {"batch_size", "epochs"})
