"""What the shipped scripts' flags mean: the accelerator's arguments, the loaders, the length and what is scored when.

It uses only what any script can: the accelerator's public arguments and methods.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import InitProcessGroupKwargs
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from common import Accelerator, options
from common.accelerator import formats, tune_gpus
from common.data import Data, Split
from common.errors import UserError, refuse_if_any
from common.options import _own_flag
from common.sampling import ShuffledKeys

Transform = Callable[[Tensor, Namespace, Tensor | None], Tensor]
_EVALUATION_BATCH = 32  # per process, unless --batch-size is given or the samples are small


def accelerator_arguments(
    args: Namespace, all_parameters_used: bool = False, best: str | None = None
) -> dict[str, Any]:
    """`best` is the score that picks the best weights unless --best-by names another, as in "max:accuracy"."""
    bitwise = bool(_own_flag(args, "bitwise"))
    if torch.cuda.is_available():
        tune_gpus(bitwise)
    return {
        "run_dir": args.output_dir,
        "config": options._shared_by_machines(args),
        "allow_changed_model": bool(_own_flag(args, "allow_changed_model")),
        "best": _own_flag(args, "best_by") or best,
        "micro_batch": args.batch_size,
        "bitwise": bitwise,
        "bitwise_threads": _own_flag(args, "bitwise_threads", 1),
        "allow_unused_parameters": not all_parameters_used,
        "save_every": args.checkpoint_every_steps,
        "save_every_epochs": args.checkpoint_period,
        "save_every_minutes": args.checkpoint_minutes,
        "keep_checkpoints": args.keep_checkpoints,
        "log_every": args.log_every,
        "log_with": args.log_with,
        "kwargs_handlers": [InitProcessGroupKwargs(timeout=timedelta(seconds=args.timeout))],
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
        split.workers = _own_flag(args, "workers", 0)
    global_batch = _global_batch_size(args, formats.peek(accelerator.run_dir), accelerator.num_processes)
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

    Unless they are given, --epochs and --score-period are multiplied until a small data set makes `min_steps`.
    """
    if "epochs" not in args.given:
        factor = math.ceil(min_steps / (args.epochs * len(loader)))
        args.epochs *= factor
        if factor > 1 and "score_period" not in args.given:
            args.score_period *= factor
    schedule_steps = args.epochs * len(loader)
    if args.max_steps and "epochs" not in args.given:
        schedule_steps = max(schedule_steps, args.max_steps)
    steps = min(schedule_steps, args.max_steps or schedule_steps)
    return range(1, math.ceil(steps / len(loader)) + 1), schedule_steps


def describe_run(accelerator: Accelerator, args: Namespace, schedule_steps: int, data: Data | None = None) -> None:
    """Tells the run its flags, which a resume must repeat, and what predict.py needs to know of the data."""
    if getattr(args, "sync_batchnorm", False) and accelerator.device.type == "cpu":
        raise UserError("--sync-batchnorm needs GPUs. Leave it out on CPU.")
    parsing = options._parsing(args)
    accelerator.describe(
        flags=options.experiment(args),
        may_change=_free_flags(args, formats.peek(accelerator.run_dir)),
        command=[parsing["file"] or f"{args.script}.py", *parsing["argv"]],
        facts={"schedule_steps": schedule_steps},
    )
    if data:
        facts = {"data": data.source, "data_digest": data.digest}
        files = {"held_out.json": data.held_out_names(), "data.json": data.summary}
        card = {"task": data.task, "spec": data.spec}
        accelerator.describe(facts=facts | {"reading": data.reader_version}, files=files | {"model.json": card})


class Scoring:
    """The first split, which is validation if there is one, is scored every few epochs, and all are at the end."""

    def __init__(self, loaders: dict[str, DataLoader], period: int) -> None:
        self._loaders = list(loaders.items())
        self._period = period
        self._up_to_date = 0  # how many of them the latest weights were scored on

    def after_epoch(self, epoch: int) -> list[tuple[str, DataLoader]]:
        self._up_to_date = 0 if epoch % self._period else 1
        return self._loaders[: self._up_to_date]

    def at_end(self) -> list[tuple[str, DataLoader]]:
        return self._loaders[self._up_to_date :]


def _evaluation_batch_size(split: Split, micro_batch: int | None, global_batch: int) -> int:
    return max(micro_batch or min(global_batch, _EVALUATION_BATCH), split.cheap_batch)


def _global_batch_size(args: Namespace, earlier: dict[str, Any] | None, processes: int) -> int:
    """A run keeps its global batch on any number of processes."""
    asked = args.global_batch_size or (args.batch_size or 0) * processes
    if not asked:
        raise UserError("give --global-batch-size or --batch-size, or set one of them in the script's recipe.")
    if not (earlier and earlier["options"].get("script") == args.script):
        return asked
    kept = earlier["global_batch_size"]
    same_flag = args.batch_size == earlier.get("flags", earlier["options"]).get("batch_size")
    if asked != kept and (args.global_batch_size or not same_flag):
        flag = "--global-batch-size" if args.global_batch_size else f"--batch-size × {processes} processes"
        heading = f"{args.output_dir} holds a different run. Repeat its command, or choose another --output-dir:"
        refuse_if_any([f"{flag} is {asked}, but the global batch is {kept} in that run"], heading)
    return kept


def _free_flags(args: Namespace, earlier: dict[str, Any] | None) -> set[str]:
    """Those that a resume may change. The data and the global batch are compared by what they come to."""
    added = options._added(args)
    free = {"data", "global_batch_size", *options.LENGTH, *({"score_period", "best_by"} & added.keys())}
    if not _own_flag(args, "bitwise"):
        free.add("batch_size")
    if earlier:  # a flag that only one side has contradicts nothing, unless it is new and has been set
        ours = options.experiment(args)
        one_sided = ours.keys() ^ earlier.get("flags", earlier["options"]).keys()
        free |= {name for name in one_sided if ours.get(name) == added.get(name, ours.get(name))} - {"script"}
    return free
