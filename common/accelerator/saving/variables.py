"""Which of the script's variables a resume would not restore. They are only read.

These are the numbers, and the objects with a `state_dict`, in the function that loops over `epochs()`.
"""

import contextlib
import inspect
import numbers
from types import FrameType
from typing import Any

from torch import Tensor, nn

from .state import TrainingState, fingerprint, inner_optimizer, map_tensors

Digests = dict[str, str]


class Variables:
    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.frame: FrameType | None = None
        self.at_start: Digests = {}
        self.at_batch_loop: Digests = {}  # running sums, which an epoch's opening code makes
        self.made_by_opening: set[str] | None = None
        self.follow_epoch: set[str] = set()  # the loop's own variable may be left over from an earlier loop
        self.epoch = 0

    def watch_caller(self) -> None:
        """Called from a generator. Other generators may stand between it and the script, as tqdm's does."""
        frame: Any = inspect.currentframe()
        frame = frame.f_back
        while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
            frame = frame.f_back
        self.frame = frame
        self.at_start = self.digests(with_objects=True)
        self.follow_epoch = set(self.at_start)

    def note_batch_loop(self, epoch: int) -> None:
        now = self.digests(with_objects=False)
        if self.made_by_opening is None:  # later, whatever the last epoch's body has left behind is there too
            self.made_by_opening = now.keys() - self.at_start.keys()
        self.at_batch_loop = {name: now[name] for name in self.made_by_opening if name in now}
        self.follow_epoch = {name for name in self.follow_epoch if now.get(name) == repr(epoch)}
        self.epoch = epoch

    def unsaved(self, within_epoch: bool) -> list[str]:
        now = self.digests(with_objects=True)
        before = self.at_start | (self.at_batch_loop if within_epoch else {})
        changed = [name for name in before if now.get(name, before[name]) != before[name]]
        return [name for name in changed if not (name in self.follow_epoch and now[name] == repr(self.epoch))]

    def release(self) -> None:
        self.frame = None

    def digests(self, with_objects: bool) -> Digests:
        digests = {}
        for name, value in local_variables(self.frame).items():
            is_number = isinstance(value, numbers.Number)
            if is_number or isinstance(value, Tensor) and value.ndim == 0 and not isinstance(value, nn.Parameter):
                digests[name] = repr(value if is_number else value.item())
            elif with_objects and hasattr(type(value), "state_dict"):
                with contextlib.suppress(Exception):  # whatever it is, it was not handed to us
                    digests[name] = self.digest_of_unsaved(value)
        return digests

    def digest_of_unsaved(self, value: Any) -> str:
        state = self.state
        saved = [*state.models, *state.optimizers, *state.others.values(), state.scaler]
        inner = [value, getattr(value, "scheduler", None)]
        if not hasattr(value, "get_last_lr"):  # a scheduler has an optimizer too, but is no wrapper of it
            inner.append(inner_optimizer(value))
        if any(each is other for each in inner if each is not None for other in saved):
            return ""
        # A wrapper or a part of a saved model has that model's tensors.
        tensors = [*state.parameters(), *(buffer for module in state.modules for buffer in module.buffers())]
        addresses = {each.data_ptr() for each in tensors}
        return repr(map_tensors(value.state_dict(), lambda each: each.data_ptr() in addresses or fingerprint(each)))


def local_variables(frame: FrameType | None) -> dict[str, Any]:
    if frame is None:
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()  # before Python 3.13 the frame keeps this copy, and with it a batch's tensors
    return variables
