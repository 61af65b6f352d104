"""`Run`, which stands beside Accelerate's own accelerator: an adapter on the core."""

import contextlib
import gc
import importlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from common import training
from common._core.batches.loader import Loader
from common._core.display.console import Progress
from common._core.processes.watch import watch
from common._core.record.folder import RunFolder
from common._core.record.journal import RESERVED, Journal
from common._core.run.epoch import Stage
from common._core.run.position import Length
from common._core.run.run import Phase
from common._core.saving import formats
from common._core.saving.state import TrainingState, inner_optimizer, parameters_of
from common._released.adapted import AdaptedRun, Adopted, count_micro_batches
from common._released.plan import Plan
from common._released.rates import Rates
from common.data import Data, Split
from common.errors import UserError, warn
from common.metrics import Metrics
from common.sampling import StepSampler

__path__: list[str] = []  # copied scripts import modules from under `common.run`
_stored = importlib.import_module("common._released.scoring")
_evaluation = _stored

Batch = Any
FOREIGN_LOADER = (
    "the training loop must be `for batch, share in run.batches(loader)`, with a prepared loader that has as many "
    "batches as run.train_loader(). Otherwise the same result on any number of processes and exact resume would be "
    "lost. common.Accelerator takes any loader."
)


class StopFlag:
    made = property(lambda _: watch.stop_requested, lambda _, made: setattr(watch, "stop_requested", made))


