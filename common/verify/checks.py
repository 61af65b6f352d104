"""The three checks of verify.py: which trials each one runs, and its verdict."""

import functools
import gc
import itertools
import signal
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

# The trials are forked from this process, so they need not import these again.
import accelerate  # noqa: F401
import matplotlib.figure  # noqa: F401
import torch._dynamo  # noqa: F401

from common.errors import UserError

from . import files, findings
from .findings import Finding
from .lockstep import LEADER, SIZES, Lockstep
from .tracing import KILL_NOTE, Orders, StepId, Trace
from .trials import Launch, Script, run_together


class Trials:
    """Launches the script, each time in a folder under `scratch`."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.scratch = script.scratch
        self.opened: set[str] = set()
        self.whole: Launch | None = None  # the unbroken one

    def run(self, doing: str, folder: str, processes: int, orders: Orders | None = None) -> Launch:
        trial = Launch(self.script, self.scratch / folder, processes, orders or Orders())
        self.launch(doing, trial)
        return trial

    def in_lockstep(self, has_micro_batch: bool) -> list[Launch]:
        (steps := self.scratch / "sizes").mkdir()
        followers = (*SIZES, 1) if has_micro_batch else SIZES  # one process may be the only one to split its share
        trials = [
            Launch(self.script, steps / str(size), max(1, size), Orders(lockstep=Lockstep(steps, size, followers)))
            for size in (LEADER, *followers)
        ]
        trials[1].fresh_rank = 1
        self.launch("running on 2 and 3 processes, in lockstep with one that takes each batch whole", *trials)
        return trials

    @functools.cached_property
    def unsteady(self) -> set[str]:
        """The names of timings. It takes a second unbroken run, so it waits until a value has differed."""
        assert self.whole
        orders = Orders(pause_at=places_to_kill(self.whole.trace)[0])
        again = self.run("running unbroken again, to set timings aside", "again", self.whole.processes, orders)
        return set() if again.failure else findings.unsteady(self.whole.trace, again.trace)

    def proven(self, found: Iterable[Finding]) -> list[str]:
        """All that is no logged value or variable, and the first of those that is no timing."""
        found = list(found)
        steady = (each.text for each in found if each.name and findings.without_places(each.name) not in self.unsteady)
        return [each.text for each in found if not each.name] + list(itertools.islice(steady, 1))

    def launch(self, doing: str, *trials: Launch) -> None:
        print(f"… {doing}", file=sys.stderr, flush=True)
        run_together(*trials)
        for trial in trials:
            for trace in trial.traces:
                self.opened |= trace.written
            if not (trial.failure or trial.orders.only_find_run_dir):
                trial.failure = incomplete(trial)


def incomplete(trial: Launch) -> str:
    runs = trial.trace.runs
    if not runs:
        return f"never called epochs() of a common.Accelerator:\n{trial.output(0)}"
    if any(run["steps"] is None for run in runs):
        return "did not finish its run. Call accelerator.end_training() at the end, outside any `except` block."
    if runs[0]["processes"] != trial.processes:
        return f"ran on {runs[0]['processes']} processes, not on {trial.processes}"
    return ""


def check_sizes(trials: Trials, one: Launch, others: list[Launch]) -> list[str]:
    """Of the first trial that differs, since the next would mostly repeat it."""
    for several in others:
        if several.failure:
            return [f"{findings.trial_name(several.processes)}, it {several.failure}"]
        if found := trials.proven(findings.between_sizes(one.trace, several.traces)):
            return found
    return []


def check_bytes(trials: Trials, whole: Launch) -> list[str]:
    """With its noise, which the lockstep has set aside."""
    alone = trials.run("running on one process, for bitwise's bytes", "alone", 1)
    if alone.failure:
        return [f"on one process, it {alone.failure}"]
    found = findings.other_weights(alone.trace, whole.trace)
    return [f"under bitwise, {each.text} on one process than on several" for each in found]


def batchnorm_note(trials: list[Launch]) -> str:
    sizes = [f"{each.trace.largest_micro_batch} on {each.processes}" for each in trials if each.traces]
    return (
        "       BatchNorm was set aside. It normalises each micro-batch by itself, so it sees other samples than in a "
        f"whole batch: {', '.join(sizes)} processes."
    )


def places_to_kill(whole: Trace) -> tuple[StepId | None, StepId | None]:
    """Midway through the last epoch that has several steps, and at the end of the epoch before the last."""
    by_epoch: dict[int, list[StepId]] = {}
    for place, epoch in whole.epochs.items():
        if place.run == len(whole.runs) - 1:
            by_epoch.setdefault(epoch, []).append(place)
    epochs = list(by_epoch.values())
    within = next((steps[(len(steps) - 1) // 2] for steps in reversed(epochs) if len(steps) > 1), None)
    return within, epochs[-2][-1] if len(epochs) > 1 else None


def check_kill(trials: Trials, whole: Launch, place: StepId, where: str) -> list[str] | None:
    """None if the run takes no checkpoint from there on."""
    killed = trials.run(f"killing it at step {place.step}, {where}", where, whole.processes, Orders(kill_at=place))
    if not (note := next(killed.folder.glob(f"{KILL_NOTE}-*"), None)):
        return [f"before its kill at step {place.step}, it {killed.failure}"] if killed.failure else None
    place = place._replace(step=int(note.name.rpartition("-")[2]))
    when = f"killed at step {place.step}"
    resumed = trials.run("resuming", where, whole.processes)
    if resumed.failure:
        return [f"{when}, the next launch {resumed.failure}"]
    if len(resumed.trace.runs) <= place.run or resumed.trace.runs[place.run]["resumed from"] != place.step:
        return [f"{when}, the next launch did not resume there"]
    return [f"{when}: {text}" for text in trials.proven(findings.after_kill(whole.trace, resumed.trace, place))]


def check_rerun(trials: Trials, whole: Launch) -> list[str]:
    again = trials.run("running the finished run again", whole.folder.name, whole.processes)
    if again.failure:
        return [f"it {again.failure}"]
    return [each.text for each in findings.after_rerun(whole.trace, again.trace)]


def print_verdict(guarantee: str, found: list[str], unchecked: str = "") -> bool:
    if found:
        print(f"FAILS  {guarantee}")
    else:
        print(f"UNCHECKED  {guarantee}: {unchecked}" if unchecked else f"holds  {guarantee}")
    for text in found:
        print(f"       {text[0].upper()}{text[1:]}")
    sys.stdout.flush()
    return not (found or unchecked)


def check_all(trials: Trials) -> bool:
    scout = trials.run("looking for its run's folder", "scout", 1, Orders(only_find_run_dir=True))
    if scout.failure or not scout.trace.run_dir:
        raise UserError(f"{trials.script.file} {scout.failure or 'makes no common.Accelerator.'}")
    trials.script.run_dir = scout.trace.run_dir

    one, *others = trials.in_lockstep(scout.trace.has_micro_batch)
    if one.failure:
        raise UserError(f"on one process, {trials.script.file} {one.failure}")
    sizes = [one, *(each for each in others if each.processes > 1 and not each.failure)]
    trials.whole = whole = trials.run("running unbroken", "whole", sizes[-1].processes)
    if whole.failure:
        raise UserError(f"{trials.script.file} {whole.failure}")

    found = check_sizes(trials, one, others)
    if not found and whole.trace.runs[-1]["bitwise"]:
        found = check_bytes(trials, whole)
    verdicts = [print_verdict("the same result on 1, 2 and 3 processes", found)]
    if whole.trace.has_batchnorm:
        print(batchnorm_note(sizes))

    within, between = places_to_kill(whole.trace)
    places = {"within an epoch": within, "at an epoch's end": between}
    kills = [check_kill(trials, whole, place, where) if place else None for where, place in places.items()]
    found = [text for texts in kills for text in texts or ()]
    unchecked = "give it flags for two epochs or more, of two steps or more." if None in kills else ""
    verdicts.append(
        print_verdict("the same bytes after a kill, within an epoch and at an epoch's end", found, unchecked)
    )

    verdicts.append(print_verdict("the same weights when the finished run is run again", check_rerun(trials, whole)))
    print("This covers what the run logs and saves, and not what the script only prints or writes itself.")
    if not all(verdicts):
        print("docs/verify.md has a table of causes.")
    return all(verdicts)


def verify(script: Path, flags: list[str], patience: float) -> bool:
    """Prints the verdicts, and returns whether every guarantee holds."""
    if not script.is_file():
        raise UserError(f"{script}: no such file.")
    gc.freeze()  # or each forked process would copy the imports' memory as it collects
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the script's files are put back
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(Script(script, flags, patience, Path(scratch)))
        try:
            return check_all(trials)
        finally:
            gc.unfreeze()  # or libraries report what is frozen as leaked, at exit
            if written := files.written_since(trials.script.started, trials.opened, flags, Path(scratch)):
                more = f" and {len(written) - 20:,} more" if len(written) > 20 else ""
                print(f"Files written outside its trial folders: {', '.join(written[:20])}{more}")
