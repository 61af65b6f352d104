"""`Run`, which stands beside Accelerate's own accelerator: an adapter on the core."""

import contextlib
import gc
import importlib
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import accelerate
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from common import Accelerator, training
from common._core.batches.loader import Loader
from common._core.processes.watch import watch
from common._core.record.journal import RESERVED, Row
from common._core.run import run as core
from common._core.saving.state import TrainingState, inner_optimizer, parameters_of
from common._core.updates.replicas import Replica
from common._core.updates.updates import Tally, Updates
from common._released.rates import Rates
from common.data import Data, Split
from common.errors import UserError, warn
from common.metrics import Metrics
from common.sampling import StepSampler

__path__: list[str] = []  # copied scripts import modules from under `common.run`
_stored = _evaluation = importlib.import_module("common._released.scoring")

Batch = Any
FOREIGN_LOADER = (
    "the training loop must be `for batch, share in run.batches(loader)`, with a prepared loader that has as many "
    "batches as run.train_loader(). Otherwise the same result on any number of processes and exact resume would be "
    "lost. common.Accelerator takes any loader."
)


class Adopted(Accelerator):
    """What a script's accelerator is turned into. Most of it stays Accelerate's own, as the script expects."""

    plain: Any = accelerate.Accelerator
    gather, gather_for_metrics, reduce, log = plain.gather, plain.gather_for_metrics, plain.reduce, plain.log
    prepare_optimizer, prepare_scheduler = plain.prepare_optimizer, plain.prepare_scheduler
    register_for_checkpointing, skip_first_batches = plain.register_for_checkpointing, plain.skip_first_batches
    end_training = plain.end_training

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        sampler = getattr(data_loader.batch_sampler, "sampler", None)
        unseeded = sampler if getattr(sampler, "generator", False) is None else None
        prepared = self.plain.prepare_data_loader(self, data_loader, *args, **kwargs)
        vars(prepared).setdefault("unseeded", unseeded)
        vars(prepared).setdefault("source", data_loader)  # `Run.batches` goes back to it
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:  # type: ignore[override]
        if not (turn := self._run.training_turn):
            return self.plain.backward(self, loss, **kwargs)
        weight = 1 / parts(self._run) if turn.mine.weight else 0  # the loss has its share already
        self._run.updates.backward(loss, weight, None, kwargs)


def parts(run: core.Run) -> int:
    turn: Any = run.training_turn
    return turn.real if run.settings.bitwise else turn.turns * run.cut.processes


class VisibleUpdates(Updates):
    """Gradients add up in `.grad`, where a script may look at them in any pass."""

    accumulating: list[nn.Parameter] = []

    def backward_aside(self, tally: Tally, loss: Tensor, weight: float, total: float, options: dict[str, Any]) -> None:
        if any(parameter.grad is None for parameter in self.accumulating):
            raise UserError(
                "zero_grad threw away the gradients of this update's earlier passes. Call it after optimizer.step(), "
                "or give each process one pass: leave out --batch-size."
            )
        if self.compiled and self.turn.number < self.processes and self.backwards == 1:  # as in `Updates.add_to`
            for parameter in self.state.models[0].parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self.differentiate(loss, weight, options)

    def end_pass(self) -> None:
        super().end_pass()
        self.accumulating = []
        for optimizer in [] if self.closing else self.state.optimizers:
            self.accumulating += [each for each in parameters_of(optimizer) if each.grad is not None][:1]


class AdaptedRun(core.Run):
    """`end_batch` counts the steps, and the script may call `loss.backward()` or step whatever it likes."""

    rates: Rates

    def make_updates(self) -> Updates:
        if self.settings.bitwise:
            return super().make_updates()
        return VisibleUpdates(self.accelerator, self.state, self.replicas, self.compiled)

    def note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self.training_turn and optimizer in self.state.optimizers:
            self.rates.note_step(optimizer)
            self.note_rates(optimizer)

    def end_pass(self) -> None:
        self.updates.end_pass()
        self.turn = self.training_turn = None
        watch.note_progress()

    def results(self) -> Row:
        """The flags of the optimizer and the schedule say what the script has really used."""
        results, args = super().results(), self.rates.args
        used = dict(flags := results["options"], data=results["data"])
        if self.rates.overridden:
            used |= {"schedule": "the script's own", "warmup": None}
        for optimizer, described in zip(self.state.optimizers[:1], results["optimizers"]):
            group = described["groups"][0]
            if not self.rates.has_flags_rate:
                used["lr"] = group.get("max_lr", group.get("lr"))
            if not getattr(optimizer, "follows_flags", False):
                used |= {"optimizer": described["type"].lower(), "weight_decay": group.get("weight_decay")}
                used["momentum"] = group.get("momentum")
        used = {name: used[name] for name in flags if hasattr(args, name)}
        return results if used == flags else results | {"options": used, "flags": flags}


