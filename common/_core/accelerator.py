"""Accelerate's `Accelerator`, under which a script means on N processes, and after a kill, what it means on one."""

import atexit
import contextlib
import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import (
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    InitProcessGroupKwargs,
    gather_object,
)
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from .batches import gathering
from .batches.loader import Loader
from .errors import UserError, refuse_if_any, warn_once
from .processes import launch
from .record.journal import plain
from .run.run import Run
from .saving.state import TrainingState, parameters_of
from .settings import Settings, differences
from .updates.optimizer import Optimizer
from .updates.replicas import Replica

SHARDING = "deepspeed_plugin deepspeed_plugins fsdp_plugin megatron_lm_plugin torch_tp_plugin parallelism_config"


class Accelerator(accelerate.Accelerator):
    """Takes Accelerate's own arguments, and:

    run_dir      the run's folder; by default runs/SCRIPT-HASH, from the config
    config       what makes this run this run; by default the command's arguments
    micro_batch  the most samples in one forward pass; the loop's body runs once per pass
    bitwise      the same bytes on any number of processes; it needs micro_batch
    save_every   also save every N updates
    best         "max:NAME" or "min:NAME": the logged score that picks best.safetensors
    """

    def __init__(
        self,
        *args: Any,
        run_dir: str | Path | None = None,
        config: Any = None,
        micro_batch: int | None = None,
        bitwise: bool = False,
        save_every: int | None = None,
        best: str | None = None,
        _settings: Settings | None = None,
        **kwargs: Any,
    ) -> None:
        asked: dict[str, Any] = {
            "micro_batch": micro_batch,
            "bitwise": bool(bitwise),
            "save_every": save_every,
            "best": best,
        }
        settings = dataclasses.replace(_settings or Settings(), run_dir=Path(run_dir or "").expanduser(), **asked)
        settings.config = settings.as_config(config)
        settings.run_dir = settings.run_dir if run_dir else settings.default_run_dir()
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        refuse_if_any(faults_in(settings, arguments), "Accelerator cannot take these arguments:")
        handlers = {type(each): each for each in arguments.get("kwargs_handlers") or []}
        self._allows_unused = DistributedDataParallelKwargs not in handlers
        super().__init__(**completed(arguments, handlers, settings))
        launch.after_accelerator(self, settings.bitwise, settings.bitwise_threads)
        refuse_other_configs(settings.config | asked, config)
        self._run = Run(self, settings)

    @property
    def updates(self) -> int:
        """How many updates are done. Unlike `enumerate`, it survives a resume."""
        return self._run.position.updates

    def epochs(self, loader: Any, epochs: int | Iterable[int], *, weights: nn.Module | None = None) -> Iterator[int]:
        """Restores all that was prepared or registered, and yields the epochs that remain.

        `weights` is saved in place of the model: an EMA, say.
        """
        numbers: Sequence[int] = range(epochs) if isinstance(epochs, int) else list(epochs)
        if not (isinstance(loader, Loader) and self._models):
            raise UserError("accelerator.epochs needs a prepared model, and the loader that `prepare` returned.")
        if self._run.begun:
            raise UserError(
                "an accelerator has one loop over epochs. Make another, with another run_dir, for the next."
            )
        if not (numbers and len(loader)):
            raise UserError(f"there is nothing to train on: {len(numbers)} epochs of {len(loader)} batches.")
        optimised = {parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)}
        models = sorted(self._models, key=lambda model: optimised.isdisjoint(model.parameters()))
        state = self._state(models, self._optimizers, weights)
        state.warn_of_unsaved_schedulers()
        self._run.begin(loader, numbers, state, self.gradient_accumulation_steps)
        return self._run.remaining_epochs()

    def _state(self, models: list[Any], optimizers: list[Any], weights: nn.Module | None) -> TrainingState:
        others = [*(each.scheduler for each in self._schedulers), *self._custom_objects]
        return TrainingState(self, models, optimizers, others, weights)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        prepared = super().prepare_model(model, *args, **kwargs)
        ddp = getattr(prepared, "_orig_mod", prepared)  # private: torch.compile has no other way back
        self._run.compiled |= ddp is not prepared or hasattr(model, "_orig_mod")
        is_new = isinstance(ddp, DistributedDataParallel) and all(ddp is not each.ddp for each in self._run.replicas)
        if is_new and not self._run.begun:
            self._run.replicas.append(Replica(ddp, self._allows_unused))  # type: ignore[arg-type]
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        if isinstance(data_loader, Loader):
            return data_loader
        shard = super().prepare_data_loader
        loader = Loader(data_loader, lambda inner: shard(inner, *args, **kwargs), self._run.iterate)
        if not self._run.begun:
            self._run.loaders.append(loader)
        self._run.follow_seed()
        return loader

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, Optimizer):
            self._refuse_if_looping("an optimizer")
            placed = self.device_placement if device_placement is None else device_placement
            optimizer = Optimizer(optimizer, device_placement=placed, scaler=self.scaler)
            optimizer._is_accelerate_prepared = True  # private: Accelerate then lists it, and does not wrap it again
            self._run.optimizers.append(optimizer)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        self._refuse_if_looping("a scheduler")
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # or it advances once per process
        self.gradient_state.plugin_kwargs["adjust_scheduler"] = False  # or it counts forward passes too
        if self._run.settings.micro_batch and self.gradient_accumulation_steps == 1:
            prepared.step_with_optimizer = True  # or it advances once per pass
        return prepared

    def register_for_checkpointing(self, *objects: Any) -> None:
        self._refuse_if_looping("an object to save")
        super().register_for_checkpointing(*objects)

    def _refuse_if_looping(self, what: str) -> None:
        if self._run.looping:
            raise UserError(f"{what} must be handed over before accelerator.epochs, or a resume could not restore it.")

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        raise UserError("skip_first_batches is not needed: accelerator.epochs resumes within an epoch. Remove it.")

    def accumulate(self, *models: nn.Module) -> contextlib.nullcontext:
        """The loader has already decided whether this pass closes its update."""
        return contextlib.nullcontext()

    no_sync = accumulate

    def backward(self, loss: Tensor, *, count: Any = None, reduction: str = "mean", **kwargs: Any) -> None:
        """`loss` is the mean over this pass's samples, or over its `count` targets, or with reduction="sum" a sum."""
        if reduction not in ("mean", "sum") or (count is not None and reduction == "sum"):
            raise UserError('accelerator.backward takes a mean, with or without count=, or reduction="sum".')
        self._run.backward(loss, count, reduction, kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        """Under fp16 the gradients stay scaled, since unscaling them for one optimizer spoils the others' steps."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        gradients = [each.grad for each in parameters if each.grad is not None and self.sync_gradients]
        norm = nn.utils.get_total_norm(gradients, norm_type) / self._loss_scale()
        if gradients:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """An overflow is left for the scaler to see."""
        limit = clip_value * self._loss_scale()
        for each in [parameters] if isinstance(parameters, Tensor) else parameters:
            if each.grad is not None and self.sync_gradients:
                clipped = each.grad.clamp(-limit, limit)
                each.grad.copy_(clipped.where(each.grad.isfinite(), each.grad) if self.scaler else clipped)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.sync_gradients:
            super().unscale_gradients(optimizer)
            self._run.unscaled = True

    def _loss_scale(self) -> Any:
        return self.scaler.scale(torch.ones((), device=self.device)) if self.scaler and not self._run.unscaled else 1

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The whole batch, in order, with nothing added. What each process has read whole comes back as it is."""
        return gathering.gather_for_metrics(self._run, input_data, use_gather_object)

    def gather(self, tensor: Any) -> Any:
        """In a loop over a prepared loader the passes differ in size, which Accelerate's own cannot take."""
        return self.gather_for_metrics(tensor) if self._run.turn else super().gather(tensor)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._run.ungathered and self._run.counted_stand_in:
            warn_once(
                "a batch had fewer samples than there are processes, so some were fed a stand-in. If that is in the "
                "sum that is reduced here, the sum is wrong. gather_for_metrics, inside the loop, leaves it out."
            )
        return super().reduce(tensor, *args, **kwargs)

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: dict[str, Any] | None = None) -> None:
        """One process may call it, or all. `step` is for trackers that the script has started itself."""
        run = self._run
        named = {f"logged_{name}" if name in ("step", "split") else name: each for name, each in values.items()}
        run.log_row({"step": self.updates, "epoch": run.epoch, "split": "scores"} | plain(named))
        if not (run.reopening or run.finished_before or run.records.trackers.ours):
            super().log(values, self.updates if step is None else step, log_kwargs)

    def end_training(self) -> None:
        """Writes the weights, results.json and the report. The process group stays, for a run that follows."""
        if Run.unfinished is self._run:
            self._run.finish()


