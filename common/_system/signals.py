"""Requests to stop: signals, and the death of the launcher."""

import os
import signal
import threading
import time
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOPPED_STATUS = 75  # EX_TEMPFAIL: run the same command again


class StopRequest:
    """Notes a signal, for the run to act on between steps. Ctrl-C can arrive twice, so a second changes nothing."""

    def __init__(self) -> None:
        self.made = False
        self.previous_handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.made = True

    def restore_handlers(self) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)


def end_with_parent(parent: int, grace_seconds: float) -> None:
    """Once `parent` has gone, ask this process to stop, and end it if it has not after the grace period."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace_seconds)
        os._exit(STOPPED_STATUS)

    threading.Thread(target=watch, daemon=True).start()
