"""Which run this is: a flat table of named values. Two runs are the same if their tables agree.

A value that only one table has is passed over, since an earlier release or torch may not have known it. So a value
that holds only under some condition has that condition in its name.
"""

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .. import code, formats, secrets
from ..batches import data_sketch
from ..settings import Settings, are_equal, guessed_secrets
from .metrics_log import Row
from .provenance import Layers

# These choose an implementation, which may follow the device.
NO_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
SET_ORDER = "ids or an order from a set differ in each launch, so use sorted"
EDITED = "{name} has been edited"
UNSTRETCHABLE = "its scheduler was built for {before[0]:,} steps, and only a LambdaLR can be stretched to {now[0]:,}"


class Verdict(enum.Enum):
    OTHER_RUN = enum.auto()
    EDIT = enum.auto()  # it may be a repair, which only the user knows
    DOUBT = enum.auto()  # the run has not kept the value, or may not keep it


class Entry(NamedTuple):
    value: Any
    verdict: Verdict = Verdict.OTHER_RUN  # if it differs
    message: str = "{name} is {now}, but {before} in that run"
    is_required: bool = False  # a table that lacks it has None there
    agrees: Callable[[Any, Any], bool] = are_equal


class Difference(NamedTuple):
    verdict: Verdict
    text: str


Table = dict[str, Entry]
Entries = Iterator[tuple[str, Entry]]


def compare(now: Table, before: Table) -> list[Difference]:
    found = []
    for name, entry in (now | before).items():
        if entry.is_required or (name in now and name in before):
            ours, theirs = (table[name].value if name in table else None for table in (now, before))
            if not entry.agrees(ours, theirs):
                found.append(Difference(entry.verdict, entry.message.format(name=name, now=ours, before=theirs)))
    return list(dict.fromkeys(found))


def is_same_run(found: list[Difference], settings: Settings) -> bool:
    return not texts(found, Verdict.OTHER_RUN) if settings.allows_edits else not found


def is_other_run(found: list[Difference], settings: Settings) -> bool:
    """With only doubts, it is neither this nor the same."""
    return bool(texts(found, Verdict.OTHER_RUN) or (texts(found, Verdict.EDIT) and not settings.allows_edits))


def texts(found: list[Difference], *verdicts: Verdict) -> list[str]:
    return [each.text for verdict in verdicts or Verdict for each in found if each.verdict is verdict]


def differences(settings: Settings, stored: Row, now: Row | None = None) -> list[Difference]:
    """`stored` is a checkpoint's progress, a finished run's results, or a start.

    `now` is this run's own record. Before `epochs()` there is none, and only the command is compared.
    """
    flags = settings.flags | code.declared_flags(settings.modules)
    gained = flags - settings.given_flags - stored["options"].keys()  # such a flag contradicts no run
    command = {
        "options": {name: value for name, value in settings.config.items() if name not in gained},
        "guessed_secrets": None if stored["guessed_secrets"] is None else guessed_secrets(settings.hidden),
        "code": code.as_now(stored["code"], settings.script),
        "settings_files": settings.file_digests,
        "opening_cell": settings.cell,
    }
    ours = dict(command_entries(command, settings, flags))
    theirs = dict(command_entries(stored, settings, flags))
    if now:
        ours.update(training_entries(now))
        theirs.update(training_entries(stored))
    found = compare(ours, theirs)
    if now and not texts(found, Verdict.OTHER_RUN):  # or the cause of the other layers is named already
        return layer_differences(now["layers"], stored["layers"]) + found
    return found


def layer_differences(now: list[Layers], stored: list[Layers]) -> list[Difference]:
    """The first of each model."""
    tables = ((dict(layer_entries(ours)), dict(layer_entries(theirs))) for ours, theirs in zip(now, stored))
    return [first for pair in tables for first in compare(*pair)[:1]]


def command_entries(record: Row, settings: Settings, flags: Iterable[str]) -> Entries:
    option = Entry(None, is_required=True)
    if not settings.flags:
        option = option._replace(
            message=f"{option.message} (a key that leaves the result as it is belongs in may_change=)"
        )
    for name, value in settings.binding(record["options"]).items():
        entry = option._replace(value=value)
        written = record["options"][name]
        if secrets.HIDDEN in repr(written) and secrets.could_be(written, settings.config.get(name)):
            message = "{name} was taken for a secret in that run, so it cannot be compared"
            entry = entry._replace(verdict=Verdict.DOUBT, message=message)
        yield f"--{name.replace('_', '-')}" if name in flags else name, entry
    for name, digest in (record["guessed_secrets"] or {}).items():
        if name.partition(".")[0].replace("-", "_") not in settings.may_change:
            message = "{name} has changed, and may be either a secret or a setting"
            yield f"the hidden {name}", Entry(digest, Verdict.DOUBT, message, is_required=True)

    for module in record["code"].values():
        if module["digest"]:
            yield module["path"], Entry((module["digest"], module["flags"]), Verdict.EDIT, EDITED)
        else:
            yield module["path"], unknown("that run has lost its copy of {name}")
    for file, digest in record["settings_files"].items():
        yield f"the file {file}", Entry(digest, Verdict.EDIT, EDITED)
    if record["opening_cell"]:
        yield "the cell that makes the accelerator", Entry(record["opening_cell"], Verdict.EDIT, EDITED)


