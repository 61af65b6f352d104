"""A model's layers as plain data, to notice an edit that its weights' shapes would not show."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

Layers = dict[str, dict[str, Any]]


def describe(model: nn.Module) -> Layers:
    """Not from `repr`, which changes between versions of torch."""
    layers: Layers = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        entry = {key: list(tensor.shape) for key, tensor in layer.named_parameters(recurse=False)}
        # Our faster convolutions, and classes of the script's own, count as the library class that they extend.
        kind = next(
            kind for kind in type(layer).__mro__ if kind.__module__.startswith(("torch.", "torchvision.", "timm."))
        )
        settings = {key: getattr(layer, key, None) for key in getattr(kind, "__constants__", ()) if key != "inplace"}
        if entry or not any(layer.children()):
            layers[name or "the model"] = {
                "type": "BatchNorm" if isinstance(layer, _BatchNorm) else kind.__name__,
                "shapes": entry,
                **{key: list(v) if isinstance(v, tuple) else v for key, v in settings.items() if _is_plain(v)},
            }
    return layers


def first_difference(now: Layers, before: Layers) -> str | None:
    """Settings that only one side has are passed over: torch adds some from time to time."""
    for name in now | before:
        if name not in now or name not in before:
            return f"layer {name} ({(now | before)[name]['type']}) is {'new' if name in now else 'gone'}"
        for key, value in now[name].items():
            if value != (old := before[name].get(key, value)):
                return f"layer {name} " + (
                    f"is {value}, but was {old}" if key == "type" else f"has {key} {value}, but had {old}"
                )
    return None


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