class Run:
    """Continues the run in `args.output_dir`, or starts it. Every process makes the same calls."""

    def __init__(self, accelerator: Any, args: Namespace, data: Data) -> None:
        self.accelerator = accelerator
        self.args = args
        self.data = data
        arguments = training.accelerator_arguments(args, all_parameters_used=True)
        Adopted.adopt(accelerator, arguments | {"run_dir": Path(args.output_dir)})
        plan = Plan(accelerator, args, data)
        self._plan = plan
        self.schedule_steps = plan.schedule_steps
        self.last_step = plan._last_step
        processes = accelerator.num_processes
        self.sampler = StepSampler(len(data.train), plan._global_batch, processes, args.batch_size, args.seed)
        accelerator.gradient_accumulation_steps = self.sampler.accumulation
        self.folder = RunFolder(accelerator.run_dir)
        self.journal = Journal()
        self.stop = StopFlag()
        self.first_step = (formats.peek(accelerator.run_dir) or {}).get("steps", 0)
        self.scored: dict[str, Metrics] = {}
        self._core: Any = None
        self._loaders: dict[int, Loader] = {}
        self._values: dict[str, list[tuple[Tensor, float]]] = {}  # of this step's micro-batches
        self._batch_ended = False
        self._batches_read = False

    @property
    def step(self) -> int:
        return self._core.position.updates if self._core else self.first_step

    @property
    def epoch(self) -> int:
        return self._core.epoch.number if self._core else 0

    @property
    def progress(self) -> Any:
        return self._core.record.progress if self._core else Progress(0, visible=self.accelerator.is_main_process)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:
            if self._core:
                self._core.close(failed=True)
        elif not self._core:
            raise UserError(FOREIGN_LOADER)
        else:
            unscored = [split.name for split in self.data.evaluation if split.name not in self.scored]
            if self._core.phase is Phase.LOOP_LEFT and self.scored and unscored:
                warn(f"the loop ended before {unscored[0]} was scored. After it, splits_to_score gives every split.")
            self._core.finish()

    def train_loader(self) -> DataLoader:
        return self._plan.loader

    def epochs(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, weights: nn.Module | None = None
    ) -> Iterator[int]:
        accelerator = self.accelerator
        state = accelerator._state([model, *accelerator._models], [optimizer, *accelerator._optimizers], weights)
        self.model = model
        self.optimizer = optimizer
        self.network = state.scored
        rates = self._adopt(state)
        for each in list(accelerator._dataloaders):  # so that a resume can replay their samplers
            if getattr(each, "source", None) is not None:
                with contextlib.suppress(UserError):
                    self._loader_from(each.source)
        loader = self._loader_from(self._plan.loader)
        length = Length(self._plan.epochs, self.last_step, loader.length, 1)
        run = AdaptedRun(accelerator, accelerator._evaluations, state, loader, length)
        self._core = run
        accelerator._run = run
        run.updates.rates = rates
        self.folder = run.record.folder
        self.journal = run.record.journal
        self.first_step = run.record.first_step
        with contextlib.closing(run.remaining_epochs()) as epochs:  # type: ignore[type-var]
            for epoch in epochs:
                self._train_mode()
                self._batches_read = False
                yield epoch
                if not self._batches_read:
                    raise UserError(FOREIGN_LOADER)

    def _adopt(self, state: TrainingState) -> Rates:
        """Finds what was made before the accelerator was ours, or was never given to it."""
        accelerator = self.accelerator
        prepared = accelerator._prepared
        prepared.compiled = hasattr(self.model, "_orig_mod")
        objects = gc.get_objects()
        kinds = DistributedDataParallel, LRScheduler, torch.optim.Optimizer
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
        alive: list[Any] = [getattr(self.model, "_orig_mod", self.model)]
        alive += [each for each in objects if type(each) in wanted]
        prepared.replicas = [each for each in prepared.replicas if each.ddp.module in state.models]
        for each in alive:
            if isinstance(each, DistributedDataParallel) and each.module in state.models:
                prepared.add_model(each)
        for scheduler in accelerator._schedulers:
            scheduler.split_batches = True
        accelerator.gradient_state.plugin_kwargs["adjust_scheduler"] = False

        schedulers = [each for each in alive if isinstance(each, LRScheduler)]
        schedulers = [each for each in schedulers if inner_optimizer(each.optimizer) in state.optimizers]
        saved = [*state.optimizers, *state.others.values()]
        scheduled = [inner_optimizer(each.optimizer) for each in saved if hasattr(each, "optimizer")]
        unsaved: list[Any] = [each for each in schedulers if inner_optimizer(each.optimizer) not in scheduled]
        ours = set(state.module_parameters())
        for each in alive:
            is_optimizer = isinstance(each, torch.optim.Optimizer) and not hasattr(each, "optimizer")
            if is_optimizer and each not in saved and ours.intersection(parameters_of(each)):
                unsaved.append(each)
        for name in {type(each).__name__ for each in unsaved}:
            warn(f"{name} will not be saved, so a resumed run would start it afresh. Pass it to accelerator.prepare.")
        return Rates(state, schedulers, self.args, self.schedule_steps)

    def _loader_from(self, source: DataLoader) -> Loader:
        accelerator = self.accelerator
        if id(source) not in self._loaders:
            shard = accelerate.Accelerator.prepare_data_loader
            self._loaders[id(source)] = Loader(source, lambda inner: shard(accelerator, inner), accelerator._iterate)
            accelerator._prepared.loaders.append(self._loaders[id(source)])
        return self._loaders[id(source)]

    def _train_mode(self) -> None:
        """Only a model that is wholly in evaluation mode: otherwise the modes are the script's own."""
        if not any(layer.training for layer in self._core.state.models[0].modules()):
            self.model.train()

    def batches(self, loader: DataLoader) -> Iterator[tuple[Batch, float]]:
        """Yields each batch with the share that turns its summed loss into its part of the update's mean."""
        run = self._core
        source = getattr(loader, "source", None)
        self._batches_read = True
        if not run or source is None or len(source) != len(self._plan.loader):
            raise UserError(FOREIGN_LOADER)
        if (sampler := vars(loader)["unseeded"]) is not None:
            sampler.generator = None  # Accelerate has lent it one, but only if there are several processes
        if run.loader is not (own := self._loader_from(source)):
            run.loader = own
            own.set_epoch(run.position.epochs)
        if run.epoch.stage is not Stage.OPENING:
            return
        if run.epoch.reopening:  # first, since the checkpoint has the modes too
            run.epoch.reopening.restore()
            run.epoch.reopening = None
        self._train_mode()
        with contextlib.closing(run.epoch.start_training_loop()) as batches:
            for batch in batches:
                micro_batch = run.updates.body.micro_batch
                if micro_batch.first:
                    run.updates.rates.set_for(self.step)
                    targets = len(micro_batch.batch)
                    if isinstance(source.dataset, Split):
                        targets = source.dataset.count_targets(np.array(micro_batch.batch))
                self._batch_ended = False
                yield batch, count_micro_batches(run) / max(1, targets) * micro_batch.part.weight
                if not self._batch_ended:
                    raise UserError("call run.end_batch(loss) for every batch.")

    def end_batch(self, loss: Tensor, **values: Tensor | float) -> None:
        """Notes the loss, and other named values for the log. The run logs, saves and stops after the loop body."""
        run = self._core
        self._batch_ended = True
        if not (run and run.updates.body):
            raise UserError(FOREIGN_LOADER)
        run.epoch.note_backward()
        micro_batch = run.updates.body.micro_batch
        weight = 1 / count_micro_batches(run) if micro_batch.part.weight or not run.prepared.settings.bitwise else 0
        for name, value in {"loss": loss, **values}.items():
            value = value if isinstance(value, Tensor) else torch.tensor(float(value))
            if name in RESERVED or value.numel() != 1:
                raise UserError(f"end_batch takes single numbers, under other names than {RESERVED}: see {name}.")
            self._values.setdefault(name, []).append((value.detach().clone(), weight))
        if not micro_batch.last:
            return
        for name, given in self._values.items():
            mean = 1 / (len(given) * run.prepared.processes)  # for one that only some micro-batches give
            for value, weight in given:
                share = weight if len(given) == micro_batch.per_process else mean
                run.prepared.news.add_loss(run.updates.number, name, value, share)
        self._values = {}
        run.updates.count()

    def splits_to_score(self) -> list[Split]:
        return self._plan.splits_to_score(self.epoch)

    @contextlib.contextmanager
    def evaluating(self, split: Split, metrics: Metrics) -> Iterator[tuple[Any, Iterator[Batch]]]:
        with self._plan.evaluating(split, metrics) as model_and_batches:
            yield model_and_batches
        self.scored[split.name] = metrics
