"""The changed parts of the script's variables as plain data, and back.

A node is a tuple that begins with its kind, and None leaves a value as it is:

    ("scalar", value)                       ("path", text)
    ("member", "module:Enum", value)
    ("weight", number)                      a tensor that the checkpoint has already
    ("same as", key)                        an object that is held twice
    ("array", number, device, since)        `since` tells how long the variable has held this very tensor
    ("bulk", number, is_copy)               a long container of plain data; see bulk.py
    ("converted", node, kind, since)        see conversions.py
    ("module:Class", {name: node}, is_copy) `is_copy`: it has replaced an object that something else holds too
"""

import collections
import copy
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import secrets
from ..errors import UserError
from . import bulk, conversions, values
from .checksums import address
from .snapshot import Key, Snapshot, is_long
from .state import TrainingState, placed_like

Node = tuple[Any, ...] | None

MISSING = object()
AT_START, AT_BATCH_LOOP, LATER = range(3)


class Packer:
    """Its tensors still share memory with the live ones."""

    def __init__(self, snapshots: list[Snapshot], changed: set[Key], models: list[nn.Module]) -> None:
        self.snapshots = snapshots
        self.start, _, self.now = snapshots
        self.touched = {key[:length] for key in changed for length in range(2, len(key) + 1)}
        self.models = models
        self.holders = collections.Counter(self.start.identities.values())
        self.tensors: list[Tensor] = []
        self.tensor_bytes = collections.Counter[Key]()  # by variable
        self.seen: dict[int, tuple[Key, Any]] = {}
        self.lost: dict[Key, Any] = {}  # what a resume cannot make

    def node(self, value: Any, key: Key, whole: bool = False) -> Node:
        if not (whole or key in self.touched):
            return None
        if values.is_scalar(value):
            return "scalar", without_secrets(value, key)
        if isinstance(value, float):
            return "scalar", float(value)
        if isinstance(value, PurePath):
            return "path", without_secrets(str(value), key)
        if isinstance(value, enum.Enum) and values.is_scalar(value.value) and values.class_of(values.kind_of(value)):
            return "member", values.kind_of(value), value.value
        value = values.unwrapped(value)
        if self.now.is_left_alone(value):
            return None
        if values.is_array(value) and address(value) in self.now.weights:
            return "weight", self.now.weights[address(value)]
        if id(value) in self.seen:
            first, _ = self.seen[id(value)]
            return None if key[: len(first)] == first else ("same as", first)
        self.seen[id(value)] = key, value
        if values.is_array(value):
            return self.array(value, key)
        if converted := conversions.as_plain(value):
            kind, content = converted
            return "converted", self.node(content, (*key, kind), whole=True), kind, self.held_since(value, key)
        return self.in_bulk(value, key) or self.holder(value, key, whole)

    def in_bulk(self, value: Any, key: Key) -> Node:
        if not (type(value) in (list, dict) and key in self.now.whole and is_long(value)):
            return None
        content = bulk.packed(value, ".".join(map(str, key[1:])), set(self.now.identities.values()))
        if content is None:
            return None
        self.tensors.append(content)
        self.tensor_bytes[key[:2]] += content.nbytes
        return "bulk", len(self.tensors) - 1, self.is_copy(value, key)

    def is_copy(self, value: Any, key: Key) -> bool:
        earlier = self.start.identities.get(key, id(value))
        return earlier != id(value) and self.holders[earlier] > 1

    def array(self, value: Any, key: Key) -> Node:
        tensor = value.detach().as_subclass(Tensor) if isinstance(value, Tensor) else torch.tensor(value.copy())
        if tensor.layout == torch.strided:
            self.tensor_bytes[key[:2]] += tensor.nbytes
            if tensor.untyped_storage().nbytes() > tensor.nbytes:  # torch would save all that a view looks into
                tensor = tensor.clone()
        self.tensors.append(tensor)
        device = value.device.type if isinstance(value, Tensor) else "numpy"
        return "array", len(self.tensors) - 1, device, self.held_since(value, key)

    def held_since(self, value: Any, key: Key) -> int:
        return next((since for since, each in enumerate(self.snapshots) if each.holds(key, value)), LATER)

    def holder(self, value: Any, key: Key, whole: bool) -> Node:
        parts = self.now.parts_of(value)
        if parts is None or any(isinstance(name, str) and secrets.found_in(name) for name in parts):
            del self.seen[id(value)]
            if key in self.touched or key not in self.start.signatures:
                self.lost[key] = value
            return None
        kind = values.kind_of(value)
        before = self.start.signatures.get(key)
        if not (before and before.description == values.description(value) or values.maker_of(kind, self.models)):
            self.lost[key] = value  # unless the script makes it again, and its parts can be put back
        whole |= isinstance(value, values.SEQUENCES) or key in self.now.whole
        return (
            kind,
            {name: self.node(part, (*key, name), whole) for name, part in parts.items()},
            self.is_copy(value, key),
        )