class StopFlag:
    made = property(lambda _: watch.stop_requested, lambda _, made: setattr(watch, "stop_requested", made))


class Run:
    """Continues the run in `args.output_dir`, or starts it. Every process makes the same calls."""

    def __init__(self, accelerator: Any, args: Namespace, data: Data) -> None:
        self.accelerator, self.args, self.data = accelerator, args, data
        if not isinstance(accelerator, Adopted):
            own_class = () if type(accelerator) in Adopted.__mro__ else (type(accelerator),)
            accelerator.__class__ = type("Accelerator", (*own_class, Adopted), {})
        accelerator._allows_unused = False
        self._core = accelerator._run = AdaptedRun(accelerator, training._settings(args))
        self._plan = plan = training.Plan(accelerator, args, data)
        self.schedule_steps, self.last_step = plan.schedule_steps, self._core.settings.last_step
        self.sampler = StepSampler(
            len(data.train), plan._global_batch, accelerator.num_processes, args.batch_size, args.seed
        )
        accelerator.gradient_accumulation_steps = self.sampler.accumulation
        records = self._core.records
        self.folder, self.journal, self.stop = records.folder, records.journal, StopFlag()
        self.first_step = (records.earlier.progress or {}).get("steps", 0)
        self.scored: dict[str, Metrics] = {}
        self._loaders: dict[int, Loader] = {}
        self._values: dict[str, list[tuple[Tensor, float]]] = {}  # of this step's passes
        self._batch_ended = self._batches_read = False

    @property
    def step(self) -> int:
        return self._core.position.updates if self._core.begun else self.first_step

    @property
    def epoch(self) -> int:
        return self._core.epoch

    @property
    def progress(self) -> Any:
        return self._core.progress

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        refusal = UserError.latest
        if kind is not None:
            self._core.close()
            UserError.latest = refusal
        elif not self._core.begun:
            raise UserError(FOREIGN_LOADER)
        else:
            unscored = [split.name for split in self.data.evaluation if split.name not in self.scored]
            if self._core.ended_early and self.scored and unscored and not self._core.finished_before:
                warn(f"the loop ended before {unscored[0]} was scored. After it, splits_to_score gives every split.")
            self._core.finish()

    def train_loader(self) -> DataLoader:
        return self._plan.loader

    def epochs(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, weights: nn.Module | None = None
    ) -> Iterator[int]:
        accelerator, run = self.accelerator, self._core
        state = accelerator._state([model, *accelerator._models], [optimizer, *accelerator._optimizers], weights)
        self.model, self.optimizer, self.network = model, optimizer, state.scored
        self._adopt(state)
        prepared = (each for each in accelerator._dataloaders if getattr(each, "source", None) is not None)
        for each in prepared:  # so that a resume can replay their samplers
            with contextlib.suppress(UserError):
                self._loader_from(each.source)
        run.begin(self._loader_from(self._plan.loader), self._plan.epochs, state)
        with contextlib.closing(run.remaining_epochs()) as epochs:  # type: ignore[type-var]
            for epoch in epochs:
                self._train_mode()
                self._batches_read = False
                yield epoch
                if not self._batches_read:
                    raise UserError(FOREIGN_LOADER)

    def _adopt(self, state: TrainingState) -> None:
        """Finds what was made before the accelerator was ours, or was never given to it."""
        accelerator, run = self.accelerator, self._core
        objects = gc.get_objects()
        kinds = DistributedDataParallel, LRScheduler, torch.optim.Optimizer
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
        alive: list[Any] = [
            getattr(self.model, "_orig_mod", self.model),
            *(each for each in objects if type(each) in wanted),
        ]
        run.compiled = hasattr(self.model, "_orig_mod")
        run.replicas = [each for each in run.replicas if each.ddp.module in state.models]
        for each in alive:
            is_replica = isinstance(each, DistributedDataParallel) and each.module in state.models
            if is_replica and all(each is not known.ddp for known in run.replicas):
                run.replicas.append(Replica(each, allows_unused=False))
        for prepared in accelerator._schedulers:
            prepared.split_batches = True
        accelerator.gradient_state.plugin_kwargs["adjust_scheduler"] = False

        schedulers = [
            x for x in alive if isinstance(x, LRScheduler) and inner_optimizer(x.optimizer) in state.optimizers
        ]
        saved, ours = [*state.optimizers, *state.others.values()], set(state.module_parameters())
        scheduled = [inner_optimizer(each.optimizer) for each in saved if hasattr(each, "optimizer")]
        unsaved: list[Any] = [each for each in schedulers if inner_optimizer(each.optimizer) not in scheduled]
        optimizers = [
            each for each in alive if isinstance(each, torch.optim.Optimizer) and not hasattr(each, "optimizer")
        ]
        unsaved += [each for each in optimizers if each not in saved and ours.intersection(parameters_of(each))]
        for name in {type(each).__name__ for each in unsaved}:
            warn(f"{name} will not be saved, so a resumed run would start it afresh. Pass it to accelerator.prepare.")
        run.rates = Rates(state, schedulers, self.args, self.schedule_steps)

    def _loader_from(self, source: DataLoader) -> Loader:
        if id(source) not in self._loaders:
            shard = accelerate.Accelerator.prepare_data_loader
            self._loaders[id(source)] = Loader(source, lambda inner: shard(self.accelerator, inner), self._core.iterate)
            self._core.loaders.append(self._loaders[id(source)])
        return self._loaders[id(source)]

    def _train_mode(self) -> None:
        """Only a model that is wholly in evaluation mode: otherwise the modes are the script's own."""
        if not any(layer.training for layer in self._core.state.models[0].modules()):
            self.model.train()

    def batches(self, loader: DataLoader) -> Iterator[tuple[Batch, float]]:
        """Yields each batch with the share that turns its summed loss into its part of the update's mean."""
        run, source, self._batches_read = self._core, getattr(loader, "source", None), True
        if source is None or len(source) != len(self._plan.loader):
            raise UserError(FOREIGN_LOADER)
        if (sampler := vars(loader)["unseeded"]) is not None:
            sampler.generator = None  # Accelerate has lent it one, but only if there are several processes
        if run.loader is not (own := self._loader_from(source)):
            run.loader, run.cut = own, run.cut_for(own)
            own.set_epoch(run.position.epochs)
        run.end_reopening()
        self._train_mode()
        if run.epoch_trained:
            return
        with contextlib.closing(run.train(own)) as batches:  # type: ignore[type-var]
            for batch in batches:
                turn: Any = run.training_turn
                if turn.number < run.cut.processes:
                    run.rates.set_for(self.step)
                    is_ours = isinstance(source.dataset, Split)
                    targets = source.dataset.count_targets(np.array(turn.batch)) if is_ours else len(turn.batch)
                self._batch_ended = False
                yield batch, parts(run) / max(1, targets) * turn.mine.weight
                if not self._batch_ended:
                    raise UserError("call run.end_batch(loss) for every batch.")

    def end_batch(self, loss: Tensor, **values: Tensor | float) -> None:
        """Notes the loss, and other named values for the log. The run logs, saves and stops after the loop body."""
        run, self._batch_ended = self._core, True
        if not (turn := run.training_turn):
            raise UserError(FOREIGN_LOADER)
        weight = 1 / parts(run) if turn.mine.weight or not run.settings.bitwise else 0
        for name, value in {"loss": loss, **values}.items():
            value = value if isinstance(value, Tensor) else torch.tensor(float(value))
            if name in RESERVED or value.numel() != 1:
                raise UserError(f"end_batch takes single numbers, under other names than {RESERVED}: see {name}.")
            self._values.setdefault(name, []).append((value.detach(), weight))
        if turn.last:
            for name, passes in self._values.items():
                for value, weight in passes:  # one that only some passes give is their mean
                    mean = 1 / (len(passes) * run.cut.processes)
                    run.log.losses.add((run.step, name), value, weight if len(passes) == turn.turns else mean)
            self._values = {}
            run.count_update()

    def splits_to_score(self) -> list[Split]:
        return self._plan.splits_to_score(self.epoch)

    @contextlib.contextmanager
    def evaluating(self, split: Split, metrics: Metrics) -> Iterator[tuple[Any, Iterator[Batch]]]:
        with self._plan.evaluating(split, metrics) as model_and_batches:
            yield model_and_batches
        self.scored[split.name] = metrics
