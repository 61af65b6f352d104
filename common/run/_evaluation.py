"""Scoring one split, in batches that do not depend on the number of processes."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from torch import nn

from common._system.signals import StopRequest
from common.data import Split
from common.errors import UserError
from common.metrics import Metrics
from common.run._meetings import Meetings
from common.sampling import _reseed

DEFAULT_BATCH = 32


class Shard:
    """This process's batches of a split."""

    def __init__(self, accelerator: Accelerator, split: Split, batch_size: int | None, global_batch: int) -> None:
        self.accelerator, self.split = accelerator, split
        self.size = max(batch_size or min(global_batch, DEFAULT_BATCH), split.cheap_batch)
        batches = [list(range(len(split))[start : start + self.size]) for start in range(0, len(split), self.size)]
        self.count = len(batches)
        stand_ins = [[0]] * (-len(batches) % accelerator.num_processes)
        self.loader = accelerator.prepare(split.loader(batches + stand_ins, accelerator.device))

    def batches(self, seed: int, stop: StopRequest | None = None, on_stop: Callable[[], None] = print) -> Iterator[Any]:
        accelerator = self.accelerator
        meetings = Meetings(accelerator, stop) if stop else None
        for turn, batch in enumerate(self.loader):
            if (number := turn * accelerator.num_processes + accelerator.process_index) < self.count:
                _reseed(seed, number, device=accelerator.device)
                yield batch
            if meetings:
                meetings.samples += self.size
                if meetings.due() or turn + 1 == len(self.loader):
                    meetings.hold()
                    if meetings.stopping:
                        on_stop()


@contextlib.contextmanager
def as_saved(modules: Sequence[nn.Module]) -> Iterator[None]:
    """In evaluation mode, with the first process's buffers, and without autocast, which saved weights won't have."""
    modes = {layer: layer.training for module in modules for layer in module.modules()}
    with contextlib.ExitStack() as stack, torch.no_grad():
        backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        for backend in backends:  # scores are in full float32
            stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = False
        for module in modules:
            for buffer in module.buffers():
                broadcast(buffer)
            if hasattr(module.eval(), "_original_forward"):
                stack.enter_context(mock.patch.object(module, "forward", module._original_forward))
        yield
    for layer, training in modes.items():
        layer.training = training


def combined_scores(metrics: Metrics) -> dict[str, Any]:
    """Plain data, and the same on every process."""
    metrics.combine_processes()
    everyone = gather_object([json.dumps(metrics.scores(), default=lambda value: value.tolist())])
    if len(set(everyone)) > 1 or (len(everyone) > 1 and not metrics.sums and _combines_only_sums(metrics)):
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


def _combines_only_sums(metrics: Metrics) -> bool:
    return type(metrics).combine_processes is Metrics.combine_processes
