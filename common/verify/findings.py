"""What differs between two trials. Finding it needs no knowledge of the fault; the likely causes come second."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import texts
from .tracing import WEIGHTS, Logged, StepId, Trace
from .values import Sketch, alike, arrays_alike, identical, shown

SMALL_MICRO_BATCH = (
    "code that only some processes run, or that needs several samples, as a top-k or a contrastive loss does. A "
    "micro-batch may have a single one, if only as padding. Choose a batch size that divides, with drop_last=True."
)
COMPARES_SAMPLES = (
    "a loss that compares samples, as a contrastive one does. Splitting the batch changes that objective, since each "
    "micro-batch has fewer negatives. Train on one process without micro_batch, or report the split with the result."
)
OWN_GENERATOR = "a data set with a generator of its own. Draw from torch, numpy.random or random, which the run seeds."
PER_PROCESS = (
    "a score from one process's own samples, or a mean of means. Gather one value per sample with gather_for_metrics. "
    "Give a metrics library gathered values, and turn its own summing off (torchmetrics: sync_on_compute=False)."
)
PER_MICRO_BATCH = "code that runs once per micro-batch, such as an EMA. Put it under `if accelerator.sync_gradients:`."
UNSAVED = (
    "state that lies deeper than the variables of the functions that loop over the epochs and the batches, as in a "
    "closure or a library's object. Keep it in a variable there, or hand it to register_for_checkpointing."
)
POSITION = (
    "a place that a resume does not restore: `islice`, `zip(range(…), loader)`, or a `break` between `for epoch` and "
    "`for batch`, which runs again. Use enumerate or epochs(max_updates=), and break after the loop over the batches."
)
CLOCK = "a decision by the clock, which differs from run to run. A saved reading also includes the downtime."
OWN_FILES = (
    "a file that the script writes and reads back, which is no part of a checkpoint. Keep its content in a variable, "
    "or use best= for the best weights."
)
BY_SIGN = {"own generator": OWN_GENERATOR, "own files": OWN_FILES, "clock": CLOCK, "position": POSITION}
AFTER_LOOP = (
    "code after the loop that needs an object from within it that is no plain data, such as a figure. A finished run "
    "yields no epoch, so make that after the loop."
)
SCHEDULE = (
    "a schedule or a learning rate that is multiplied by num_processes, as plain Accelerate needs. Take that factor "
    "out: a batch is a global one, and a prepared scheduler steps once per update."
)


class Finding(NamedTuple):
    text: str
    causes: list[str]


def between_sizes(one: Trace, several: list[Trace]) -> Iterator[Finding]:
    main = several[0]
    tolerance = one.tolerance / 5
    for name in "global batch", "steps":
        ours, theirs = ([run[name] for run in trace.runs] for trace in (one, main))
        if ours != theirs:
            causes = ["a batch size or a budget that follows the number of processes. Fix it: --global-batch-size."]
            if name == "steps":
                causes.append("a count of the loop's runs, as by `islice`: those are micro-batches.")
            if "clock" in one.signs:
                causes.insert(0, CLOCK)
            yield Finding(f"{name}: {listed(ours)} on one process, and {listed(theirs)} on {len(several)}", causes)
            return
    assert main.lockstep
    by_kind = {"learning rate": [SCHEDULE], "gradient": gradient_causes(one, main)}
    for kind, found in main.lockstep.findings.items():
        yield Finding(
            f"on {len(several)} processes: {found}",
            by_kind.get(kind, [PER_MICRO_BATCH, "weights that follow one process's own samples."]),
        )
    if text := first(other_gathers(one, main, tolerance)):
        noise = "a collate_fn whose padding or draws reach the values."
        yield Finding(text, [PER_PROCESS, noise])
    if text := first(other_logs_between_sizes(one, several, tolerance)):
        yield Finding(text, [PER_PROCESS])
    if text := first(other_texts(one, main, tolerance, len(several))):
        yield Finding(text, [PER_PROCESS])
    schedules_differ = "learning rate" in main.lockstep.findings  # the optimizer's state would only repeat that
    if not schedules_differ and (text := first(other_variables_between_sizes(one, several, tolerance))):
        yield Finding(text, [PER_MICRO_BATCH, PER_PROCESS])


def gradient_causes(one: Trace, several: Trace) -> list[str]:
    assert several.lockstep
    if "own generator" in one.signs:
        return [OWN_GENERATOR]
    sides_differ = {side for _, side in one.squares} != {side for _, side in several.squares}
    if sides_differ and rows_per_sample(one) & rows_per_sample(several):
        return [COMPARES_SAMPLES]
    if 0.8 < several.lockstep.ratio * several.largest_micro_batch / one.largest_micro_batch < 1.25:
        return ['a sum of your own, written as a mean times a count. Call accelerator.backward(loss, reduction="sum").']
    causes = []
    if "collate" in one.signs:
        causes.append(
            "a collate_fn that draws, mixes samples or pads: it sees only its own micro-batch. Draw in the data set's "
            "__getitem__, and keep padding out of the loss."
        )
    causes.append(
        "a mean of your own over tokens, pixels or weights. Pass their total: accelerator.backward(loss, count=n)."
    )
    causes.append("ids or an order from a set, which differ in each process that is launched. Use sorted.")
    causes.append("random draws that only some processes make, or from NumPy. Draw from torch, on every process.")
    return [*causes, COMPARES_SAMPLES]


def rows_per_sample(trace: Trace) -> set[int]:
    """Of the square matrices that may compare each sample with each."""
    return {side // samples for samples, side in trace.squares if samples > 1 and side % samples == 0}


def other_texts(one: Trace, several: Trace, tolerance: float, processes: int) -> Iterator[str]:
    for (place, line), ours in one.texts.items():
        theirs = several.texts.get((place, line), "")
        latest = one.latest_losses[place]
        our_numbers = list(texts.numbers_in(ours))
        their_numbers = list(texts.numbers_in(theirs))
        if len(our_numbers) != len(their_numbers):
            continue
        for mine, other in zip(our_numbers, their_numbers):
            margin = 1.01 * mine.rounding + tolerance * abs(mine.value) * bool(mine.rounding)
            is_latest_loss = latest is not None and abs(mine.value - latest) <= margin
            if (
                abs(mine.value - other.value) > margin
                and not is_latest_loss
                and (mine.value, other.value) != (1, processes)
            ):
                written = differs(
                    f"a number that {line} writes", mine.value, other.value, "on one process", f"on {processes}"
                )
                yield f"after step {place.step}, {written}"


def other_bytes(one: Trace, several: Trace) -> Iterator[Finding]:
    names = (name for name in one.at_end if name.startswith(WEIGHTS))
    if name := next((name for name in names if not identical(one.at_end[name], several.at_end.get(name))), None):
        cause = (
            "random draws that only some micro-batches or processes make, as in an evaluation before the forward "
            "pass. Move them after optimizer.step(), or evaluate on a prepared loader."
        )
        yield Finding(f"under bitwise, {name} has other bytes on one process than on several", [cause])


def other_gathers(one: Trace, several: Trace, tolerance: float) -> Iterator[str]:
    for (place, name), ours in one.gathered.items():
        theirs = several.gathered.get((place, name))
        if theirs is not None and not gathers_alike(ours, theirs, tolerance):  # a script may gather only on several
            yield f"after step {place.step}, {name} differs"


def gathers_alike(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    """Each side has the results of its calls. Those of several processes come in larger pieces, or padded wider."""
    width = min(np.shape(each)[1] if np.ndim(each) else 1 for each in [*ours, *theirs])
    first, second = (np.concatenate([np.atleast_2d(each)[:, :width] for each in side]) for side in (ours, theirs))
    if arrays_alike(first, second, tolerance) or differ_only_in_padding(first, second):
        return True
    # One number from each process, a batch's mean that was repeated, or a table of counts: the script adds them up.
    same_sum = alike(float(first.sum()), float(second.sum()), tolerance)
    if first.shape == second.shape:
        return same_sum and all((np.atleast_2d(each) == np.atleast_2d(each)[:1]).all() for each in ours)
    return same_sum or alike(float(first.mean()), float(second.mean()), tolerance)


def differ_only_in_padding(first: np.ndarray, second: np.ndarray) -> bool:
    """A collate_fn may fill the ends of rows with one value, and pad_across_processes with another."""
    if first.shape != second.shape or first.shape[1] < 2:
        return False
    other = first != second
    at_row_ends = not other[:, 0].any() and (other[:, 1:] >= other[:, :-1]).all()
    return bool(at_row_ends) and len(np.unique(first[other])) == len(np.unique(second[other])) == 1


def other_logs_between_sizes(one: Trace, several: list[Trace], tolerance: float) -> Iterator[str]:
    for key, ours in one.logged.items():
        place, name = key
        by_rank = [trace.logged[key] for trace in several if key in trace.logged]
        if not by_rank:
            yield f"after step {place.step}, {name} is missing on {len(several)} processes"
            continue
        theirs = by_rank[0]
        if ours[-1].of_own_batch and theirs[-1].of_own_batch:
            continue
        for mine, other in zip(reversed(distinct(ours)), reversed(distinct(theirs))):
            if not alike(mine, other, tolerance):
                yield f"after step {place.step}, {differs(name, mine, other, 'on one process', f'on {len(several)}')}"


def other_variables_between_sizes(one: Trace, several: list[Trace], tolerance: float) -> Iterator[str]:
    """The state that training has changed, and scores. What the ranks disagree on is each one's own affair."""
    main = several[0]
    for name, ours in one.at_end.items():
        theirs = main.at_end.get(name)
        if theirs is None or not all(identical(theirs, trace.at_end.get(name)) for trace in several):
            continue
        if name in one.at_start or name.startswith("the "):
            matters = not never_changed(name, one, main) and not counts_the_loop(name, one, main)
            matters &= getattr(ours, "shape", None) == getattr(theirs, "shape", None)
        else:
            matters = isinstance(ours, float) and name.isidentifier() and one.after_last_batch.get(name) != ours
        if matters and not alike(ours, theirs, tolerance):
            yield f"in the end, {differs(name, ours, theirs, 'on one process', f'on {len(several)}')}"


