"""The three checks of verify.py: which trials each one runs, and its verdict."""

import gc
import sys
import tempfile
import time
from pathlib import Path

# The trials are forked from this process, so they need not import these again.
import accelerate  # noqa: F401
import matplotlib.figure  # noqa: F401
import torch._dynamo  # noqa: F401

from common.errors import UserError

from . import files, findings
from .findings import Finding
from .lockstep import Lockstep
from .tracing import Orders, StepId, Trace
from .trials import Launch, Script, run_together

PROCESSES = 3  # so that most batches divide unevenly


class Trials:
    """Launches the script, each time in a folder under `scratch`."""

    def __init__(self, script: Script, scratch: Path) -> None:
        self.script = script
        self.scratch = scratch
        self.opened: set[str] = set()

    def run(self, doing: str, folder: str, processes: int, orders: Orders | None = None) -> Launch:
        trial = Launch(self.script, self.scratch / folder, processes, orders or Orders())
        self.launch(doing, trial)
        return trial

    def in_lockstep(
        self, doing: str, folder: str, without_noise: bool = False, micro_batch: int | None = None
    ) -> tuple[Launch, Launch]:
        """`micro_batch` holds for the trial on several processes."""
        steps = self.scratch / folder
        steps.mkdir()
        lead = Orders(lockstep=Lockstep(steps, True, PROCESSES), without_noise=without_noise)
        follow = Orders(
            lockstep=Lockstep(steps, False, PROCESSES), without_noise=without_noise, micro_batch=micro_batch
        )
        one = Launch(self.script, steps / "1", 1, lead)
        several = Launch(self.script, steps / str(PROCESSES), PROCESSES, follow)
        self.launch(doing, one, several)
        return one, several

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


def check_sizes(trials: Trials) -> tuple[list[Finding], int]:
    """Also returns the most processes that the script can run on."""
    one, several = trials.in_lockstep(f"running on 1 and {PROCESSES} processes, in lockstep", "sizes")
    if one.failure and not (several.failure and one.failure.startswith("hung")):
        raise UserError(f"on one process, {trials.script.file} {one.failure}")
    if several.failure:
        causes = ["code that only some processes run, or that needs a whole batch, as mixing samples in pairs does."]
        return [Finding(f"on {PROCESSES} processes, it {several.failure}", causes)], 1
    found = list(findings.between_sizes(one.trace, several.traces))
    largest = one.trace.largest_micro_batch
    if not (found or one.trace.runs[-1]["bitwise"]) and largest == several.trace.largest_micro_batch > 1:
        return check_smaller_micro_batches(trials, largest - 1), PROCESSES
    noisy = one.trace.signs & {"draws", "batchnorm"} and not one.trace.runs[-1]["bitwise"]
    if noisy and (of_noise := [each for each in found if "the gradient of" in each.text]):
        # Those explain it, but might hide more.
        one, several = trials.in_lockstep("again, without dropout and batch statistics", "quiet", without_noise=True)
        if not (one.failure or several.failure):
            one.trace.signs.discard("batchnorm")
            more = findings.between_sizes(one.trace, several.traces)
            more = (each for each in more if findings.DRAWS not in each.causes)  # those are not dropout's
            found = of_noise + [Finding(f"without dropout and BatchNorm, {text}", causes) for text, causes in more]
    return found, PROCESSES


def check_smaller_micro_batches(trials: Trials, size: int) -> list[Finding]:
    """Both trials may have cut the batches alike, which hides what other numbers of processes would show."""
    one, several = trials.in_lockstep("again, with smaller micro-batches", "smaller", True, size)
    where = f"with micro-batches of at most {size}, as more processes would have"
    if failure := one.failure or several.failure:
        return [Finding(f"{where}, it {failure}", [])]
    one.trace.signs.discard("batchnorm")
    return [Finding(f"{where}: {text}", causes) for text, causes in findings.between_sizes(one.trace, several.traces)]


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
    resumed = trials.run("resuming", where, whole.processes)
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

    found, processes = check_sizes(trials)
    verdicts = [print_verdict(f"the same result on 1 and {PROCESSES} processes", found)]

    whole = trials.run("running unbroken", "whole", processes)
    if whole.failure:
        raise UserError(f"{trials.script.file} {whole.failure}")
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
    started = time.time()
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(Script(script, flags, patience), Path(scratch))
        try:
            return check_all(trials)
        finally:
            if written := files.written_since(started, trials.opened, flags, Path(scratch)):
                more = f" and {len(written) - 20:,} more" if len(written) > 20 else ""
                print(f"Files written outside its trial folders: {', '.join(written[:20])}{more}")
