"""What the script's variables are at one moment: a signature for each of their parts."""

import contextlib
import operator
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from . import values
from .checksums import Checksummer, address

Key = tuple[Any, ...]  # a scope, a variable's name, and the way into its value
Scopes = dict[str, dict[str, Any]]

MOST_PARTS = 1000  # more of them are checksummed as one, and saved as one
FEW_PARTS = 100
DEEPEST = 40
MOST_WAYS = 8  # to one object that are followed: in a web of objects there are more than could ever be walked


class Signature(NamedTuple):
    description: str
    content: Any  # a checksum, or the names of the parts that have signatures of their own


class Snapshot:
    """It keeps no value alive but constants. `handed_over` and `weights` are in a checkpoint already, or ignored."""

    def __init__(self, scopes: Scopes, handed_over: set[int], weights: list[Tensor], start: "Snapshot | None") -> None:
        self.handed_over = handed_over
        self.is_first = start is None
        self.weights = {address(each): number for number, each in enumerate(weights) if address(each)}
        self.visits = Counter[int]()
        # Long lists of constants, such as paths, with their checksums. The same items need not be read again.
        self.constants: dict[int, tuple[tuple[Any, ...], int]] = start.constants if start else {}
        variables = [((scope, name), value) for scope, named in scopes.items() for name, value in named.items()]
        found = [each for key, value in variables for each in self.walk(value, key, (), MOST_PARTS)]
        self.identities = {key: id(value) for key, value, _ in found if not values.is_scalar(value)}
        self.first_keys = {identity: key for key, identity in reversed(self.identities.items())}
        self.whole = {key for key, _, parts in found if parts is None}
        self.references = {key: weakref.ref(value) for key, value, _ in found if is_filled_in_place(value)}

        start = start or self
        lasting = (identity for key, identity in self.identities.items() if start.identities.get(key) == identity)
        marks: dict[Any, Any] = {identity: start.first_keys[identity] for identity in lasting}
        marks |= dict.fromkeys(handed_over, "prepared")
        marks |= {place: ("weight", number) for place, number in self.weights.items()}
        self.checksum = Checksummer(marks, {scope: set(named) for scope, named in scopes.items()}).checksum
        leaves = {id(value): value for _, value, parts in found if parts is None}
        contents = {identity: self.content(value) for identity, value in leaves.items()}
        self.signatures = {
            key: Signature(values.description(value), contents[id(value)] if parts is None else tuple(parts))
            for key, value, parts in found
        }

    def walk(self, value: Any, key: Key, holders: tuple[int, ...], most: int) -> Iterator[tuple[Key, Any, Any]]:
        value = values.unwrapped(value)
        if id(value) in holders:
            return
        self.visits[id(value)] += 1
        is_known = self.visits[id(value)] > MOST_WAYS and not isinstance(value, values.CONTAINERS)
        parts = None if is_long(value, most) or is_known or len(key) > DEEPEST else self.parts_of(value)
        yield key, value, parts
        if parts and isinstance(value, values.CONTAINERS):
            most //= len(parts)
        for name, part in (parts or {}).items():
            yield from self.walk(part, (*key, name), (*holders, id(value)), most)

    def is_left_alone(self, value: Any) -> bool:
        return id(value) in self.handed_over or values.is_left_alone(value)

    def parts_of(self, value: Any) -> values.Parts | None:
        if values.is_scalar(value) or values.is_array(value) or self.is_left_alone(value):
            return None
        with contextlib.suppress(Exception):  # whatever it is, it was not handed to us
            return values.parts_of(value)
        return None

    def content(self, value: Any) -> Any:
        if type(value) in (int, float, bool, type(None)):
            return repr(value)
        if self.is_left_alone(value):
            return None
        if not is_long(value):
            return self.checksum(value)
        items, checksum = self.constants.get(id(value), ((), 0))
        if type(value) in (list, tuple) and len(items) == len(value) and all(map(operator.is_, items, value)):
            return checksum
        checksum = self.checksum(value, by_reference=True)
        if self.is_first and type(value) in (list, tuple) and are_constants(value):
            self.constants[id(value)] = tuple(value), checksum
        return checksum

    def holds(self, key: Key, value: Any) -> bool:
        """Whether it had this very array or table there."""
        return key in self.references and self.references[key]() is value


def is_long(value: Any, most: int = FEW_PARTS) -> bool:
    return isinstance(value, values.CONTAINERS) and len(value) > most


def are_constants(items: Sequence[Any]) -> bool:
    kinds = set(map(type, items))
    if not all(kind in values.SCALARS or kind is tuple or issubclass(kind, PurePath) for kind in kinds):
        return False
    return tuple not in kinds or are_constants([part for each in items if type(each) is tuple for part in each])


def is_filled_in_place(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or type(value).__name__ in ("DataFrame", "Series")
