"""What a run logs and saves, as flat tables of named numbers, and whether two are alike."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from common import accelerator

Leaves = dict[str, Any]


class Bytes(NamedTuple):
    """Stands for a tensor."""

    checksum: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Bytes":
        return cls(accelerator.tensor_checksum(tensor))


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Of plain data, each with the path to it."""
    if isinstance(value, Tensor):
        yield name, value.item() if value.numel() == 1 else Bytes.of(value)
    elif isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        for key, part in parts:
            yield from leaves(f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", part)
    else:
        yield name, value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def identical(first: Any, second: Any) -> bool:
    return first == second or repr(first) == repr(second)  # NaN is NaN


def alike(first: Any, second: Any, tolerance: float) -> bool:
    """Up to rounding. Only numbers count, since a text may hold a rounded one."""
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return isinstance(first, str) or identical(first, second)
    are_counts = isinstance(first, int) and isinstance(second, int)
    return first == second if are_counts else math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * 1e-3)


def differs(name: str, ours: Any, theirs: Any, here: str, there: str) -> str:
    if isinstance(ours, Bytes) or isinstance(theirs, Bytes):
        return f"{name} differs"
    return f"{name} is {shown(ours)} {here}, and {shown(theirs)} {there}"


def shown(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) else repr(value)[:80]