@atexit.register
def leave() -> None:
    failed = bool(UserError.latest or launch.watch.failed)
    if Run.unfinished and not failed:
        Run.unfinished.abandon()
    if torch.distributed.is_initialized() and not failed:  # after a failure, that would wait for the others
        torch.distributed.destroy_process_group()


def faults_in(settings: Settings, arguments: dict[str, Any]) -> list[str]:
    faults = [f"{name}: a checkpoint holds a whole model" for name in SHARDING.split() if arguments.get(name)]
    for name in "dispatch_batches", "use_stateful_dataloader", "data_seed":
        if getattr(arguments.get("dataloader_config"), name, None) not in (None, False):
            faults.append(f"{name}: each process fetches its own part of a batch, and the run seeds and resumes")
    if not getattr(arguments.get("gradient_accumulation_plugin"), "sync_with_dataloader", True):
        faults.append("sync_with_dataloader=False: an update cannot reach across epochs")
    for name in "micro_batch", "save_every":
        if (value := getattr(settings, name)) is not None and not (isinstance(value, int) and value > 0):
            faults.append(f"{name}: expected a whole number from 1, not {value!r}")
    if settings.bitwise and not settings.micro_batch:
        faults.append("bitwise: it needs micro_batch, which fixes the forward passes")
    if settings.best is not None and not re.fullmatch(r"(min|max):.+", settings.best):
        faults.append(f"best: expected min:NAME or max:NAME, not {settings.best}")
    return faults


