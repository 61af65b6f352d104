"""Everything that a script has handed to the accelerator, as one state to capture, restore and compare."""

import copy
import io
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import honor_type
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from ..errors import UserError, warn
from ..processes.group import copy_from_main, from_main, work_while_others_wait
from . import checkpoint

SENT_ALONE = 2**16  # elements; smaller tensors travel together


class TrainingState:
    def __init__(
        self, accelerator: Accelerator, models: list[Any], optimizers: list[Any], others: list[Any], weights: Any
    ) -> None:
        """The first model is the one that the run saves, unless `weights` is given."""

        def unwrapped(each: Any) -> Any:
            if isinstance(each, nn.Module):
                return accelerator.unwrap_model(each, keep_torch_compile=False)
            return each

        self.scaler, self.device = accelerator.scaler, accelerator.device
        self.models: list[nn.Module] = distinct(map(unwrapped, models))
        self.optimizers: list[Optimizer] = distinct(map(inner_optimizer, optimizers))
        self.others: dict[str, Any] = {}
        for each in distinct([*self.models[1:], *self.optimizers[1:], *map(unwrapped, [*others, weights])]):
            if each is not self.models[0] and each not in self.optimizers[:1]:
                self.others[f"{len(self.others) + 1}: {kind_of(each)}"] = each
        self.modules = [self.models[0], *(each for each in self.others.values() if isinstance(each, nn.Module))]
        scored = self.models[0] if weights is None else unwrapped(weights)
        self.scored: nn.Module = scored.module if isinstance(scored, AveragedModel) else scored

    def parameters(self) -> list[nn.Parameter]:
        return distinct([*self.module_parameters(), *(p for each in self.optimizers for p in parameters_of(each))])

    def module_parameters(self) -> list[nn.Parameter]:
        return distinct(parameter for module in self.modules for parameter in module.parameters())

    def layers(self) -> list[nn.Module]:
        return distinct(layer for module in self.modules for layer in module.modules())

    def warn_of_unsaved_schedulers(self) -> None:
        scheduled = [inner_optimizer(each.optimizer) for each in self.others.values() if hasattr(each, "optimizer")]
        if any("initial_lr" in each.param_groups[0] and each not in scheduled for each in self.optimizers):
            warn(
                "a scheduler will not be saved, so a resumed run would start it afresh. Pass it to "
                "accelerator.prepare: it then also steps once per update, however many forward passes that has."
            )

    def capture(self, with_gradients: bool = False) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The first model's weights, and all the rest. Both still share memory with the live objects."""
        parameters = self.parameters()
        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        rest: dict[str, Any] = {
            "optimizer": self.optimizers[0].state_dict() if self.optimizers else None,
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "others": {name: each.state_dict() for name, each in self.others.items()},
            "scored": None if self.scored is self.models[0] else self.scored.state_dict(),
            "loose": [each.detach() for each in parameters[len(self.module_parameters()) :]],
            "groups": [[[numbers[p] for p in g["params"]] for g in each.param_groups] for each in self.optimizers],
            "trained": [each.requires_grad for each in parameters],
            "modes": [layer.training for layer in self.layers()],
            "gradients": [each.grad for each in parameters] if with_gradients else [],
        }
        # Found out now, not when the run has been killed.
        for name, each in self.others.items():
            if not isinstance(each, nn.Module | Optimizer):
                require_loadable(type(each).__name__, rest["others"][name])
        for each in self.optimizers:
            require_loadable(type(each).__name__, each.state_dict()["param_groups"])
        return self.models[0].state_dict(), rest

    def restore(self, folder: Path, with_optimizers: bool = True) -> None:
        """The first process reads, and sends one tensor at a time, so that no other needs the files."""
        for optimizer in self.optimizers:
            optimizer.state.clear()  # makes room
        load_weights(self.models[0], folder / checkpoint.WEIGHTS)

        def read() -> dict[str, Any]:
            rest = checkpoint.load_plain(folder / checkpoint.REST, lazily=not with_optimizers) | {"scored": None}
            if not with_optimizers:
                others = rest.get("others", {}).items()
                rest |= {"optimizer": None, "others": {n: None if "optimizer" in n else each for n, each in others}}
            return rest

        rest = shared(work_while_others_wait(read, PartialState().is_main_process))
        if "others" in rest and rest["others"].keys() != self.others.keys():
            raise UserError(
                f"beside the model and the optimizer, the checkpoint holds [{', '.join(rest['others'])}], but the "
                f"script has prepared or registered [{', '.join(self.others)}]. Undo that, or use another folder."
            )
        try:
            self.load(rest)
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"the checkpoint does not fit the script: {str(error)[:600]}") from None

    def load(self, rest: dict[str, Any]) -> None:
        parameters = self.parameters()
        for optimizer, groups in zip(self.optimizers, rest.get("groups", [])):  # the script may have added some
            del optimizer.param_groups[len(groups) :]
            for numbers in groups[len(optimizer.param_groups) :]:
                optimizer.param_groups.append({"params": [parameters[number] for number in numbers]})
        if rest["optimizer"]:
            self.optimizers[0].load_state_dict(rest["optimizer"])
        for name, saved in rest.get("others", {}).items():
            if saved is not None:
                own_placing = isinstance(each := self.others[name], nn.Module | Optimizer)
                each.load_state_dict(saved if own_placing else placed_like(saved, each.state_dict(), self.device))
        if self.scaler and rest["scaler"]:
            self.scaler.load_state_dict(rest["scaler"])
        for parameter, values in zip(parameters[len(self.module_parameters()) :], rest.get("loose", [])):
            parameter.detach().copy_(values)
        for parameter, trained in zip(parameters, rest.get("trained", [])):
            parameter.requires_grad_(trained)
        for parameter, gradient in zip(parameters, rest.get("gradients", [])):
            parameter.grad = gradient if gradient is None else gradient.to(parameter.device)
        if len(rest.get("modes", [])) == len(layers := self.layers()):
            for layer, training in zip(layers, rest["modes"]):
                layer.training = training

    def digest(self) -> str:
        return repr(map_tensors(self.capture(), fingerprint))


