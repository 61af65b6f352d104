"""Any value of a script, seen as a tree whose leaves are plain data, and built up again from that."""

import argparse
import collections
import copy
import dataclasses
import enum
import inspect
import io
import random
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, Sampler

from ..record.code import is_own_file

SCALARS = (int, float, bool, complex, str, bytes, type(None))
SEQUENCES = (list, tuple, set, collections.deque)
RECORDS = (types.SimpleNamespace, argparse.Namespace)
MODULE_FIELDS = vars(nn.Module()).keys() - {"training"}
SAMPLED = 2**16  # of a larger tensor, only this many numbers are looked at
ITERATOR = "an iterator"

Parts = dict[Any, Any]


def is_scalar(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < 10 and all(map(is_scalar, value))
    return type(value) in SCALARS or isinstance(value, np.number | np.bool_)


def is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_meta or value.is_quantized or nn.parameter.is_lazy(value))
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and is_own_file(file))


def unwrapped(value: Any) -> Any:
    """One process has no wrapper from DDP."""
    while isinstance(value, DistributedDataParallel) or isinstance(value, nn.Module) and "_orig_mod" in value._modules:
        value = value.module if isinstance(value, DistributedDataParallel) else value._orig_mod
    return value


def parts_of(value: Any) -> Parts | None:
    """None for a leaf, and for an object that cannot be taken apart."""
    if isinstance(value, dict):
        return value if all(map(is_scalar, value)) else None
    if isinstance(value, SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, type | enum.Enum | types.ModuleType | Sampler | Iterator) or inspect.isroutine(value):
        return None
    if isinstance(value, nn.Module):
        fields = {name: each for name, each in vars(value).items() if name not in MODULE_FIELDS}
        return fields | value._parameters | value._buffers | value._modules
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return {"state": value.state_dict()}
    if isinstance(value, np.random.Generator):
        return {"state": value.bit_generator.state}
    if isinstance(value, torch.Generator | np.random.RandomState):
        return {"state": value.get_state()}
    if type(value) is random.Random:
        return {"state": value.getstate()}
    fields = getattr(value, "__dict__", {})
    if isinstance(value, Dataset):  # what else it holds is data, or a cache of that
        return {name: each for name, each in fields.items() if is_scalar(each)}
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)} | fields
    is_simple = fields and all(is_scalar(each) or is_array(each) for each in fields.values())
    return dict(fields) if is_simple or isinstance(value, RECORDS) or is_own_class(type(value)) else None


def with_parts(value: Any, parts: Parts) -> Any:
    """In place, where the value allows that."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(parts.values())
    if isinstance(value, dict):
        value.clear()
        for key, each in parts.items():  # a Counter's `update` would add
            value[key] = each
    elif isinstance(value, set):
        value.clear()
        value.update(parts.values())
    elif isinstance(value, list | collections.deque):
        value.clear()
        value.extend(parts.values())
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = parts["state"]
    elif isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(parts["state"])
    elif isinstance(value, random.Random):
        value.setstate(parts["state"])
    elif hasattr(type(value), "load_state_dict") and not isinstance(value, nn.Module):
        value.load_state_dict(parts["state"])
    else:
        before = parts_of(value) or {}
        for name, each in parts.items():
            if name not in before or before[name] is not each:
                (setattr if isinstance(value, nn.Module) else object.__setattr__)(value, name, each)
    return value


def blank(kind: str, models: list[nn.Module]) -> Any:
    """An empty value of a class that the script has already. Nothing is imported for it."""
    module, _, name = kind.partition(":")
    if models := [model for model in models if kind_of(model) == kind]:
        return copy.deepcopy(models[0])
    found: Any = getattr(sys.modules.get(module), name, None)
    if not isinstance(found, type):
        raise LookupError(kind)
    if issubclass(found, tuple):
        return tuple.__new__(found)
    if issubclass(found, (dict, *SEQUENCES)):
        return next(base for base in found.__mro__ if base.__module__ in ("builtins", "collections"))()
    if hasattr(found, "state_dict") or not (is_own_class(found) or found in RECORDS):
        raise LookupError(kind)
    return found.__new__(found)


def kind_of(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def description(value: Any) -> str:
    """Of a value that cannot be restored: as much as tells that it has changed."""
    if inspect.isgenerator(value):
        is_in_use = value.gi_suspended and not value.gi_code.co_filename.endswith("epoch.py")  # type: ignore[attr-defined]
        return ITERATOR if is_in_use else "a generator"
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase | enumerate) and not hasattr(value, "write"):
        return ITERATOR
    if isinstance(value, enum.Enum | torch.dtype | range | frozenset):
        return repr(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return getattr(value, "__qualname__", "a function")
    if isinstance(value, dict) or hasattr(type(value), "shape"):  # as a DataFrame has
        return f"{type(value).__name__} of size {len(value) if isinstance(value, dict) else value.shape}"
    return type(value).__name__


def array_signature(value: Any) -> tuple[Any, ...]:
    """A large one is only sampled. torch also counts its changes, but not those that go through `.data`."""
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.flat[:: value.size // SAMPLED | 1].tobytes())
    stride = value.numel() // SAMPLED | 1
    sample = value.detach().to_dense().reshape(-1)[::stride].cpu().clone(memory_format=torch.contiguous_format)
    changes = value._version if stride > 1 and not value.is_inference() else 0  # private: nothing else counts
    return tuple(value.shape), zlib.crc32(sample.view(torch.uint8).numpy().data), changes
