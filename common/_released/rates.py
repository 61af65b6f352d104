"""`Run`'s learning rates: our schedules scale each group's own rate, and a torch scheduler keeps charge of its own."""

from argparse import Namespace
from typing import Any

from common._core.saving.state import TrainingState, inner_optimizer
from common.errors import warn
from common.optim import _scheduled


class Rates:
    """Made before a checkpoint is restored, while the groups still have their first rates."""

    def __init__(self, state: TrainingState, schedulers: list[Any], args: Namespace, steps: int) -> None:
        self.args = args
        self.steps = steps
        self.overridden = False
        groups = [group for each in state.optimizers for group in each.param_groups]
        first = [group.get(key) for group in groups for key in ("lr", "max_lr", "initial_lr")]
        self.has_flags_rate = args.lr in first
        if "lr" in args.given and not self.has_flags_rate:
            warn(
                f"--lr is {args.lr}, but no parameter group has that rate. Each keeps the one that the script gave it."
            )
        self.taken = [inner_optimizer(each.optimizer) for each in schedulers]
        ours = state.optimizers if args.schedule != "constant" or args.warmup else []
        if any(each in self.taken for each in ours):
            warn("--schedule and --warmup do not apply to an optimizer that has a scheduler of its own.")
        self.peaks = {o: [float(group["lr"]) for group in o.param_groups] for o in ours if o not in self.taken}
        self.expected = {each: each.param_groups[0].get("lr") for each in state.optimizers}

    def set_for(self, step: int) -> None:
        for optimizer, peaks in self.peaks.items():
            # A group that the script has added carries its own peak, which is then saved with it.
            added = [group.setdefault("peak_lr", float(group["lr"])) for group in optimizer.param_groups[len(peaks) :]]
            for group, peak in zip(optimizer.param_groups, peaks + added):
                group["lr"] = _scheduled(peak, self.args.schedule, self.args.warmup, step, self.steps)
            self.expected[optimizer] = optimizer.param_groups[0]["lr"]

    def note_step(self, optimizer: Any) -> None:
        self.overridden |= optimizer in self.taken or optimizer.param_groups[0].get("lr") != self.expected[optimizer]