def unknown(message: str) -> Entry:
    return Entry(None, Verdict.DOUBT, message, is_required=True, agrees=lambda *_: False)


def training_entries(record: Row) -> Entries:
    if record["seed"] is not None:
        yield "the seed", Entry(record["seed"])
    yield from data_entries(record)
    for name, value in record["shape"].items():
        yield name, Entry(value)
    for number, optimizer in enumerate(record["optimizers"], 1):
        yield from optimizer_entries(f"optimizer {number}", optimizer)
    yield from scheduler_entries(record)
    if cells := record["notebook"]:
        yield from notebook_entries(cells)


def data_entries(record: Row) -> Entries:
    data = record.get("data") or "the data", record.get("data_digest")
    message = "{now[0]} gives other samples than that run had"
    yield "the data", Entry(data, message=message, agrees=lambda now, before: now[1] == before[1])
    if record.get("split_digest") is not None:
        yield "the hold-out", Entry(record["split_digest"], message="the hold-out is another than in that run")
    for number, sketches in enumerate(record["data_sketches"]):
        message = f"the data gives other samples than that run had ({SET_ORDER})"
        yield f"loader {number}", Entry(sketches, message=message, agrees=data_sketch.have_same_samples)
        message = f"collate_fn gives other batches than in that run ({SET_ORDER})"
        batches = Entry(sketches, Verdict.EDIT, message, agrees=data_sketch.have_same_batches)
        yield f"loader {number} on {record['platform']}", batches  # padding may follow the precision


def optimizer_entries(name: str, optimizer: Row) -> Entries:
    def agrees(now: str, before: str) -> bool:
        return now == before or not hasattr(torch.optim, now)  # a class of the script's own may have been renamed

    yield name, Entry(optimizer["type"], agrees=agrees)
    for number, group in enumerate(optimizer["groups"], 1):
        for key in sorted(group.keys() - {*NO_SETTINGS, "lr", "initial_lr"}):
            yield f"{key} of {name}, group {number},", Entry(group[key])
        # A scheduler has set `lr` for the first step, which may follow the run's length.
        yield f"the learning rate, lr, of {name}, group {number},", Entry(group.get("initial_lr", group.get("lr")))


def scheduler_entries(record: Row) -> Entries:
    """A LambdaLR can be stretched to another length. Another scheduler's state may follow torch's version."""
    length = record["schedule_steps"], record["planned_steps"], record["planned_epochs"]
    other_settings = "a scheduler has other settings than in that run"
    if record["rates"] is not None:
        yield f"the rates for {length}", Entry(record["rates"], message=other_settings)
    is_known = record["rates"] is not None or record["schedulers"] != formats.NO_SCHEDULERS
    if record.get("is_stretchable") or not is_known:
        return
    state = Entry(record["schedulers"], message=other_settings)
    yield f"the schedulers for {length} under torch {record['versions'].get('torch')}", state
    if record["schedule_steps"] is not None:
        yield (
            "the schedule",
            Entry((record["schedule_steps"], record["schedulers"]), message=UNSTRETCHABLE, agrees=fits),
        )


def fits(now: tuple[int, str], before: tuple[int, str]) -> bool:
    """Whether two schedules have one length, or begin from one state whatever their lengths."""
    return now[0] == before[0] or now[1] == before[1]


def notebook_entries(cells: Row) -> Entries:
    if cells["running"]:
        yield "the running cell", Entry(cells["running"], Verdict.EDIT, EDITED, is_required=True)
    else:
        yield "the running cell", unknown("there is no script file, so nothing says that the code is the same")
    for name, digest in cells["names"].items():
        yield f"the notebook's {name}", Entry(digest, Verdict.EDIT, EDITED)


def layer_entries(layers: Layers) -> Entries:
    for name, layer in layers.items():
        yield f"layer {name}", Entry(layer["type"], Verdict.EDIT, "{name} is {now}, but was {before}", is_required=True)
        for key in sorted(layer.keys() - {"type"}):
            yield f"layer {name} has {key}", Entry(layer[key], Verdict.EDIT, "{name} {now}, but had {before}")
