"""`common.journal`, `common.meetings` and `common.stopping`, for a loop that was built from those parts."""

import signal
from collections.abc import Sequence

from accelerate import Accelerator

from common._core.processes.check_ins import SECONDS_APART, CheckIns  # noqa: F401
from common._core.processes.watch import STOP_SIGNALS, STOPPED_STATUS, end_with_parent  # noqa: F401
from common._core.record import journal
from common._core.record.journal import RESERVED, UNTIMED_STEPS, require_finite, tracker_values  # noqa: F401


class Journal(journal.Journal):
    def log_losses(self, step: int, epoch: int, rate: float) -> None:
        self.rates = [rate]
        self.rows.append(self.take_row(step, epoch))


class StopRequest:
    def __init__(self) -> None:
        self.made = False
        nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        self.previous_handlers = {n: signal.signal(n, self._note) for n in STOP_SIGNALS if n not in nohup}

    def _note(self, *_: object) -> None:
        self.made = True

    def restore_handlers(self) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)


class Meetings(CheckIns):
    def __init__(self, accelerator: Accelerator, stop: StopRequest) -> None:
        super().__init__(accelerator.num_processes)
        self.accelerator = accelerator
        self.stop = stop

    def due(self) -> bool:
        return super().due() or (self.alone and self.stop.made)

    def hold(self, values: Sequence[float] = ()) -> tuple[list[float], float, int]:  # type: ignore[override]
        everyone, seconds, samples = super().hold("a meeting", [*values, self.stop.made])
        *means, stops = (sum(column) / len(column) for column in zip(*everyone))
        self.stopping = stops > 0
        return means, seconds, samples