def completed(arguments: dict[str, Any], handlers: dict[type, Any], settings: Settings) -> dict[str, Any]:
    """Readies the process, and returns the arguments for Accelerate."""
    group = handlers.setdefault(
        InitProcessGroupKwargs, InitProcessGroupKwargs(timeout=timedelta(seconds=settings.timeout))
    )
    cpu = launch.before_accelerator(bool(arguments.get("cpu")), group.timeout, arguments.get("log_with"))
    ddp = handlers.get(DistributedDataParallelKwargs, DistributedDataParallelKwargs(gradient_as_bucket_view=True))
    # Buffers are not sent with every step: the run combines BatchNorm's, and compares the rest.
    handlers[DistributedDataParallelKwargs] = dataclasses.replace(ddp, broadcast_buffers=False)
    arguments.pop("split_batches", None)  # a loader's batches are global ones anyway
    if not getattr(arguments.get("project_config"), "project_dir", None):
        arguments["project_dir"] = arguments.get("project_dir") or str(settings.run_dir / "logs")
    loading = DataLoaderConfiguration(even_batches=False, non_blocking=not cpu)
    return arguments | {"cpu": cpu, "kwargs_handlers": list(handlers.values()), "dataloader_config": loading}


def refuse_other_configs(config: dict[str, Any], given: Any) -> None:
    """Paths and ranks may differ between machines."""
    given = given if hasattr(given, "items") or given is None else vars(given)
    local = {name for name, value in (given or {}).items() if isinstance(value, Path)} | {"rank", "local_rank"}
    everyone = gather_object([{name: value for name, value in config.items() if name not in local}])
    for rank, theirs in enumerate(everyone):
        found = differences(everyone[0], theirs, f"on process {rank}")
        refuse_if_any(found, "the machines were given different options. Run the same command on each:")