def after_kill(whole: list[Trace], resumed: list[Trace], killed: StepId) -> Iterator[Finding]:
    seen = [cause for sign, cause in BY_SIGN.items() if sign in whole[0].signs]
    causes = seen or [UNSAVED, POSITION]
    mains = whole[0], resumed[0]
    ours, theirs = ([run["steps"] for run in trace.runs] for trace in mains)
    if ours != theirs:
        yield Finding(f"steps: {listed(ours)} unbroken, and {listed(theirs)} resumed", seen or [POSITION, UNSAVED])
    elif text := first(itertools.chain(other_steps(*mains, killed), other_reports(*mains, killed))):
        yield Finding(text, causes)
    names = dict.fromkeys(name for pair in zip(whole, resumed) for name in other_variables(*pair))
    roots = list(dict.fromkeys(name.removeprefix("len(").rstrip(")").split(".")[0].split("[")[0] for name in names))
    if names:
        name = next(iter(names))
        text = differs(name, whole[0].at_end.get(name), resumed[0].at_end.get(name), "unbroken", "resumed")
        if others := roots[1:9]:
            text += f". These differ too: {', '.join(others)}"
        yield Finding(f"in the end, {text}", causes[:1])


def other_steps(whole: Trace, resumed: Trace, killed: StepId) -> Iterator[str]:
    for place, steps in whole.steps.items():
        if place < killed:
            continue
        for ours, theirs in zip(steps, resumed.steps.get(place, [{}])):
            for name in ours:
                if ours[name] != theirs.get(name):
                    yield f"in step {place.step + 1}, {name} differs"


