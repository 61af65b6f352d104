"""What a script has prepared, and all that exists before its run begins."""

from contextlib import closing
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..batches import randomness, seeding
from ..batches.loader import Loader
from ..batches.micro_batches import Splitter
from ..batches.randomness import SeedKey
from ..processes.group import copy_from_main, from_main
from ..settings import Arguments
from .optimizer import Optimizer
from .pending import PendingLogs
from .position import Position
from .replicas import Replica


class Prepared:
    """It owns no folder, hook or signal. A script may evaluate and log before `epochs()`, so the position and the
    rows for the log begin here."""

    def __init__(self, accelerator: Accelerator, settings: Arguments) -> None:
        self.settings = settings
        self.device: torch.device = accelerator.device
        self.rank: int = accelerator.process_index
        self.processes: int = accelerator.num_processes
        self.loaders: list[Loader] = []
        self.replicas: list[Replica] = []
        self.optimizers: list[Optimizer] = []
        self.seed = 0
        self.is_seeded = True  # by the script
        self.loaded_own_state = ""  # the folder, if load_state has read what this script saved within its loop
        self.position = Position()
        self.pending = PendingLogs()

    def follow_seed(self) -> None:
        self.seed = from_main(randomness.adopt_seed())
        self.is_seeded = self.seed != 0 or seeding.has_script_seeded_torch()

    def add_model(self, model: nn.Module) -> None:
        # Regional compilation returns a copy of DDP's wrapper, and that is the one which runs.
        ddp = model if isinstance(model, DistributedDataParallel) else getattr(model, "_orig_mod", None)
        if isinstance(ddp, DistributedDataParallel) and all(ddp is not each.ddp for each in self.replicas):
            for buffer in ddp.buffers():  # DDP leaves this out, since it is told not to send them in every step
                copy_from_main(buffer)
            self.replicas.append(Replica(ddp, self.settings.allow_unused_parameters))

    def evaluation_splitter(self, loader: Loader) -> Splitter:
        limit = getattr(loader, "micro_batch", self.settings.micro_batch)
        return Splitter(self.processes, limit, bitwise=self.settings.bitwise)

    def micro_batches(
        self, loader: Loader, order: SeedKey, noise: SeedKey, splitter: Splitter, first_batch: int = 0
    ) -> closing[Any]:
        """One loop over a loader. It is noted where a resume has to draw its order again."""
        sampling = None
        if loader.stateful and loader in self.loaders:
            sampling = [self.loaders.index(loader), *order]
            self.position.samplings.append(sampling)

        def note_cut(last: int) -> None:
            self.position.last_drawn[str(sampling)] = last

        return closing(loader.micro_batches(order, noise, splitter, self.rank, first_batch, note_cut))  # type: ignore[type-var]
