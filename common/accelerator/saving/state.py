"""Everything that a script has handed to the accelerator, as one state to capture, restore and compare."""

import copy
import io
import pickle
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import honor_type
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.optim.swa_utils import AveragedModel

from .. import formats, secrets
from ..errors import UserError, a_few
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

        self.wrappers = [*optimizers, *accelerator._schedulers]  # private: Accelerate lists them nowhere else
        self.unprepared: list[LRScheduler] = []
        self.scaler = accelerator.scaler
        self.device = accelerator.device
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

    def kept_models(self) -> list[nn.Module]:
        """Those whose weights are the run's result: the scored one, and each other that is trained."""
        optimised = {parameter for each in self.optimizers for parameter in parameters_of(each)}
        trained = [each for each in self.modules if not optimised.isdisjoint(each.parameters())]
        # An average stands in the place of the model that it is an average of.
        alike = [each for each in trained if shapes_of(each) == shapes_of(self.scored)]
        replaced = self.scored if self.scored in trained else next(iter(alike), None)
        return [self.scored, *(each for each in trained if each is not replaced)]

    def module_parameters(self) -> list[nn.Parameter]:
        return distinct(parameter for module in self.modules for parameter in module.parameters())

    def layers(self) -> list[nn.Module]:
        return distinct(layer for module in self.modules for layer in module.modules())

    def schedulers(self) -> list[LRScheduler]:
        return distinct([*(each for each in self.others.values() if isinstance(each, LRScheduler)), *self.unprepared])

    def note_unprepared(self, variables: Iterable[Any]) -> None:
        """The schedulers among the script's variables and their attributes, which are saved as any variable is."""
        held = [each for value in variables for each in (value, *getattr(value, "__dict__", {}).values())]
        found = [each for each in held if isinstance(each, LRScheduler) and each not in self.schedulers()]
        self.unprepared = [each for each in distinct(found) if inner_optimizer(each.optimizer) in self.optimizers]

    def capture(self, spent: Container[Tensor] = ()) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The first model's weights, and all the rest. Both still share memory with the live objects.

        Gradients that are zero, or whose parameters are among `spent`, take no room, and come back as zeros.
        """
        parameters = self.parameters()
        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        zero = [each.grad is not None and (each in spent or not each.grad.to_dense().any()) for each in parameters]
        rest: dict[str, Any] = {
            "optimizer": self.optimizers[0].state_dict() if self.optimizers else None,
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "others": {name: saved_state(each) for name, each in self.others.items()},
            "scored": None if self.scored is self.models[0] else self.scored.state_dict(),
            "loose": [each.detach() for each in parameters[len(self.module_parameters()) :]],
            "groups": [[[numbers[p] for p in g["params"]] for g in each.param_groups] for each in self.optimizers],
            "trained": [each.requires_grad for each in parameters],
            "modes": [layer.training for layer in self.layers()],
            "gradients": [None if is_zero else each.grad for each, is_zero in zip(parameters, zero)],
            "zero_gradients": [is_zero and not each.grad.is_sparse for each, is_zero in zip(parameters, zero)],  # type: ignore[union-attr]
        }
        # Found out now, not when the run has been killed.
        for name, each in self.others.items():
            if not isinstance(each, nn.Module | Optimizer):
                require_loadable(type(each).__name__, rest["others"][name])
        for each in self.optimizers:
            require_loadable(type(each).__name__, each.state_dict()["param_groups"])
        return self.models[0].state_dict(), rest

    def restore(self, folder: Path, progress: dict[str, Any], with_moments: bool = True) -> list[Any]:
        """The main process reads, and sends one tensor at a time, so that no other needs the files.

        Returns each rank's variables.
        """
        for optimizer in self.optimizers:
            optimizer.state.clear()  # makes room
        load_weights(self.models[0], folder / checkpoint.WEIGHTS)
        schedules = {name: each.state_dict() for name, each in self.others.items() if isinstance(each, LambdaLR)}

        def read() -> dict[str, Any]:
            rest = checkpoint.load_plain(folder / checkpoint.REST, lazily=not with_moments) | {"scored": None}
            rest = formats.upgraded_state(rest, progress, schedules)
            return rest if with_moments else without_moments(rest)

        rest = shared(work_while_others_wait(read, PartialState().is_main_process))
        if rest["others"].keys() != self.others.keys():
            raise UserError(
                f"beside the model and the optimizer, the checkpoint holds [{', '.join(rest['others'])}], but the "
                f"script has prepared or registered [{', '.join(self.others)}]. Undo that, or use another folder."
            )
        try:
            self.load(rest)
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"the checkpoint does not fit the script: {str(error)[:600]}") from None
        return rest["variables"]

    def load(self, rest: dict[str, Any]) -> None:
        parameters = self.parameters()
        for optimizer, groups in zip(self.optimizers, rest["groups"]):  # the script may have added some
            del optimizer.param_groups[len(groups) :]
            for numbers in groups[len(optimizer.param_groups) :]:
                optimizer.param_groups.append({"params": [parameters[number] for number in numbers]})
        if rest["optimizer"]:
            load_optimizer(self.optimizers[0], rest["optimizer"])
        for name, saved in rest["others"].items():
            live = self.others[name]
            if isinstance(live, Optimizer):
                load_optimizer(live, saved)
            elif isinstance(live, nn.Module):
                live.load_state_dict(saved)
            elif saved is not None:
                current = live.state_dict()
                live.load_state_dict(placed_like(secrets.put_back(saved, current), current, self.device))
        if self.scaler and rest["scaler"]:
            self.scaler.load_state_dict(rest["scaler"])
        for parameter, values in zip(parameters[len(self.module_parameters()) :], rest["loose"]):
            parameter.detach().copy_(values)
        for parameter, trained in zip(parameters, rest["trained"]):
            parameter.requires_grad_(trained)
        for parameter, gradient in zip(parameters, rest["gradients"]):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for parameter, is_zero in zip(parameters, rest["zero_gradients"]):
            if is_zero:
                parameter.grad = torch.zeros_like(parameter)
        layers = self.layers()
        if len(rest["modes"]) == len(layers):
            for layer, training in zip(layers, rest["modes"]):
                layer.training = training

    def digest(self) -> str:
        return repr(map_tensors(self.capture(), fingerprint))


def shapes_of(model: nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in model.parameters()]


def saved_state(holder: Any) -> Any:
    if isinstance(holder, nn.Module | Optimizer):
        return holder.state_dict()
    return secrets.hidden_aloud(holder.state_dict(), "", "a registered object")


def without_moments(rest: dict[str, Any]) -> dict[str, Any]:
    """A finished run needs its optimizers' settings, but not their large tensors."""

    def settings_of(optimizer: dict[str, Any] | None) -> dict[str, Any] | None:
        return optimizer and {"settings": optimizer.get("settings", optimizer.get("param_groups", []))}

    others = {n: settings_of(x) if "optimizer" in n else x for n, x in rest["others"].items()}
    return rest | {"optimizer": settings_of(rest["optimizer"]), "others": others, "gradients": [], "zero_gradients": []}


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if saved.keys() != {"settings"}:
        return optimizer.load_state_dict(saved)
    for group, settings in zip(optimizer.param_groups, saved["settings"]):
        group.update(settings, params=group["params"])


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
    """The main process's value. Large tensors arrive on the device."""
    state = PartialState()
    large: list[Tensor] = []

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


def weights_fingerprint(weights: dict[str, Tensor]) -> int:
    return sum(map(fingerprint, weights.values()))


def tracking_layers(models: Sequence[nn.Module]) -> list[_BatchNorm]:
    layers = (layer for model in models for layer in model.modules() if isinstance(layer, _BatchNorm))
    return [layer for layer in dict.fromkeys(layers) if layer.track_running_stats]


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
    if is_loadable(state):
        return
    names = [str(name) for name, each in state.items() if not is_loadable(each)] if isinstance(state, dict) else []
    raise UserError(
        f"{a_few(names) or 'something'} in the state of {owner} cannot be restored without running code from the "
        "checkpoint. Let its state_dict return only tensors, arrays, numbers and text, in lists, tuples and dicts."
    )


def is_loadable(state: Any) -> bool:
    try:
        file = io.BytesIO()
        torch.save(map_tensors(state, lambda _: None), file)
        checkpoint.load_plain(io.BytesIO(file.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True
