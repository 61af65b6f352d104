"""The script's own variables, which a checkpoint saves and a resume restores, with nothing handed over.

They are those of the functions that loop over the epochs and over the batches, and of those functions' modules. Each
is a tree (see values.py). Only what differs from its signature at the start is saved.
"""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor, nn

from ..batches.loader import Loader
from ..errors import a_few, refuse_if_any, warn_once
from ..processes.exchange import exchange
from ..processes.group import from_main
from ..record import secrets
from ..settings import CONTINUE
from . import frames, values
from .state import TrainingState, fingerprint, map_tensors

Key = tuple[Any, ...]  # a scope, a variable's name, and the way into its value
Saved = dict[str, Any]  # one process's: its scopes, their tensors, and the objects and iterators that it had
Node = tuple[Any, ...] | None  # a kind and its content; None leaves the value as it is

MOST_PARTS = 1000  # of a longer list or dict, only this many are looked at
DEEPEST = 40
MISSING = object()
AT_START, AT_BATCH_LOOP, LATER = range(3)  # since when a variable has held the very same tensor


class Variables:
    def __init__(self, state: TrainingState, loaders: list[Loader], may_be_lost: bool) -> None:
        self.state = state
        self.may_be_lost = may_be_lost
        self.epoch_frames: dict[FrameType, int] = {}  # with the line of the loop
        self.batch_frames: list[FrameType] = []
        self.at_start: dict[Key, Any] = {}  # signatures
        self.changed: set[Key] = set()  # at any time: the code before a loop over batches may change it back
        self.arrays: dict[tuple[Key, int], weakref.ref[Any]] = {}
        self.stored: Saved | None = None  # until the resumed run trains
        # A checkpoint has these already, and a resume draws the loaders' orders again.
        samplers = [each for loader in loaders for each in (loader, loader.sampler, loader.batch_sampler)]
        generators = [getattr(each, "generator", None) for each in samplers]
        handed_over = [*state.optimizers, state.scaler, *state.wrappers, *samplers, *generators]
        handed_over += [getattr(each, "holder", each) for each in state.others.values() if each not in state.modules]
        self.handed_over = {id(each): each for each in handed_over}
        self.weights: dict[Any, int] = {}  # by address: the tensors that a checkpoint has already
        self.in_batch_loop = False

    def scopes(self) -> dict[str, tuple[FrameType, dict[str, Any]]]:
        scopes: dict[str, tuple[FrameType, dict[str, Any]]] = {}
        for frame in *self.epoch_frames, *self.batch_frames:
            module = f"the module of {Path(frame.f_code.co_filename).name}"
            line = self.epoch_frames.get(frame, 0)
            scopes.setdefault(module, (frame, frames.lasting(frame.f_globals, frame, True, line)))
            if frame.f_code.co_name != "<module>":
                scopes[frame.f_code.co_qualname] = (
                    frame,
                    frames.lasting(frames.read_locals(frame), frame, False, line),
                )
        return scopes

    def saved_tensors(self) -> list[Tensor]:
        weights = (each for module in self.state.modules for each in module.state_dict().values())
        return [each for each in (*self.state.parameters(), *weights) if isinstance(each, Tensor)]

    def look(self, since: int) -> dict[Key, Any]:
        """The signature of every part of every variable."""
        self.weights = {address(each): number for number, each in enumerate(self.saved_tensors())}
        self.weights.pop(None, None)
        signatures: dict[Key, Any] = {}
        for scope, (_, variables) in self.scopes().items():
            for name, value in variables.items():
                signatures.update(self.signatures(value, (scope, name), since, ()))
        return signatures

    def parts_of(self, value: Any, key: Key, holders: tuple[int, ...]) -> values.Parts | None:
        if id(value) in self.handed_over or id(value) in holders or len(key) > DEEPEST:
            return None
        with contextlib.suppress(Exception):  # whatever it is, it was not handed to us
            return values.parts_of(value)
        return None

    def signatures(self, value: Any, key: Key, since: int, holders: tuple[int, ...]) -> Iterator[tuple[Key, Any]]:
        """Only an object's signature is text."""
        if values.is_scalar(value) or isinstance(value, float | PurePath):
            yield key, (repr(value),)
        elif values.is_array(value):
            if since != LATER:
                self.arrays[key, since] = weakref.ref(value)
            number = self.weights.get(address(value))
            yield key, values.array_signature(value) if number is None else (number,)
        elif (parts := self.parts_of(value := values.unwrapped(value), key, holders)) is None:
            yield key, values.description(value)
        else:
            is_container = isinstance(value, (dict, *values.SEQUENCES))
            yield key, (len(parts), type(value) is tuple) if is_container else type(value).__name__
            for name, part in itertools.islice(parts.items(), 0, None, 1 + len(parts) // MOST_PARTS):
                yield from self.signatures(part, (*key, name), since, (*holders, id(value)))

    def note_changes(self, signatures: dict[Key, Any]) -> None:
        self.changed.update(key for key, signature in signatures.items() if self.at_start.get(key) != signature)

    def begin_epochs(self, is_finished: bool) -> None:
        self.epoch_frames = {frame: frame.f_lineno for frame in frames.own_frames()}
        self.at_start = self.look(AT_START)
        self.restore(AT_START)
        if is_finished:
            self.require_restored()

    def begin_batches(self, is_resumed: bool) -> None:
        """The code before this loop has run again, if the checkpoint is from within the epoch."""
        known = self.scopes().keys()
        self.batch_frames = frames.own_frames(until=self.epoch_frames)
        self.in_batch_loop = True
        signatures = self.look(AT_BATCH_LOOP)
        self.at_start = {key: signature for key, signature in self.at_start.items() if key[0] in known}
        self.at_start |= {key: signature for key, signature in signatures.items() if key[0] not in known}
        self.changed = {key for key in self.changed if key[0] in known}
        self.note_changes(signatures)
        if is_resumed:
            self.restore(AT_BATCH_LOOP)
        self.require_restored()

    def end_batches(self) -> None:
        self.batch_frames = []
        self.in_batch_loop = False

    def capture(self) -> Saved:
        """Its tensors still share memory with the live ones."""
        signatures = self.look(LATER)
        self.note_changes(signatures)
        touched = {key[:length] for key in self.changed for length in range(2, len(key) + 1)}
        tensors: list[Any] = []
        seen: dict[int, tuple[Key, Any]] = {}  # two names may hold one list or tensor

        def node(value: Any, key: Key, whole: bool, holders: tuple[int, ...]) -> Node:
            if not (whole or key in touched):
                return None
            if values.is_scalar(value):
                return "scalar", without_secrets(value, key)
            if isinstance(value, float):
                return "scalar", float(value)
            if isinstance(value, PurePath):
                return "path", without_secrets(str(value), key)
            if values.is_array(value) and address(value) in self.weights:
                return "weight", self.weights[address(value)]
            value = values.unwrapped(value)
            if id(value) in holders:
                return None
            if (first := seen.setdefault(id(value), (key, value))[0]) != key:
                return "same as", first
            if values.is_array(value):
                is_tensor = isinstance(value, Tensor)
                tensors.append(value.detach().as_subclass(Tensor) if is_tensor else torch.tensor(value.copy()))
                same = (since for since in (AT_START, AT_BATCH_LOOP) if self.arrays.get((key, since), int)() is value)
                return "array", len(tensors) - 1, value.device.type if is_tensor else "numpy", next(same, LATER)
            parts = self.parts_of(value, key, holders)
            if parts and any(isinstance(name, str) and secrets.found_in(name) for name in parts):
                signatures[key] = "a dict with secrets in its keys"
                self.changed.add(key)
                parts = None
            if parts is None:
                del seen[id(value)]
                return None
            whole |= isinstance(value, values.SEQUENCES) or len(parts) >= MOST_PARTS
            holders = (*holders, id(value))
            return values.kind_of(value), {name: node(x, (*key, name), whole, holders) for name, x in parts.items()}

        scopes = {
            scope: {
                name: found for name, value in variables.items() if (found := node(value, (scope, name), False, ()))
            }
            for scope, (_, variables) in self.scopes().items()
        }
        # A variable that only the loop has set is left unset, and the script fails if it needs it.
        objects = {key: signature for key, signature in signatures.items() if isinstance(signature, str)}
        needed = {key: text for key, text in objects.items() if key in self.changed and key[:2] in self.at_start}
        iterators = [key for key, text in objects.items() if text == values.ITERATOR]
        lost = [key for key in iterators if key[:2] in self.at_start or self.in_batch_loop]
        return {"scopes": scopes, "tensors": tensors, "objects": needed, "iterators": lost}

    def restore(self, since: int) -> None:
        if not self.stored:
            return
        builder = Builder(self.state, self.stored["tensors"], self.saved_tensors(), since)
        for scope, (frame, variables) in self.scopes().items():
            restored = builder.parts(variables, self.stored["scopes"].get(scope, {}), (scope,))
            if scope.startswith("the module"):
                frame.f_globals.update(restored)
            else:
                frames.write_locals(frame, restored)

    def require_restored(self) -> None:
        """The script may have made again what could not be restored, such as a progress bar."""
        if not self.stored:
            return
        signatures = self.look(LATER)
        lost = {key: text for key, text in self.stored["objects"].items() if signatures.get(key) != text}
        lost |= {key: values.ITERATOR for key in self.stored["iterators"] if key in signatures}
        problems = [f"{'.'.join(map(str, key[1:]))} (in {key[0]}) was {text}" for key, text in lost.items()]
        problems = sorted({problem for theirs in exchange(problems) for problem in theirs})
        if problems and self.may_be_lost:
            return warn_once(f"going on, although these variables are not restored: {a_few(problems)}.")
        refuse_if_any(
            problems,
            "training had changed these variables, and they cannot be restored. Derive each from the epoch or from "
            f"accelerator.updates, or give it a state_dict. Then go on by setting {CONTINUE} to the run's folder:",
        )

    def adopt(self, by_rank: list[Saved]) -> None:
        """On another number of processes, each takes rank 0's."""
        if by_rank:
            state = PartialState()
            own = by_rank[state.process_index if len(by_rank) == state.num_processes else 0]
            tensors = [by_rank[0]["tensors"][each] if isinstance(each, int) else each for each in own["tensors"]]
            self.stored = own | {"tensors": tensors}

    def release(self) -> None:
        self.epoch_frames = {}
        self.batch_frames = []
        self.stored = None


@dataclass
class Builder:
    """Puts what was saved into the live values, and raises a LookupError for what it cannot make."""

    state: TrainingState
    tensors: list[Tensor]
    weights: list[Tensor]
    since: int
    built: dict[Key, Any] = field(default_factory=dict)

    def parts(self, live: values.Parts, nodes: dict[Any, Node], key: Key) -> values.Parts:
        restored = {name: live.get(name, MISSING) for name in nodes}
        for name, node in nodes.items():
            with contextlib.suppress(LookupError):
                if node:
                    restored[name] = self.built[*key, name] = self.value(live.get(name), node, (*key, name))
        return {name: value for name, value in restored.items() if value is not MISSING}

    def value(self, live: Any, node: tuple[Any, ...], key: Key) -> Any:
        kind, content, *details = node
        if kind in ("scalar", "path"):
            return secrets.put_back(content, live) if kind == "scalar" else Path(content)
        if kind == "same as":
            return live if values.unwrapped(live) is values.unwrapped(self.built[content]) else self.built[content]
        if kind == "weight":
            return live if address(live) == address(self.weights[content]) else self.weights[content]
        if kind == "array":
            return self.array(live, self.tensors[content], device=details[0], in_place=details[1] <= self.since)
        holder = values.unwrapped(live)
        if values.kind_of(holder) != kind:
            live = holder = values.blank(kind, self.state.models)
        if isinstance(holder, collections.defaultdict) and holder.default_factory:
            holder.update({name: holder.default_factory() for name in content if name not in holder})
        restored = self.parts(dict(values.parts_of(holder) or {}), content, key)
        if isinstance(holder, values.SEQUENCES) and len(restored) < len(content):
            raise LookupError(kind)
        filled = values.with_parts(holder, restored)
        return filled if holder is live else live

    def array(self, live: Any, saved: Tensor, device: str, in_place: bool) -> Any:
        """A tensor that training changed in place may be held elsewhere too. One that it replaced may be data."""
        is_learnt = isinstance(live, Tensor) and live.is_leaf and (live.requires_grad or isinstance(live, nn.Parameter))
        if (in_place or is_learnt) and values.is_array(live) and live.shape == saved.shape:
            (torch.from_numpy(live) if isinstance(live, np.ndarray) else live.data).copy_(saved)
            return live
        if device == "numpy":
            return saved.cpu().numpy().copy()
        return saved.to("cpu" if device == "cpu" else self.state.device, copy=True)


def without_secrets(value: Any, key: Key) -> Any:
    if not isinstance(value, str | bytes | tuple):
        return value
    return secrets.hidden_aloud(value, ".".join(map(str, key[1:])), f"the variable {key[1]}")


def from_all_ranks(saved: Saved) -> list[Saved]:
    """A large tensor that equals one of rank 0's, as an EMA's does, is only named by its number there."""
    state = PartialState()
    if state.num_processes == 1:
        return [saved]
    marks = [
        each.numel() > values.SAMPLED and (values.array_signature(each)[:2], fingerprint(each))
        for each in saved["tensors"]
    ]
    numbers = {mark: number for number, mark in enumerate(from_main(marks)) if mark}
    own = saved | {"tensors": [numbers.get(mark, each) for mark, each in zip(marks, saved["tensors"])]}
    others = exchange(None if state.is_main_process else own)[1:]
    # Each arrives as a view of one block, and torch saves no views of several types.
    return [saved, *map_tensors(others, torch.clone)]


def address(value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.numel()
    return (value.data_ptr(), value.shape) if is_dense else None
