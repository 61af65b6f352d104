"""The one test for whether a value has changed: all of it is pickled into a CRC. Nothing is kept, or unpickled."""

import contextlib
import functools
import gc
import inspect
import itertools
import operator
import pickle
import types
import uuid
import warnings
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..code import is_own_file
from . import values

ROW_BYTES = 4 * 4099  # a prime number of words, so that samples of any size begin in other columns


class Checksummer(pickle.Pickler):
    """`marks` stand for the objects, by id, and the weights, by address, that are watched elsewhere.

    `scopes` has the names of the variables that are, by their function.
    """

    def __init__(self, marks: dict[Any, Any] | None = None, scopes: dict[str, Any] | None = None) -> None:
        super().__init__(self, protocol=5)
        self.marks = marks or {}
        self.scopes = scopes or {}
        self.crc32 = 0
        self.seen: dict[int, tuple[int, Any]] = {}

    def write(self, data: Any) -> None:
        self.crc32 = zlib.crc32(data, self.crc32)

    def checksum(self, value: Any, by_reference: bool = False) -> int:
        """By reference, what is held twice is read once, but then two equal texts differ from one text held twice."""
        super().__init__(self, protocol=5)  # afresh: an error leaves a pickler in disorder
        self.crc32 = 0
        self.fast = not by_reference
        try:
            with warnings.catch_warnings(action="ignore"):
                self.dump(value)
            return self.crc32
        except (RecursionError, ValueError, RuntimeError, KeyError):  # as for a list that holds itself
            pass
        finally:
            self.seen.clear()
            self.clear_memo()
        # What cannot be looked into counts as changed.
        return uuid.uuid4().int if by_reference else self.checksum(value, by_reference=True)

    def reducer_override(self, value: Any) -> Any:
        """pickle handles numbers, text and plain containers itself, and asks here about all else."""
        if value is tuple:
            return NotImplemented
        if isinstance(value, PurePath):  # there may be millions
            return tuple, (str(value),)
        if self.seen and id(value) in self.marks:
            return tuple, (self.marks[id(value)],)
        if id(value) in self.seen:
            return tuple, (self.seen[id(value)][0],)
        self.seen[id(value)] = len(self.seen), value  # held, so that no other gets its id
        return tuple, (None if values.is_left_alone(value) else self.content(values.unwrapped(value)),)

    def content(self, value: Any) -> Any:
        if isinstance(value, Tensor) and values.is_array(value):
            return self.marks.get(address(value)) or (str(value.dtype), tuple(value.shape), tensor_checksum(value))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.dtype.str, value.shape, array_checksum(value)
        if (version := values.version_of(value)) is not None:
            return version
        if isinstance(value, type | types.ModuleType):
            return value.__name__
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return values.description(value), [self.marks.get(id(each), each) for each in self.held_by(value)]
        if inspect.isgenerator(value):
            return uuid.uuid4().int if inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED else None
        if type(value) is itertools.count:  # from Python 3.14 on, these two cannot be pickled
            return repr(value)
        if type(value) is itertools.repeat:
            return gc.get_referents(value)[-1], operator.length_hint(value)
        with contextlib.suppress(Exception):  # whatever it is, it was not handed to us
            if (parts := values.parts_of(value)) is not None:
                return type(value).__name__, dict(parts)
            recipe = value.__reduce_ex__(5)
            return [
                list(each) if number > 2 and isinstance(each, Iterator) else each for number, each in enumerate(recipe)
            ]
        return type(value).__name__, getattr(value, "__dict__", isinstance(value, Iterator) and uuid.uuid4().int)

    def held_by(self, function: Any) -> list[Any]:
        """A library's closure, such as a compiled function's, holds only the library's own affairs."""
        if isinstance(function, functools.partial):
            return [function.func, *function.args, *function.keywords, *function.keywords.values()]
        if not (inspect.isfunction(function) and is_own_file(function.__code__.co_filename)):
            return [getattr(function, name, None) for name in ("__self__", "__func__", "__wrapped__")]
        code = function.__code__
        held = [code.co_code, *(function.__defaults__ or ()), *vars(function).values()]
        held += [each for each in code.co_consts if not inspect.iscode(each)]
        outer = [names for scope, names in self.scopes.items() if code.co_qualname.startswith(f"{scope}.<locals>")]
        watched = set().union(*outer)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty cell
                held.append(name if name in watched else cell.cell_contents)
        return held


def tensor_checksum(tensor: Tensor) -> int:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return tensor_checksum(sparse.indices()) ^ tensor_checksum(sparse.values())
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if 0 < span < tensor.numel():  # windows that overlap, or an expanded tensor
        tensor = tensor.as_strided([span], [1])
    flat = tensor.resolve_conj().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    if flat.is_cuda and len(flat) > ROW_BYTES:
        flat = folded(flat)
    return zlib.crc32(flat.cpu().numpy().data)


def folded(content: Tensor) -> Tensor:
    """The sums of its rows and of its columns, so that a data set on a GPU need not be copied to the host."""
    whole = len(content) - len(content) % ROW_BYTES
    aligned = content[:whole].clone() if content.storage_offset() % 4 else content[:whole]
    table = aligned.view(torch.int32).view(-1, ROW_BYTES // 4)
    sums = [table.sum(dimension, dtype=torch.int32).view(torch.uint8) for dimension in (0, 1)]
    return torch.cat([*sums, content[whole:]])


def array_checksum(array: np.ndarray) -> int:
    owner = values.owner_of(array)
    if isinstance(owner, np.ndarray) and owner.nbytes < array.nbytes:  # as above
        array = owner
    return zlib.crc32(array.ravel("K").view(np.uint8).data)


def address(value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.numel()
    return (value.data_ptr(), value.shape) if is_dense else None