def load_weights(model: nn.Module, path: Path) -> None:
    def read() -> None:
        try:
            model.load_state_dict(safetensors.torch.load_file(path))
        except RuntimeError as error:
            raise UserError(f"{path} does not fit the script: {str(error)[:600]}") from None

    work_while_others_wait(read, PartialState().is_main_process)
    for tensor in model.state_dict().values():
        copy_from_main(tensor)


def shared(value: Any) -> Any:
    """The first process's value. Large tensors arrive on the device."""
    state, large = PartialState(), list[Tensor]()

    def leave_out(tensor: Tensor) -> Any:
        if tensor.is_sparse or tensor.numel() < SENT_ALONE:
            return tensor.clone()  # a view would take its whole storage along
        large.append(tensor)
        return torch.empty_like(tensor, device="meta")

    def fill_in(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            tensor = large.pop(0) if state.is_main_process else torch.empty_like(tensor, device=state.device.type)
            copy_from_main(tensor)
        return tensor

    return map_tensors(from_main(map_tensors(value, leave_out)), fill_in) if state.num_processes > 1 else value


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)  # keeps the class, and the versions that a state_dict carries
        for key, each in value.items():
            changed[key] = map_tensors(each, change)
        return changed
    if isinstance(value, list | tuple):
        return honor_type(value, (map_tensors(each, change) for each in value))
    return change(value) if isinstance(value, Tensor) else value


def placed_like(saved: Any, live: Any, device: torch.device) -> Any:
    """Each tensor goes where its counterpart lies, and one that has none yet to `device`."""
    if type(saved) is dict and isinstance(live, dict):
        return {key: placed_like(each, live.get(key), device) for key, each in saved.items()}
    places: list[torch.device] = []
    map_tensors(live, lambda tensor: places.append(tensor.device))
    return map_tensors(saved, lambda tensor: tensor.to(places[0] if places else device))


def fingerprint(tensor: Tensor) -> int:
    """The sum of its bits, taken where it lies."""
    if tensor.is_sparse:
        return fingerprint(tensor.to_dense())
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int(tensor.detach().view(bits).sum(dtype=bits))


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def inner_optimizer(optimizer: Any) -> Any:
    """Without Accelerate's wrapper, which holds no state."""
    return getattr(optimizer, "optimizer", optimizer)


def kind_of(value: Any) -> str:
    """Not the class's name, which may be edited."""
    kinds = {nn.Module: "model", Optimizer: "optimizer", LRScheduler: "scheduler"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "object")


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values if value is not None}.values())


def require_loadable(owner: str, state: Any) -> None:
    try:
        torch.save(map_tensors(state, lambda _: None), file := io.BytesIO())
        checkpoint.load_plain(io.BytesIO(file.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            f"the state of {owner} cannot be restored without running code from the checkpoint. Let its state_dict "
            "return only tensors, arrays, numbers and text, in lists, tuples and dicts."
        ) from None
