"""Any value of a script, seen as a tree whose leaves are plain data, and built up again from that."""

import argparse
import collections
import copy
import enum
import functools
import inspect
import mmap
import random
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ..code import is_own_file

SCALARS = (int, float, bool, complex, str, bytes, type(None))
SEQUENCES = (list, tuple, set, collections.deque)
CONTAINERS = (dict, *SEQUENCES)
RECORDS = (types.SimpleNamespace, argparse.Namespace)
MODULE_FIELDS = vars(nn.Module()).keys() - {"training"}
# What their objects keep is output, a connection, or the settings of the latest call. Training does not follow it.
LEFT_ALONE = """
    logging loguru tqdm rich matplotlib wandb mlflow comet_ml evaluate.module torch.profiler
    sqlite3 lmdb threading concurrent multiprocessing.pool _pytest
    accelerate.accelerator accelerate.tracking tokenizers transformers.tokenization torch.amp.autocast_mode
""".split()
# Our readers' splits cannot change, and the scripts' `Scoring` is to begin afresh.
LEFT_ALONE += ["common.data", "common.training"]
LEFT_ALONE += [__name__.replace("saving.values", "processes")]

Parts = dict[Any, Any]


def is_scalar(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < 10 and all(map(is_scalar, value))
    is_numpys = isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64)
    return type(value) in SCALARS or is_numpys


def is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_meta or value.is_quantized or nn.parameter.is_lazy(value))
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def version_of(value: Any) -> Any:
    """Of what cannot change by its type, and may be huge: a value that tells it from another. Otherwise None."""
    if isinstance(value, PurePath):
        return str(value)
    kind = kind_of(value)
    if kind == "datasets.arrow_dataset:Dataset":
        return value._fingerprint  # private, but it is how `datasets` tells them apart
    is_table = kind == "pyarrow.lib:Table" or kind.startswith("datasets.table:")
    return (id(value), value.shape) if is_table else None


def is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and is_own_file(file))


def is_left_alone(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return isinstance(owner_of(value), mmap.mmap)  # a file
    if isinstance(value, Tensor) and is_array(value) and value.layout == torch.strided:
        try:
            value.data_ptr()
        except RuntimeError:  # a CUDA graph has taken its output back
            return True
    return is_output_class(type(value))  # type: ignore[arg-type]


@functools.cache
def is_output_class(kind: type) -> bool:
    writes = any(hasattr(kind, name) for name in ("write", "writerow", "flush"))
    modules = [f"{base.__module__}." for base in kind.__mro__]
    is_listed = any(module.startswith((f"{name}.", f"{name}_")) for module in modules for name in LEFT_ALONE)
    return is_listed or (writes and not is_own_class(kind))


def owner_of(array: Any) -> Any:
    """What holds the memory of a view."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def unwrapped(value: Any) -> Any:
    """One process has no wrapper from DDP."""
    while isinstance(value, DistributedDataParallel) or isinstance(value, nn.Module) and "_orig_mod" in value._modules:
        value = value.module if isinstance(value, DistributedDataParallel) else value._orig_mod
    return value


def parts_of(value: Any) -> Parts | None:
    """None for a leaf, and for an object that cannot be taken apart."""
    kind = type(value)
    if isinstance(value, dict):
        return value if all(map(is_scalar, value)) else None
    if isinstance(value, SEQUENCES):
        return dict(enumerate(value))
    if version_of(value) is not None:
        return None
    if isinstance(value, type) and is_own_class(value) and not issubclass(value, enum.Enum):
        return {name: each for name, each in vars(value).items() if name[0] != "_" and not hasattr(each, "__get__")}
    if isinstance(value, type | enum.Enum | types.ModuleType | Iterator) or inspect.isroutine(value):
        return None
    if isinstance(value, nn.Module):
        fields = {name: each for name, each in vars(value).items() if name not in MODULE_FIELDS}
        return fields | value._parameters | value._buffers | value._modules
    if isinstance(value, DataLoader):
        return {name: getattr(value, name) for name in ("dataset", "generator", "batch_sampler", "collate_fn")}
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return {"state": value.state_dict()}
    if isinstance(value, np.random.Generator):
        return {"state": value.bit_generator.state}
    if isinstance(value, torch.Generator | np.random.RandomState):
        return {"state": value.get_state()}
    if kind is random.Random:
        return {"state": value.getstate()}
    keeps_more_than_fields = kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    if kind.__module__.startswith("pandas") or keeps_more_than_fields and not isinstance(value, RECORDS):
        return None
    return fields_of(value) if hasattr(value, "__dict__") or hasattr(kind, "__slots__") else None


def fields_of(value: Any) -> Parts:
    state: Any = object.__getstate__(value)
    fields, slots = state if isinstance(state, tuple) else (state, None)
    return (fields or {}) | (slots or {})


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
    elif hasattr(type(value), "load_state_dict") and not isinstance(value, nn.Module | DataLoader):
        value.load_state_dict(parts["state"])
    else:
        before = parts_of(value) or {}
        set_field: Any = setattr if isinstance(value, nn.Module | type) else object.__setattr__
        for name, each in parts.items():
            if name not in before or before[name] is not each:
                set_field(value, name, each)
    return value


def maker_of(kind: str, models: list[nn.Module]) -> Callable[[], Any] | None:
    """What makes an empty value of a class that the script has already. Nothing is imported for it."""
    if models := [model for model in models if kind_of(model) == kind]:
        return lambda: copy.deepcopy(models[0])
    if not (found := class_of(kind)):
        return None
    if issubclass(found, tuple):
        return lambda: tuple.__new__(found)
    if issubclass(found, CONTAINERS):
        return next(base for base in found.__mro__ if base.__module__ in ("builtins", "collections"))
    if hasattr(found, "state_dict") or not (is_own_class(found) or found in RECORDS):
        return None
    return lambda: found.__new__(found)


def class_of(kind: str) -> Any:
    """None unless its module has been imported."""
    module, _, name = kind.partition(":")
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None


def kind_of(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def description(value: Any) -> str:
    if isinstance(value, enum.Enum | torch.dtype | range):
        return repr(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return getattr(value, "__qualname__", "a function")
    return type(value).__name__
