"""Everything that a script has handed to the accelerator, as one state to capture and restore."""

import copy
import gc
import io
import pickle
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from common.errors import UserError, warn
from common.run import _checkpoint


class TrainingState:
    def __init__(
        self, accelerator: Accelerator, model: nn.Module, optimizer: Optimizer | None, weights: nn.Module | None
    ) -> None:
        def unwrapped(module: nn.Module) -> nn.Module:
            return accelerator.unwrap_model(module, keep_torch_compile=False)

        self.scaler = accelerator.scaler
        self.models = _distinct(map(unwrapped, [model, *accelerator._models]))
        # Without Accelerate's wrappers, which hold no state.
        self.optimizers = _distinct(getattr(each, "optimizer", each) for each in [optimizer, *accelerator._optimizers])
        self.schedulers = [each.scheduler for each in accelerator._schedulers]
        registered = _distinct([*accelerator._custom_objects, weights])
        registered = [unwrapped(each) if isinstance(each, nn.Module) else each for each in registered]
        self.others: dict[str, Any] = {}
        for each in _distinct([*self.models[1:], *self.optimizers[1:], *self.schedulers, *registered]):
            if each is not self.models[0] and each not in self.optimizers[:1]:
                self.others[f"{len(self.others) + 1}: {_kind(each)}"] = each
        self.modules = [self.models[0], *(each for each in self.others.values() if isinstance(each, nn.Module))]
        scored = self.models[0] if weights is None else unwrapped(weights)
        self.scored: nn.Module = scored.module if isinstance(scored, AveragedModel) else scored

        # Accelerate keeps no list of its DDP wrappers, nor can it know what it was never given.
        alive = _distinct(
            [getattr(model, "_orig_mod", model), *_alive(DistributedDataParallel, LRScheduler, Optimizer)]
        )
        self.replicas = [x for x in alive if isinstance(x, DistributedDataParallel) and x.module in self.models]
        self.all_schedulers = [x for x in alive if isinstance(x, LRScheduler) and _driven(x) in self.optimizers]
        self._warn_of_unsaved([x for x in alive if isinstance(x, Optimizer) and not hasattr(x, "optimizer")])

    def _warn_of_unsaved(self, optimizers: list[Optimizer]) -> None:
        saved = [*self.optimizers, *self.others.values()]
        scheduled = [_driven(each) for each in saved if hasattr(each, "optimizer")]
        ours = {parameter for model in self.models for parameter in model.parameters()}
        unsaved: list[Any] = [each for each in self.all_schedulers if _driven(each) not in scheduled]
        unsaved += [each for each in optimizers if each not in saved and ours.intersection(parameters_of(each))]
        for name in {type(each).__name__ for each in unsaved}:
            warn(
                f"{name} will not be saved, so a resumed run would start it afresh. Pass it to accelerator.prepare: "
                "an optimizer or scheduler then also steps once per update, however many forward passes that has."
            )

    def capture(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """The first model's weights, and all the rest. Both still share memory with the live objects."""
        rest: dict[str, Any] = {
            "optimizer": self.optimizers[0].state_dict() if self.optimizers else None,
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "others": {name: each.state_dict() for name, each in self.others.items()},
            "scored": None if self.scored is self.models[0] else self.scored.state_dict(),
        }
        # Found out now, not when the run has been killed.
        for name, each in self.others.items():
            if not isinstance(each, nn.Module | Optimizer):
                _require_loadable(type(each).__name__, rest["others"][name])
        for each in self.optimizers:
            _require_loadable(type(each).__name__, each.state_dict()["param_groups"])
        return self.models[0].state_dict(), rest

    def restore(self, saved: _checkpoint.Checkpoint) -> None:
        rest = copy.deepcopy(saved["optimizer"])  # objects adopt the tensors that they are given
        others = rest.get("others")
        if others is not None and others.keys() != self.others.keys():
            raise UserError(
                f"beside the model and the optimizer, the checkpoint holds [{', '.join(others)}], but the script has "
                f"prepared or registered [{', '.join(self.others)}]. Undo the edit, or choose another --output-dir."
            )
        try:
            self.models[0].load_state_dict(saved["model"])
            for optimizer in self.optimizers[:1]:
                optimizer.load_state_dict(rest["optimizer"])
            for name, state in (others or {}).items():
                self.others[name].load_state_dict(state)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"the checkpoint does not fit the script: {str(error)[:600]}") from None
        if self.scaler and rest["scaler"]:
            self.scaler.load_state_dict(rest["scaler"])


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _kind(value: Any) -> str:
    """Not the class's name, which may be edited."""
    kinds = {nn.Module: "model", Optimizer: "optimizer", LRScheduler: "scheduler"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "object")


def _driven(scheduler: Any) -> Any:
    return getattr(optimizer := getattr(scheduler, "optimizer", None), "optimizer", optimizer)


def _distinct(values: Any) -> list[Any]:
    return list({id(value): value for value in values if value is not None}.values())


def _alive(*kinds: type) -> list[Any]:
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    return [each for each in objects if type(each) in wanted]


def _require_loadable(owner: str, state: Any) -> None:
    try:
        torch.save(state, file := io.BytesIO())
        _checkpoint._load_plain(file.getvalue())
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            f"the state of {owner} cannot be restored without running code from the checkpoint. Let its state_dict "
            "return only tensors, arrays, numbers and text, in lists, tuples and dicts."
        ) from None
