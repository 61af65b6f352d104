"""What differs between two trials. Nothing here guesses why."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .lockstep import places
from .tracing import StepId, Trace
from .values import Leaves, alike, differs, identical


class Finding(NamedTuple):
    text: str
    name: str | None = None  # of a logged value or a variable, which may be a timing


def without_places(name: str) -> str:
    """A history's timings go by one name."""
    return re.sub(r"\[\d+\]", "[]", name)


def trial_name(processes: int) -> str:
    return "on one process, in micro-batches" if processes == 1 else f"on {processes} processes"


def between_sizes(one: Trace, several: list[Trace]) -> Iterator[Finding]:
    main = several[0]
    here, there = places(len(several), f"on {len(several)}")
    where = trial_name(len(several))
    for name in "global batch", "steps":
        ours, theirs = (listed(trace, name) for trace in (one, main))
        if ours != theirs:
            yield Finding(f"{name}: {ours} {here}, and {theirs} {there}")
            return
    assert main.lockstep
    for text in main.lockstep.findings.values():
        yield Finding(f"{where}: {text}")
    for (place, name), logged in one.logged.items():
        other = next((trace.logged[place, name] for trace in several if (place, name) in trace.logged), None)
        if not other:
            yield Finding(f"after step {place.step}, {name} is missing {where}", name)
        elif not (logged.of_own_batch and other.of_own_batch or alike(logged.value, other.value, one.tolerance / 5)):
            text = differs(name, logged.value, other.value, here, there)
            yield Finding(f"after step {place.step}, {text}", name)


def after_kill(whole: Trace, resumed: Trace, killed: StepId) -> Iterator[Finding]:
    ours, theirs = (listed(trace, "steps") for trace in (whole, resumed))
    if ours != theirs:
        yield Finding(f"steps: {ours} unbroken, and {theirs} resumed")
        return
    for place, step in whole.steps.items():
        if place >= killed and (name := next(differing(step, resumed.steps.get(place, {})), None)):
            yield Finding(f"in step {place.step + 1}, {name} differs")
            break
    yield from other_weights(whole, resumed)
    for (place, name), logged in whole.logged.items():
        other = resumed.logged.get((place, name))
        if place > killed and not other:  # of what follows the step of the kill, a part came before the checkpoint
            yield Finding(f"after step {place.step}, {name} is missing", name)
        elif place >= killed and other and not identical(logged.value, other.value):
            text = differs(name, logged.value, other.value, "unbroken", "resumed")
            yield Finding(f"after step {place.step}, {text}", name)
    for name in differing(whole.saved, resumed.saved):
        text = differs(name, whole.saved[name], resumed.saved[name], "unbroken", "resumed")
        yield Finding(f"in the last checkpoint, {text}", name)


def after_rerun(finished: Trace, again: Trace) -> Iterator[Finding]:
    if any(again.runs[place.run]["is named"] for place in again.steps):
        yield Finding("it trains again")
    yield from other_weights(finished, again)


def other_weights(first: Trace, second: Trace) -> Iterator[Finding]:
    if name := next(differing(first.weights, second.weights), None):
        yield Finding(f"in the end, {name} has other bytes")


def unsteady(first: Trace, second: Trace) -> set[str]:
    """The logged values and the variables that differ between two unbroken runs, as timings do."""
    logged = [{key: each.value for key, each in trace.logged.items()} for trace in (first, second)]
    names = [name for _, name in differing(*logged)] + list(differing(first.saved, second.saved))
    return set(map(without_places, names))


def differing(first: dict, second: Leaves | dict) -> Iterator:
    """Of the names that both have: a checkpoint leaves out what the script has not changed since it began."""
    return (name for name, value in first.items() if name in second and not identical(value, second[name]))


def listed(trace: Trace, name: str) -> str:
    return ", ".join(str(run[name]) for run in trace.runs)