def other_reports(whole: Trace, resumed: Trace, killed: StepId) -> Iterator[str]:
    """Of what follows the step of the kill, a part came before the checkpoint."""
    for key, ours in whole.gathered.items():
        theirs = resumed.gathered.get(key, [])
        same = len(ours) == len(theirs) and all(np.array_equal(*pair, equal_nan=True) for pair in zip(ours, theirs))
        if key[0] > killed and not same:
            yield f"after step {key[0].step}, {key[1]} differs"
    for key, logs in whole.logged.items():
        place, name = key
        if place > killed and key not in resumed.logged:
            yield f"after step {place.step}, {name} is missing"
        elif place >= killed:
            for mine, other in zip(reversed(logs), reversed(resumed.logged.get(key, []))):
                if not identical(mine.value, other.value):
                    yield f"after step {place.step}, {differs(name, mine.value, other.value, 'unbroken', 'resumed')}"


def other_variables(whole: Trace, resumed: Trace) -> Iterator[str]:
    """A variable that only the earlier epochs have set is passed over, unless something that lasts has lost it."""
    lasting = {name.split(".")[0] for name in whole.at_start}
    # The script's own counters come first, since the rest may only follow from them.
    for name in sorted(whole.at_end, key=lambda name: (name not in whole.at_start, not name.isidentifier())):
        ours = whole.at_end[name]
        if name not in resumed.at_end:
            if name.split(".")[0] in lasting:
                yield name
            continue
        same = identical(ours, resumed.at_end[name]) or never_changed(name, whole, resumed, or_restored=False)
        if not same and (name in whole.at_start or not counts_the_loop(name, whole, resumed)):
            yield name


