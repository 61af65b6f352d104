"""Processes that must not outlive their parent."""

import os
import signal
import sys
import threading
import time

from .watch import STOP_SIGNALS, STOPPED_STATUS


def end_with_parent(parent: int, grace_seconds: float) -> None:
    """Once `parent` has gone, ask this process to stop, and end it if it has not after the grace period."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace_seconds)
        os._exit(STOPPED_STATUS)

    threading.Thread(target=wait, daemon=True).start()


def obey_only_parent(*_: object) -> None:
    """For loader processes. Signals reach a job's every process, and theirs must outlive the last step."""
    if sys.platform != "linux":  # it cannot tell who has sent a signal, and the parent ends them with SIGTERM
        for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
            signal.signal(number, signal.SIG_IGN)
        return
    parent = os.getppid()

    def wait() -> None:
        while os.getppid() == parent:
            if (received := signal.sigtimedwait(STOP_SIGNALS, 0.25)) and received.si_pid == parent:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=wait, daemon=True).start()
