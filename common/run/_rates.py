"""Learning rates: our schedules scale each group's own rate, and a torch scheduler is left in charge of its own."""

import hashlib

from accelerate import Accelerator

from common.errors import warn
from common.optim import _scheduled
from common.run._state import TrainingState, _driven


class Rates:
    """Made before a checkpoint is restored, while the groups still have their first rates."""

    def __init__(
        self, accelerator: Accelerator, state: TrainingState, schedule: str, warmup: float, steps: int
    ) -> None:
        self.optimizers, self.schedule, self.warmup, self.steps = state.optimizers, schedule, warmup, steps
        for prepared in accelerator._schedulers:
            prepared.split_batches = True  # or it advances once per process
        accelerator.gradient_state.plugin_kwargs["adjust_scheduler"] = False  # or it counts forward passes too
        # Tells whether the schedulers were built for another length.
        first_states = [each.state_dict() for each in state.all_schedulers if each in state.others.values()]
        self.fingerprint = hashlib.sha256(repr(sorted(map(repr, first_states))).encode()).hexdigest()[:16]

        self.first = [
            g.get(key) for each in state.optimizers for g in each.param_groups for key in ("lr", "max_lr", "initial_lr")
        ]
        taken = [_driven(each) for each in state.all_schedulers]
        ours = state.optimizers if schedule != "constant" or warmup else []
        if any(each in taken for each in ours):
            warn("--schedule and --warmup do not apply to an optimizer that has a scheduler of its own.")
        self.peaks = {each: [float(group["lr"]) for group in each.param_groups] for each in ours if each not in taken}

    def set_for(self, step: int) -> float:
        """Returns the first group's rate, for the log."""
        for optimizer, peaks in self.peaks.items():
            # Looked up each time: restoring replaces the groups, and a script may add one.
            peaks += [float(group["lr"]) for group in optimizer.param_groups[len(peaks) :]]
            for group, peak in zip(optimizer.param_groups, peaks):
                group["lr"] = _scheduled(peak, self.schedule, self.warmup, step, self.steps)
        return float(self.optimizers[0].param_groups[0].get("lr") or 0) if self.optimizers else 0.0