def after_rerun(finished: Trace, again: Trace) -> Iterator[Finding]:
    if any(steps and again.runs[place.run]["is named"] for place, steps in again.steps.items()):
        yield Finding("it trains again", ["a config or a run_dir that differs each time, as by the time of day."])
    shapes = {
        each.shape for name, each in finished.at_end.items() if name.startswith(WEIGHTS) and hasattr(each, "shape")
    }
    for name, ours in finished.at_end.items():
        is_part = name in finished.at_start and not name.isidentifier()  # a bare tensor may be the latest batch
        is_moment = ".state[" in name  # a finished run does not load its optimizers' moments
        is_weight = isinstance(ours, Sketch) and ours.shape in shapes and is_part and not is_moment
        if is_weight and not identical(ours, again.at_end.get(name)):
            yield Finding(
                f"in the end, {name} has other bytes", [OWN_FILES if "own files" in finished.signs else UNSAVED]
            )
            return


def never_changed(name: str, first: Trace, second: Trace, or_restored: bool = True) -> bool:
    """A constant, such as the number of processes. Tensors count only with `or_restored`: a resume sets them."""
    if not or_restored and (isinstance(first.at_end[name], Sketch) or name.startswith("the ")):
        return False
    return all(name in each.at_start and identical(each.at_start[name], each.at_end[name]) for each in (first, second))


def counts_the_loop(name: str, *traces: Trace) -> bool:
    """The index from `enumerate`. Whatever depends on it is compared anyway."""
    ends = [(trace.at_end[name], trace.last_loop_length) for trace in traces]
    return all(type(value) is int and value in (length - 1, length) for value, length in ends)


def differs(name: str, ours: Any, theirs: Any, here: str, there: str) -> str:
    if isinstance(ours, Sketch) or isinstance(theirs, Sketch) or identical(ours, theirs):
        return f"{name} differs"
    return f"{name} is {shown(ours)} {here}, and {shown(theirs)} {there}"


def distinct(logs: list[Logged]) -> list[Any]:
    """A body may log the same in each micro-batch."""
    values = [each.value for each in logs]
    return [value for before, value in zip([None, *values], values) if before is None or not identical(before, value)]


def listed(numbers: list[Any]) -> str:
    return ", ".join(map(str, numbers))


def first(found: Iterator[str]) -> str | None:
    return next(found, None)
