"""The three checks of verify.py: which trials each one runs, and its verdict."""

import gc
import signal
import sys
import tempfile
from pathlib import Path

# The trials are forked from this process, so they need not import these again.
import accelerate  # noqa: F401
import matplotlib.figure  # noqa: F401
import torch._dynamo  # noqa: F401

from common.errors import UserError

from . import files, findings
from .findings import Finding
from .lockstep import SIZES, Lockstep
from .tracing import Orders, StepId, Trace
from .trials import Launch, Script, run_together


class Trials:
    """Launches the script, each time in a folder under `scratch`."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.scratch = script.scratch
        self.opened: set[str] = set()

    def run(self, doing: str, folder: str, processes: int, orders: Orders | None = None) -> Launch:
        trial = Launch(self.script, self.scratch / folder, processes, orders or Orders())
        self.launch(doing, trial)
        return trial

    def in_lockstep(self) -> list[Launch]:
        (steps := self.scratch / "sizes").mkdir()
        trials = [
            Launch(self.script, steps / str(size), size, Orders(lockstep=Lockstep(steps, size))) for size in (1, *SIZES)
        ]
        trials[1].fresh_rank = 1
        self.launch("running on 2 and 3 processes, in lockstep with one that takes each batch whole", *trials)
        return trials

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


def check_sizes(trials: Trials) -> tuple[list[Finding], list[Launch]]:
    """Also returns the trials that have ended well, from the fewest processes to the most."""
    one, *others = trials.in_lockstep()
    if one.failure:
        raise UserError(f"on one process, {trials.script.file} {one.failure}")
    found: list[Finding] = []
    for several in others:
        if several.failure:
            causes = [] if "ERROR:" in several.failure else [findings.SMALL_MICRO_BATCH]
            found.append(Finding(f"on {several.processes} processes, it {several.failure}", causes))
        else:
            found += findings.between_sizes(one.trace, several.traces)
    # The second trial mostly repeats the first.
    by_cause = {tuple(finding.causes): finding for finding in reversed(found)}
    return list(by_cause.values())[::-1], [one, *(each for each in others if not each.failure)]


def check_bytes(trials: Trials, whole: Launch) -> list[Finding]:
    """With its noise, which the lockstep has set aside."""
    alone = trials.run("running on one process, for bitwise's bytes", "alone", 1)
    if alone.failure:
        return [Finding(f"on one process, it {alone.failure}", [])]
    return list(findings.other_bytes(alone.trace, whole.trace))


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


def check_kill(trials: Trials, whole: Launch, place: StepId, where: str) -> list[Finding]:
    where = f"at step {place.step}, {where}"
    killed = trials.run(f"killing it {where}", where, whole.processes, Orders(kill_at=place))
    if not killed.failure.startswith("ended with status -9"):
        return [Finding(f"it could not be killed {where}. It {killed.failure or 'never got there'}", [])]
    resumed = trials.run("resuming", where, whole.processes, Orders(after_downtime=True))
    if resumed.failure:
        return [Finding(f"killed {where}, the next launch {resumed.failure}", [findings.UNSAVED])]
    if len(resumed.trace.runs) <= place.run or resumed.trace.runs[place.run]["resumed from"] != place.step:
        causes = ["a config or a run_dir that differs each time, as by the time of day."]
        return [Finding(f"killed {where}, the next launch did not resume there", causes)]
    found = findings.after_kill(whole.traces, resumed.traces, place)
    return [Finding(f"killed {where}: {text}", causes) for text, causes in found]


def check_rerun(trials: Trials, whole: Launch) -> list[Finding]:
    again = trials.run("running the finished run again", whole.folder.name, whole.processes)
    if again.failure:
        return [Finding(f"it {again.failure}", [findings.AFTER_LOOP])]
    return list(findings.after_rerun(whole.trace, again.trace))


def print_verdict(guarantee: str, found: list[Finding], unchecked: str = "") -> bool:
    if found:
        print(f"FAILS  {guarantee}")
    else:
        print(f"UNCHECKED  {guarantee}: {unchecked}" if unchecked else f"holds  {guarantee}")
    explained = set()
    for text, causes in found:
        print(f"       {text[0].upper()}{text[1:]}")
        for cause in causes:
            if cause not in explained:
                print(f"         Likely cause: {cause}")
        explained.update(causes)
    sys.stdout.flush()
    return not (found or unchecked)


def check_all(trials: Trials) -> bool:
    scout = trials.run("looking for its run's folder", "scout", 1, Orders(only_find_run_dir=True))
    if scout.failure or not scout.trace.run_dir:
        raise UserError(f"{trials.script.file} {scout.failure or 'makes no common.Accelerator.'}")
    trials.script.run_dir = scout.trace.run_dir

    found, sizes = check_sizes(trials)
    whole = trials.run("running unbroken", "whole", sizes[-1].processes)
    if not (whole.failure or found) and whole.trace.runs[-1]["bitwise"]:
        found = check_bytes(trials, whole)
    verdicts = [print_verdict("the same result on 1, 2 and 3 processes", found)]
    if whole.failure:
        raise UserError(f"{trials.script.file} {whole.failure}")
    if "batchnorm" in whole.trace.signs:
        print(batchnorm_note(sizes))

    within, between = places_to_kill(whole.trace)
    found = check_kill(trials, whole, within, "within an epoch") if within else []
    found += check_kill(trials, whole, between, "at an epoch's end") if between else []
    unchecked = "" if within and between else "give it flags for two epochs or more, of two steps or more."
    verdicts.append(
        print_verdict("the same bytes after a kill, within an epoch and at an epoch's end", found, unchecked)
    )

    verdicts.append(print_verdict("the same weights when the finished run is run again", check_rerun(trials, whole)))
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
            if written := files.written_since(trials.script.started, trials.opened, flags, Path(scratch)):
                more = f" and {len(written) - 20:,} more" if len(written) > 20 else ""
                print(f"Files written outside its trial folders: {', '.join(written[:20])}{more}")
