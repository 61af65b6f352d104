"""How processes agree to stop or save without a collective in every step."""

import time
from collections.abc import Sequence

import torch
from accelerate import Accelerator

from common._system.signals import StopRequest

SECONDS_APART = 2.0  # well inside the launcher's grace period


class Meetings:
    """One all-reduce every few seconds. It also shares the clocks, so all processes pick the same next one."""

    def __init__(self, accelerator: Accelerator, stop: StopRequest) -> None:
        self.accelerator, self.stop = accelerator, stop
        self.samples = 0  # done by all processes together since the last meeting
        self.samples_apart = 0.0
        self.stopping = False
        self.restart_clock()

    def restart_clock(self) -> None:
        self.started = time.monotonic()

    def due(self) -> bool:
        alone_and_stopping = self.stop.made and self.accelerator.num_processes == 1
        return self.samples >= self.samples_apart or alone_and_stopping

    def hold(self, values: Sequence[float] = ()) -> tuple[list[float], float, int]:
        """Returns the means of `values` over the processes, and the seconds and samples since the last meeting."""
        now = time.monotonic()
        mine = torch.tensor([*values, self.stop.made, now - self.started], dtype=torch.float64)
        *means, stops, seconds = self.accelerator.reduce(mine.to(self.accelerator.device), "mean").tolist()
        samples, self.samples, self.started = self.samples, 0, now
        self.samples_apart, self.stopping = SECONDS_APART * samples / seconds, stops > 0
        return means, seconds, samples
