"""How processes agree to stop or save, and share their losses, without a collective in every step."""

import time
from typing import Any

from ..errors import UserError
from .exchange import exchange
from .watch import watch

SECONDS_APART = 2.0  # well inside the launcher's grace period


class RankSync:
    """One exchange every few seconds. It also shares the clocks, so all processes pick the same next one."""

    def __init__(self, processes: int) -> None:
        self.alone = processes == 1
        self.samples = 0  # done by all processes together since the last sync
        self.samples_apart = 0.0
        self.stopping = False
        self.started = time.monotonic()

    def restart_clock(self) -> None:
        self.started = time.monotonic()

    def due(self) -> bool:
        return self.samples >= self.samples_apart or (self.alone and watch.stop_requested)

    def hold(self, place: Any, pending: Any = None) -> tuple[list[Any], float, int]:
        """Returns each process's pending logs, and the seconds and samples since the last sync."""
        everyone = exchange(("sync", place, pending, watch.stop_requested, time.monotonic() - self.started))
        places = [each[1] if isinstance(each, tuple) and each[0] == "sync" else "elsewhere" for each in everyone]
        if other := next((rank for rank, theirs in enumerate(places) if theirs != places[0]), None):
            raise UserError(
                f"the processes are out of step: process 0 is at {places[0]}, and process {other} at {places[other]}. "
                "Each must read the same loaders in the same order, and skip or break when the others do."
            )
        _, _, all_pending, stops, clocks = zip(*everyone)
        samples = self.samples
        seconds = sum(clocks) / len(clocks)
        self.stopping = any(stops)
        if samples:
            self.samples = 0
            self.samples_apart = SECONDS_APART * samples / seconds
        self.restart_clock()
        return list(all_pending), seconds, samples
