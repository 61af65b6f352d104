"""Scoring one of our splits, in batches that do not depend on the number of processes."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from torch import nn

from common._core.batches.loader import require_whole
from common._core.batches.randomness import reseed
from common._core.processes.check_ins import CheckIns
from common._core.processes.group import copy_from_main
from common._core.processes.watch import watch
from common.data import Split
from common.errors import UserError
from common.metrics import Metrics

DEFAULT_BATCH = 32


class Shard:
    """This process's batches of a split."""

    def __init__(self, accelerator: Accelerator, split: Split, batch_size: int | None, global_batch: int) -> None:
        self.accelerator, self.split = accelerator, split
        self.size = max(batch_size or min(global_batch, DEFAULT_BATCH), split.cheap_batch)
        starts = range(0, len(split), self.size)
        self.numbers = range(accelerator.process_index, len(starts), accelerator.num_processes)
        self.turns = len(starts[:: accelerator.num_processes])
        batches = [list(range(len(split))[starts[number] :][: self.size]) for number in self.numbers]
        self.loader = split.loader(batches, accelerator.device)

    def batches(self, seed: int, on_stop: Callable[[], None] | None = None) -> Iterator[Any]:
        device, check_ins = self.accelerator.device, CheckIns(self.accelerator.num_processes)
        batches = iter(self.loader)
        for turn in range(self.turns):
            if turn < len(self.numbers):
                if (batch := next(batches, None)) is None:
                    require_whole(self.split, turn, len(self.numbers))
                reseed(seed, self.numbers[turn], device=device)
                yield send_to_device(batch, device, non_blocking=device.type == "cuda")
            watch.note_progress()
            check_ins.samples += self.size
            if on_stop and (check_ins.due() or turn + 1 == self.turns):
                check_ins.hold(f"turn {turn} of the {self.split.name} split")
                if check_ins.stopping:
                    on_stop()


@contextlib.contextmanager
def as_saved(modules: Sequence[nn.Module]) -> Iterator[None]:
    """In evaluation mode, with the first process's buffers, and without autocast, which saved weights won't have."""
    with contextlib.ExitStack() as undo, torch.no_grad(), full_float32():
        for module in modules:
            for layer in module.modules():
                undo.callback(setattr, layer, "training", layer.training)
            for buffer in module.buffers():
                copy_from_main(buffer)
            module.eval()
            if hasattr(module, "_original_forward"):  # private: Accelerate's own way back cannot be undone
                undo.callback(setattr, module, "forward", module.forward)
                module.forward = module._original_forward  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Reading `allow_tf32` raises once a script has set `fp32_precision`. Setting it sets both."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    operations: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    before = [each.fp32_precision for each in operations]
    cuda.matmul.allow_tf32 = cudnn.allow_tf32 = False
    for each in operations:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        cuda.matmul.allow_tf32, cudnn.allow_tf32 = before[0] == "tf32", before[1] == "tf32"
        for each, precision in zip(operations, before):
            each.fp32_precision = precision


def combined_scores(metrics: Metrics) -> dict[str, Any]:
    """Plain data, and the same on every process."""
    metrics.combine_processes()
    everyone = gather_object([json.dumps(metrics.scores(), default=lambda value: value.tolist())])
    combines_only_sums = type(metrics).combine_processes is Metrics.combine_processes
    if len(set(everyone)) > 1 or (len(everyone) > 1 and not metrics.sums and combines_only_sums):
        raise UserError(
            f"{type(metrics).__name__} scores only each process's own samples. Pass whatever it adds up to "
            "self.add_sums, and read it from self.sums: those are combined."
        )
    return json.loads(everyone[0])


def merit(metrics: Metrics, scores: dict[str, Any], best_by: str | None) -> float | None:
    """Higher is better. None where the score is undefined."""
    direction, name = best_by.split(":", 1) if best_by else (None, metrics.headline)
    if direction is None and type(metrics).merit is not Metrics.merit:
        return float(metrics.merit())
    if name not in scores or isinstance(scores[name], dict | list):
        if not direction and name == "loss":  # nothing was asked for
            return None
        raise UserError(f"there is no score {name} to pick the best weights by. There are: {', '.join(scores)}.")
    try:
        return {"max": 1, "min": -1}[direction] * scores[name] if direction else metrics._merit_of(scores)
    except TypeError:
        return None


def uncertainty(metrics: Metrics, split: str) -> str:
    """A sentence, if the split has few samples."""
    return "".join(
        f"With only {metrics.sums['samples']:,} {split} samples, {name} is uncertain: {low:.3g} to {high:.3g} "
        "(95% interval)."
        for name, (low, high) in metrics._interval().items()
    )


def panel(metrics: Metrics, split: str) -> tuple[str, str, Callable[[Any], None] | None]:
    """What the report takes of the metrics."""
    draws = type(metrics).draw is not Metrics.draw
    return split, metrics.headline, (lambda figure: metrics.draw(figure, split)) if draws else None
