"""What a script has, gathers or logs, as named numbers and small sketches of tensors, and whether two are alike."""

import argparse
import collections
import contextlib
import dataclasses
import math
import numbers
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import accelerator

SKETCH_SIZE = 2048
DEEPEST = 5
MOST_NAMED = 100  # a longer list of numbers is compared as one tensor
DOWNTIME_SECONDS = 86_400


class Sketch(NamedTuple):
    """Enough of a tensor to tell other bytes, and a difference that is more than rounding."""

    shape: tuple[int, ...]
    checksum: int
    sample: np.ndarray

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        flat = tensor.detach().to_dense().reshape(-1)
        sample = flat[:: 1 + len(flat) // SKETCH_SIZE]
        sample = sample.abs() if sample.is_complex() else sample
        return cls(tuple(tensor.shape), accelerator.tensor_checksum(flat), sample.double().numpy().copy())


class Timing(float):
    """What the script has read from a clock, or computed from that. It differs in any two runs."""

    has_decided = False

    def __format__(self, _: str = "") -> str:
        """So that no printed number is a timing."""
        return "<time>"

    def __repr__(self) -> str:
        return "<time>"


def timing_operation(name: str) -> Callable[..., Any]:
    def method(self: Timing, *others: Any) -> Any:
        result = getattr(float, name)(self, *others)
        Timing.has_decided |= isinstance(result, bool)
        return Timing(result) if isinstance(result, float) else result

    return method


ARITHMETIC = "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow round".split()
for _name in *ARITHMETIC, "lt", "le", "gt", "ge":
    setattr(Timing, f"__{_name}__", timing_operation(f"__{_name}__"))


def mark_clocks(is_own_file: Callable[[str], bool], after_downtime: bool) -> None:
    offset = DOWNTIME_SECONDS * after_downtime

    def marked(clock: Callable[[], float]) -> Callable[[], float]:
        return lambda: Timing(clock() + offset) if is_own_file(sys._getframe(1).f_code.co_filename) else clock()

    for name in "time", "perf_counter", "monotonic", "process_time":
        setattr(time, name, marked(getattr(time, name)))


def named_leaves(name: str, value: Any, depth: int = 0) -> Iterator[Any]:
    """The numbers and tensors within a value, each with the path to it. Timings are left out."""
    if isinstance(value, Timing) or depth > DEEPEST:
        return
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        value = torch.from_numpy(np.array(value, dtype=np.float64 if value.dtype.kind == "f" else np.int64))
    if isinstance(value, Tensor):
        if not value.is_meta:
            yield name, value.item() if value.ndim == 0 and not value.is_complex() else value
    elif isinstance(value, numbers.Real):
        if not accelerator.is_timing(name):
            yield name, value
    elif (parts := compared_parts(value)) is not None:
        if isinstance(value, list | collections.deque) and not any(isinstance(each, Timing) for each in value):
            yield f"len({name})", len(value)
        if len(parts) > MOST_NAMED and all(type(each) in (int, float, bool) for each in parts.values()):
            if not accelerator.is_timing(name):
                yield name, torch.tensor(list(map(float, parts.values())), dtype=torch.float64)
            return
        for key, part in parts.items():
            yield from named_leaves(f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", part, depth + 1)


def compared_parts(value: Any) -> dict[Any, Any] | None:
    """What a checkpoint takes a value apart into, without the insides of libraries and data sets."""
    kind = type(value)
    if hasattr(kind, "state_dict"):
        with contextlib.suppress(Exception):
            entries = value.state_dict().items()
            # One process has no wrapper from DDP.
            return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): each for key, each in entries}
    if isinstance(value, Mapping) or kind.__name__ in ("DataFrame", "Series") and hasattr(value, "items"):
        return dict(value.items())
    is_record = isinstance(value, SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(kind)
    is_data_set = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    is_own = (is_record or accelerator.is_own_class(kind)) and not is_data_set
    return accelerator.parts_of(value) if is_own or isinstance(value, list | tuple | collections.deque) else None


def identical(first: Any, second: Any) -> bool:
    if isinstance(first, Sketch) and isinstance(second, Sketch):
        return first[:2] == second[:2]
    return isinstance(first, Sketch) == isinstance(second, Sketch) and (
        first == second or first != first and second != second
    )


def alike(first: Any, second: Any, tolerance: float) -> bool:
    """Up to rounding."""
    if identical(first, second):
        return True
    if isinstance(first, Sketch) or isinstance(second, Sketch):
        same_shape = isinstance(first, Sketch) and isinstance(second, Sketch) and first.shape == second.shape
        return same_shape and arrays_alike(first.sample, second.sample, tolerance)
    both_counts = isinstance(first, int) and isinstance(second, int)
    return not both_counts and math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * 1e-3)


def arrays_alike(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    finite = np.isfinite(first)
    scale = np.abs(first[finite]).mean() if finite.any() else 0
    close = np.isclose(first, second, rtol=tolerance, atol=tolerance * (scale + 1e-3), equal_nan=True)
    return (~close).sum() <= close.size // 1000  # rounding may tip a near tie, as in an argmax


def shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
