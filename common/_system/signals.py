"""Requests to stop: signals, and the death of the launcher."""

import os
import signal
import sys
import threading
import time
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
STOPPED_STATUS = 75  # EX_TEMPFAIL: run the same command again


class StopRequest:
    """Notes a signal, for the run to act on between steps. Ctrl-C can arrive twice, so a second changes nothing."""

    def __init__(self) -> None:
        self.made = False
        nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        self.previous_handlers = {n: signal.signal(n, self._note) for n in STOP_SIGNALS if n not in nohup}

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


def _obey_only_parent(*_: object) -> None:
    """For loader processes. Signals reach a job's every process, and theirs must outlive the last step."""
    if sys.platform != "linux":
        return
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            if (received := signal.sigtimedwait(STOP_SIGNALS, 0.25)) and received.si_pid == parent:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
