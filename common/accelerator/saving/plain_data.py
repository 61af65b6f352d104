"""Lets a dict, a namespace or a dataclass be saved like an object with a `state_dict`, and restores it in place."""

import argparse
import dataclasses
from types import SimpleNamespace
from typing import Any


class PlainData:
    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def state_dict(self) -> dict[Any, Any]:
        return entries_of(self.holder)

    def load_state_dict(self, saved: dict[Any, Any]) -> None:
        restore(self.holder, saved)


def is_plain_data(value: Any) -> bool:
    if hasattr(value, "state_dict") or isinstance(value, type):
        return False
    return isinstance(value, dict | SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(value)


def live_entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return holder
    if hasattr(holder, "__dict__"):
        return vars(holder)
    return {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}  # it has slots


def entries_of(holder: Any) -> dict[Any, Any]:
    return {name: entries_of(each) if is_plain_data(each) else each for name, each in live_entries(holder).items()}


def restore(holder: Any, saved: dict[Any, Any]) -> None:
    """The script may hold an inner dict or list under a name of its own, so those are restored in place too."""
    live = live_entries(holder)
    for name in live.keys() - saved.keys():
        del live[name]
    for name, value in saved.items():
        if is_plain_data(live.get(name)) and isinstance(value, dict):
            restore(live[name], value)
        elif isinstance(live.get(name), list) and isinstance(value, list):
            live[name][:] = value
        elif isinstance(holder, dict):
            holder[name] = value
        else:
            object.__setattr__(holder, name, value)
