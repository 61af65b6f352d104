"""`tools.Shard` and `tools.combined_scores`: each process scores whole batches of its own, with no prepared loader."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device

from common._core.batches.loader import require_whole
from common._core.batches.randomness import reseed
from common._core.processes.watch import watch
from common.data import Split
from common.errors import UserError
from common.metrics import Metrics
from common.training import _evaluation_batch_size


class Shard:
    """This process's batches of a split."""

    def __init__(self, accelerator: Accelerator, split: Split, batch_size: int | None, global_batch: int) -> None:
        self.accelerator = accelerator
        self.split = split
        self.size = _evaluation_batch_size(split, batch_size, global_batch)
        starts = range(0, len(split), self.size)
        self.numbers = range(accelerator.process_index, len(starts), accelerator.num_processes)
        batches = [list(range(len(split))[starts[number] :][: self.size]) for number in self.numbers]
        self.loader = split.loader(batches, accelerator.device)

    def batches(self, seed: int, on_stop: Callable[[], None] | None = None) -> Iterator[Any]:
        """A run stops when its epoch's closing code is over, so `on_stop` is not called."""
        device = self.accelerator.device
        done = 0
        for number, batch in zip(self.numbers, self.loader):
            reseed(seed, number, device=device)
            yield send_to_device(batch, device, non_blocking=device.type == "cuda")
            watch.note_progress()
            done += 1
        require_whole(self.split, done, len(self.numbers))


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
