"""The script's own variables, which a checkpoint saves and a resume restores, with nothing handed over.

They are those of the functions that loop over the epochs and over the batches, and of all the user's own modules. Each
is a tree (see values.py). Only what differs from its signature at the start is saved.
"""

import inspect
import os
import pickle
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.utils.data import DataLoader

from .. import code, formats
from ..console import say
from ..errors import a_few, refuse_if_any, warn_once
from ..processes.exchange import exchange
from ..processes.group import from_main
from ..settings import CONTINUE, Settings
from . import checkpoint, frames, values
from .checksums import Checksummer
from .packing import AT_BATCH_LOOP, AT_START, Builder, Packer, flattened
from .snapshot import Key, Scopes, Snapshot
from .state import SENT_ALONE, TrainingState, map_tensors
from .text_files import TextFiles

Saved = dict[str, Any]  # one process's: its scopes, their tensors, and what it could not save

LARGE_BYTES = 10**6
REMEDY = "Derive each from the epoch or from accelerator.updates in every epoch, or give it a state_dict. "
REMEDY += "If training does not depend on it, pass it to accelerator.ignore."


class Variables:
    def __init__(
        self, state: TrainingState, loaders: Sequence[DataLoader], settings: Settings, folder: Path, ignored: list[Any]
    ) -> None:
        self.state = state
        self.may_be_lost = bool(settings.continued)
        self.script = str(settings.script)
        self.ignored = ignored  # the script may add to it at any time
        self.text_files = TextFiles(folder)
        self.restored_scopes: set[str] = set()
        self.known_scopes: set[str] = set()  # those of modules that `start` has
        self.epoch_frames: dict[FrameType, int] = {}  # with the line of the loop
        self.batch_frames: list[FrameType] = []
        self.in_batch_loop = False
        self.changed: set[Key] = set()  # at any time: the code before a loop over batches may change it back
        self.stored: Saved | None = None  # until the resumed run trains
        self.has_told = False
        # A checkpoint has these already, and a resume draws the loaders' orders again.
        samplers = [each for loader in loaders for each in (loader.sampler, loader.batch_sampler)]
        handed_over = [*state.optimizers, state.scaler, *state.wrappers]
        handed_over += [getattr(each, "generator", None) for each in (*loaders, *samplers)]
        handed_over += [each for each in samplers if not type(each).__module__.startswith("torch.")]
        handed_over += [getattr(each, "holder", each) for each in state.others.values() if each not in state.modules]
        # The run seeds the global generators, to which a name such as `randint` leads.
        handed_over += [torch.default_generator, random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
        self.handed_over = {id(each): each for each in handed_over if each is not None}
        self.start = self.at_batch_loop = Snapshot({}, set(), [], None)

    def functions(self) -> dict[str, FrameType]:
        looping = (*self.epoch_frames, *self.batch_frames)
        return {each.f_code.co_qualname: each for each in looping if each.f_code.co_flags & inspect.CO_NEWLOCALS}

    def modules(self) -> dict[str, dict[str, Any]]:
        """Their globals, by scope. The script's is the same under any file name."""
        own = [module for name, module in code.own_modules().items() if not self.is_ignored(name)]
        namespaces = [*map(vars, own), *(frame.f_globals for frame in (*self.epoch_frames, *self.batch_frames))]
        return {self.scope_of(each): each for each in namespaces}

    def is_ignored(self, module: str) -> bool:
        """A package stands for its modules too."""
        return any(f"{module}.".startswith(f"{each.__name__}.") for each in self.ignored if inspect.ismodule(each))

    def scope_of(self, namespace: dict[str, Any]) -> str:
        if os.path.abspath(namespace.get("__file__") or "") == self.script:
            return formats.SCRIPT_SCOPE
        return formats.module_scope(namespace.get("__name__", ""))

    def scopes(self) -> Scopes:
        scopes = {scope: frames.module_variables(namespace) for scope, namespace in self.modules().items()}
        functions = self.functions()
        for frame in reversed([*self.epoch_frames, *self.batch_frames]):
            if not frame.f_code.co_flags & inspect.CO_NEWLOCALS:
                scopes[self.scope_of(frame.f_globals)] = self.variables_of(frame)
        return scopes | {scope: self.variables_of(frame) for scope, frame in functions.items()}

    def variables_of(self, frame: FrameType) -> dict[str, Any]:
        return frames.lasting_variables(frame, self.epoch_frames.get(frame, 0))

    def saved_tensors(self) -> list[Tensor]:
        weights = (each for module in self.state.modules for each in module.state_dict().values())
        return [each for each in (*self.state.parameters(), *weights) if isinstance(each, Tensor)]

    def snapshot(self, is_first: bool = False) -> Snapshot:
        left_alone = {*self.handed_over, *map(id, self.ignored)}
        now = Snapshot(self.scopes(), left_alone, self.saved_tensors(), None if is_first else self.start)
        modules = self.modules()
        imported_in_loop = set() if is_first else modules.keys() - self.known_scopes
        for scope in imported_in_loop:
            # What its functions assign to, they may have changed already.
            assigned = frames.declared_global(modules[scope])
            of_module = {key: each for key, each in now.signatures.items() if key[0] == scope}
            self.start.signatures |= of_module
            self.changed.update(key for key in of_module if key[1] in assigned)
        self.known_scopes.update(modules)
        return now

    def note_changes(self, now: Snapshot) -> None:
        self.changed.update(key for key, each in now.signatures.items() if self.start.signatures.get(key) != each)

    @property
    def has_changes(self) -> bool:
        return any(key[:2] in self.start.signatures for key in self.changed)

    def begin_epochs(self, is_finished: bool) -> None:
        self.epoch_frames = {frame: frame.f_lineno for frame in frames.own_frames()}
        self.start = self.snapshot(is_first=True)
        self.restore(AT_START)
        if is_finished:
            self.require_restored(is_mid_epoch=True)

    def begin_batches(self, is_resumed: bool) -> None:
        """The code before this loop has run again, if the checkpoint is from within the epoch."""
        functions = set(self.functions())
        self.batch_frames = frames.own_frames(until=self.epoch_frames)
        self.in_batch_loop = True
        self.at_batch_loop = now = self.snapshot()
        known = functions | self.known_scopes
        # A function that is called for each epoch begins anew.
        lasting = {key: each for key, each in self.start.signatures.items() if key[0] in known}
        self.start.signatures = lasting | {key: each for key, each in now.signatures.items() if key[0] not in known}
        self.changed = {key for key in self.changed if key[0] in known}
        self.note_changes(now)
        if is_resumed:
            self.restore(AT_BATCH_LOOP)
        self.require_restored(is_mid_epoch=is_resumed)

    def end_batches(self) -> None:
        self.batch_frames = []
        self.in_batch_loop = False

    def capture(self) -> Saved:
        now = self.snapshot()
        self.note_changes(now)
        packer = Packer([self.start, self.at_batch_loop, now], self.changed, self.state.models)
        scopes = {
            scope: {name: node for name, value in named.items() if (node := packer.node(value, (scope, name)))}
            for scope, named in self.scopes().items()
        }
        lost = {key: value for key, value in packer.lost.items() if self.may_be_needed(key, now)}
        self.tell(scopes, packer, [key for key, value in lost.items() if self.is_surely_needed(key, value)])
        return {
            "scopes": scopes,
            "tensors": packer.tensors,
            "device": self.state.device.type,
            "text_files": self.text_files.capture(),
            "lost": {key: (values.description(value), now.checksum(value)) for key, value in lost.items()},
        }

    def may_be_needed(self, key: Key, now: Snapshot) -> bool:
        """A variable that only the loops have set is made again, or is left unset, and the script fails without it."""
        if key[:2] in self.start.signatures:
            return True
        before = self.at_batch_loop.signatures
        return (
            self.in_batch_loop and key[:2] in before and (key not in before or before[key] != now.signatures.get(key))
        )

    def is_surely_needed(self, key: Key, value: Any) -> bool:
        return key[:2] in self.start.signatures or self.at_batch_loop.identities.get(key) == id(value)

    def tell(self, scopes: dict[str, dict[str, Any]], packer: Packer, lost: list[Key]) -> None:
        for variable, key in {key[1]: key for key in reversed(lost)}.items():
            warn_once(
                f"training has changed {variable} in a way that no checkpoint can hold: ",
                f"{name_of(key)} is now {values.description(packer.lost[key])}. This run is right, but a resume stops "
                f"unless the script sets it again before its loop over the batches. {REMEDY}",
            )
        if self.has_told or not PartialState().is_main_process:
            return
        self.has_told = True
        names: dict[str, str] = {}
        for scope, nodes in scopes.items():
            for name, node in nodes.items():
                size = packer.tensor_bytes[scope, name] + len(pickle.dumps(node))
                names[name] = f"{name} ({size / 1e6:,.0f} MB)" if size >= LARGE_BYTES else names.get(name, name)
        if self.has_changes or packer.tensors:  # else they are only the loops' own, such as `epoch`
            say(f"Checkpoints keep these variables: {', '.join(names.values())}.")

    def restore(self, since: int) -> None:
        if not self.stored:
            return
        builder = Builder(self.state, self.stored, self.saved_tensors(), since)
        modules = self.modules()
        functions = self.functions()
        for scope, named in self.scopes().items():
            restored = builder.parts(named, self.stored["scopes"].get(scope, {}), (scope,))
            if scope in functions:
                frames.write_locals(functions[scope], restored)
            else:
                modules[scope].update(restored)
        self.restored_scopes.update(modules)
        self.text_files.restore(self.stored["text_files"])

    def require_restored(self, is_mid_epoch: bool) -> None:
        if not self.stored:
            return
        problems = self.still_lost(self.stored["lost"], is_mid_epoch) if self.stored["lost"] else []
        problems += self.not_imported(self.stored["scopes"])
        problems = sorted({problem for theirs in exchange(problems) for problem in theirs})
        if problems and self.may_be_lost:
            return warn_once(f"going on, although these variables are not restored: {a_few(problems)}.")
        refuse_if_any(
            problems,
            f"training had changed these variables, and they cannot be restored. {REMEDY} Then go on by setting "
            f"{CONTINUE} to the run's folder:",
        )

    def not_imported(self, stored: dict[str, dict[str, Any]]) -> list[str]:
        prefix = formats.module_scope("")
        absent = [scope for scope in stored.keys() - self.restored_scopes if scope.startswith(prefix)]
        needed = [scope for scope in absent if not self.is_ignored(scope.removeprefix(prefix))]
        return [
            f"{name} (in {each}, which must be imported before the loop)" for each in needed for name in stored[each]
        ]

    def still_lost(self, lost: dict[Key, tuple[str, int | None]], is_mid_epoch: bool) -> list[str]:
        """The script may have made one again as it was, or have made the next epoch's in its place."""
        now = self.snapshot()
        scopes = self.scopes()
        problems = []
        for key, (description, checksum) in lost.items():
            if key[:2] not in now.signatures:
                continue
            value = scopes[key[0]][key[1]]
            for name in key[2:]:
                if not now.is_left_alone(value):
                    value = (now.parts_of(values.unwrapped(value)) or {}).get(name)
            if now.is_left_alone(value):
                continue
            is_as_it_was = values.description(value) == description and checksum in (None, now.checksum(value))
            is_new = value is not None and self.start.identities.get(key) != id(value)
            # What begins as None may be made only once, and so would have kept its state.
            began_as_none = key in self.start.signatures and key not in self.start.identities
            if not (is_as_it_was or is_new and not is_mid_epoch and not began_as_none):
                problems.append(f"{name_of(key)} (in {key[0]}) was {description}")
        return problems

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


def name_of(key: Key) -> str:
    return ".".join(map(str, key[1:]))


def from_all_ranks(saved: Saved) -> list[Any]:
    """For rank 0. A large tensor that equals one of its own, as an EMA's does, is named by its number there."""
    state = PartialState()
    if state.num_processes == 1:
        return [saved]
    checksums = [each.numel() > SENT_ALONE and Checksummer().checksum(each) for each in saved["tensors"]]
    numbers = {checksum: number for number, checksum in enumerate(from_main(checksums)) if checksum}
    own = saved | {"tensors": [numbers.get(checksum, each) for checksum, each in zip(checksums, saved["tensors"])]}
    if not state.is_main_process:
        dist.gather_object(own | {"tensors": map_tensors(own["tensors"], Tensor.cpu)})
        return []
    everyone: list[Any] = [None] * state.num_processes
    dist.gather_object(None, everyone)
    return [saved, *everyone[1:]]


def saved_values(folder: Path) -> Iterator[tuple[str, Any]]:
    """What a checkpoint holds beside the first model's weights, by name and as plain data."""
    rest = checkpoint.load_plain(folder / checkpoint.REST)
    yield "the optimizer", rest["optimizer"]
    for name, state in rest["others"].items():
        yield f"the saved object {name}", state
    for rank, saved in enumerate(rest["variables"]):
        tensors = [
            rest["variables"][0]["tensors"][each] if isinstance(each, int) else each for each in saved["tensors"]
        ]
        for nodes in saved["scopes"].values():
            for name, node in nodes.items():
                if node:
                    yield from flattened(f"{name} (of process {rank})" if rank else name, node, tensors)