def flattened(name: str, node: Node, tensors: list[Tensor]) -> Iterator[tuple[str, Any]]:
    """The values within a node, without what only says how to restore them."""
    match node:
        case ("scalar" | "path", content) | ("member", _, content):
            yield name, content
        case "array", number, *_:
            yield name, tensors[number]
        case "bulk", number, *_:
            yield name, (content := bulk.unpacked(tensors[number]))
            yield f"the length of {name}", len(content)
        case "converted", content, *_:
            yield from flattened(name, content, tensors)
        case str(kind), dict(nodes), *_:
            if kind == "builtins:list":
                yield f"the length of {name}", len(nodes)
            for key, each in nodes.items():
                yield from flattened(f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", each, tensors)


def without_secrets(value: Any, key: Key) -> Any:
    if not isinstance(value, str | bytes | tuple):
        return value
    return secrets.hidden_aloud(value, ".".join(map(str, key[1:])), f"the variable {key[1]}")


@dataclass
class Builder:
    """Puts what was saved into the live values."""

    state: TrainingState
    saved: dict[str, Any]
    weights: list[Tensor]
    since: int
    built: dict[Key, Any] = field(default_factory=dict)

    def parts(self, live: values.Parts, nodes: dict[Any, Node], key: Key) -> values.Parts:
        """Without those that neither the script nor the checkpoint has."""
        restored = {}
        for name, node in nodes.items():
            value = self.value(live.get(name, MISSING), node, (*key, name))
            if value is not MISSING:
                restored[name] = self.built[*key, name] = value
        return restored

    def value(self, live: Any, node: Node, key: Key) -> Any:
        match node:
            case "scalar", content:
                return secrets.put_back(content, None if live is MISSING else live)
            case "path", text:
                return Path(text)
            case "member", kind, content:
                members = values.class_of(kind)
                if not (members and issubclass(members, enum.Enum)):
                    raise UserError(f"the variable {key[1]} holds a {kind}. Import that before the loop.")
                return members(content)
            case "weight", number:
                return live if address(live) == address(self.weights[number]) else self.weights[number]
            case "same as", first:
                other = self.built.get(first, live)
                return live if values.unwrapped(live) is values.unwrapped(other) else other
            case "array", number, device, since:
                return self.array(live, self.saved["tensors"][number], device, in_place=since <= self.since)
            case "bulk", number, is_copy:
                value = bulk.unpacked(self.saved["tensors"][number])
                if is_copy or type(live) is not type(value):
                    return value
                return values.with_parts(live, value if type(value) is dict else dict(enumerate(value)))
            case "converted", content, kind, since:
                value = conversions.from_plain(kind, self.value(MISSING, content, (*key, kind)))
                return refilled(live, value) if since <= self.since else value
            case kind, nodes, *details:
                return self.holder(live, kind, nodes, key, is_copy=any(details))
        return live

    def holder(self, live: Any, kind: str, nodes: dict[Any, Node], key: Key, is_copy: bool) -> Any:
        holder = values.unwrapped(live)
        if values.kind_of(holder) != kind:
            if not (make := values.maker_of(kind, self.state.models)):
                return live
            live = holder = make()
        elif is_copy:
            live = holder = copy.deepcopy(holder) if isinstance(holder, nn.Module) else copy.copy(holder)
        if isinstance(holder, collections.defaultdict) and holder.default_factory:
            holder.update({name: holder.default_factory() for name in nodes if name not in holder})
        restored = self.parts(dict(values.parts_of(holder) or {}), nodes, key)
        if isinstance(holder, values.SEQUENCES):  # the others keep their places
            restored = {number: restored.get(number) for number in nodes}
        filled = values.with_parts(holder, restored)
        return filled if holder is live else live

    def array(self, live: Any, saved: Tensor, device: str, in_place: bool) -> Any:
        """A tensor that training changed in place may be held elsewhere too. One that it replaced may be data."""
        is_learnt = isinstance(live, Tensor) and live.is_leaf and (live.requires_grad or isinstance(live, nn.Parameter))
        is_weight = address(live) in map(address, self.weights) if is_learnt else False
        if (in_place or is_learnt and not is_weight) and values.is_array(live) and live.shape == saved.shape:
            (torch.from_numpy(live) if isinstance(live, np.ndarray) else live.data).copy_(saved)
            return live
        if device == "numpy":
            return saved.cpu().numpy().copy()
        if self.saved["device"] == "cpu":  # so nothing tells which tensors would have been on a GPU
            return placed_like(saved.clone(), live, self.state.device)
        return saved.to("cpu" if device == "cpu" else self.state.device, copy=True)


def refilled(live: Any, value: Any) -> Any:
    """A table or an array that training changed in place."""
    if type(live) is not type(value):
        return value
    if isinstance(live, np.ndarray):
        live[...] = value
    else:
        live.__init__(value)  # pandas has no other way to set all of a table
    return live
