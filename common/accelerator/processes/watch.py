"""Requests to stop, and saying why a job is stuck or has failed.

A thread in each process keeps watch, whatever the main thread is doing. It reads what the others have left in the
group's store, which needs no collective.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import re
import select
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

import torch.distributed as dist
from accelerate.utils import broadcast_object_list

from ..errors import UserError, banner, claim
from .service import store

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
STOPPED_STATUS = 75  # EX_TEMPFAIL: run the same command again
STOP_PATIENCE_SECONDS = max(5, int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30)) - 10)
GRACE_SECONDS = 2.0  # for another process to say its piece, before the launcher ends it
LATE_IN_TIMEOUT = 0.8
FINISH = b"\0"  # no signal has this number
KNOWN_FAILURES = {
    "does not have a deterministic implementation": "bitwise cannot be kept on this device. Replace that operation.",
    "Expected to have finished reduction": "the model left a parameter unused. Set find_unused_parameters=True.",
    "ready only once": "DDP's search for unused parameters breaks reentrant checkpointing. Pass use_reentrant=False.",
}


class Watch:
    def __init__(self) -> None:
        self.store: Any = None
        self.store_lock = threading.Lock()
        self.name = ""  # of this attempt
        self.rank = 0
        self.timeout = float("inf")  # of a collective, in seconds
        self.stop_requested = False
        self.has_uncaught_error = False
        self.find_divergence: Callable[[], str | None] = lambda: None
        self.progress_at = time.monotonic()
        self.longest_pause = 0.0
        self.undo = contextlib.ExitStack()

    @property
    def failed(self) -> bool:
        """Python passes a UserError, which is a SystemExit, to no hook."""
        return self.has_uncaught_error or bool(UserError.uncaught)

    def join_group(self) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1 and not self.store:
            self.name = broadcast_object_list([uuid.uuid4().hex])[0]
            self.rank = dist.get_rank()
            self.store = dist.PrefixStore(self.name, store())

    @contextlib.contextmanager
    def reached_store(self) -> Iterator[Any]:
        """None while an earlier request has no answer, as behind a cut link: the store would wait for that one."""
        is_free = self.store_lock.acquire(timeout=GRACE_SECONDS)
        try:
            with contextlib.suppress(dist.DistError):
                yield self.store if is_free else None
        finally:
            if is_free:
                self.store_lock.release()

    def post(self, key: str, note: str) -> None:
        with self.reached_store() as reached:
            if reached:
                reached.append(key, f"{note}\0")

    def notes(self, key: str) -> list[str]:
        """What the processes have posted under it so far."""
        with self.reached_store() as reached:
            if reached and reached.check([key]):
                return reached.get(key).decode().split("\0")[:-1]
        return []

    def start(self) -> None:
        """From now on a signal is only noted, for the run to act on between steps."""
        self.finish()
        self.stop_requested = False
        self.progress_at = time.monotonic()
        self.longest_pause = 0.0
        # Python runs no handler while the main thread waits inside a library, but it does write to this pipe.
        pipe = os.pipe()
        os.set_blocking(pipe[1], False)
        thread = threading.Thread(target=self.keep_watch, args=[pipe], daemon=True)
        thread.start()
        self.undo.callback(setattr, self, "find_divergence", lambda: None)
        self.undo.callback(thread.join, 2 * GRACE_SECONDS)  # it may be waiting out one, before it ends the job
        self.undo.callback(os.write, pipe[1], FINISH)
        self.undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(pipe[1]))
        for number in STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self.undo.callback(signal.signal, number, signal.signal(number, self.note_signal))

    def stop_at_once(self, how_to_go_on: str) -> None:
        """After the last epoch no step is left to wait for. A signal that would kill the process ends it as a stop."""
        self.finish()
        handler = functools.partial(exit_as_stopped, how_to_go_on)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                self.undo.callback(signal.signal, number, signal.signal(number, handler))

    def finish(self) -> None:
        self.undo.close()

    def note_signal(self, *_: object) -> None:
        self.stop_requested = True  # Ctrl-C can arrive twice, so a second signal changes nothing

    def take_request(self) -> bool:
        """Whether a stop was asked for that no step has been left to act on."""
        requested = self.stop_requested
        self.stop_requested = False
        return requested

    def note_progress(self) -> None:
        now = time.monotonic()
        self.longest_pause = max(self.longest_pause, now - self.progress_at)
        self.progress_at = now

    def keep_watch(self, pipe: tuple[int, int]) -> None:
        asked_at = float("inf")
        shown_for = None  # the pause in which the stack was last printed
        while True:
            is_readable = select.select([pipe[0]], [], [], 0.5)[0]
            received = os.read(pipe[0], 64) if is_readable else b""
            if FINISH in received:
                break
            now = time.monotonic()
            if self.stop_requested or any(number in STOP_SIGNALS for number in received):
                asked_at = min(asked_at, now)
            shown_for = self.show_stack_if_due(now, asked_at, shown_for)
            self.end_if_hopeless(now, asked_at)
        for descriptor in pipe:
            os.close(descriptor)

    def show_stack_if_due(self, now: float, asked_at: float, shown_for: float | None) -> float | None:
        """At a fixed time, since the launcher and NCCL end the process at one. Returns what it was last shown for."""
        due = min(asked_at + STOP_PATIENCE_SECONDS, self.progress_at + LATE_IN_TIMEOUT * self.timeout)
        if now <= due or shown_for in (asked_at, self.progress_at):
            return shown_for
        pause = asked_at if now > asked_at + STOP_PATIENCE_SECONDS else self.progress_at
        show(f"Process {self.rank}, {now - self.progress_at:.0f} s after its last batch, is{main_stack()}")
        return pause

    def end_if_hopeless(self, now: float, asked_at: float) -> None:
        patience = max(STOP_PATIENCE_SECONDS, 3 * self.longest_pause) + GRACE_SECONDS
        if now > max(asked_at, self.progress_at) + patience:
            self.end(f"a stop could not be honoured within {patience:.0f} s. The last checkpoint stands.")
        if now > self.progress_at + GRACE_SECONDS and (divergence := within_grace(self.find_divergence)):
            time.sleep(GRACE_SECONDS)  # an error leaves the loops first, and is told afterwards
            self.end(self.failure_elsewhere() or divergence)

    def tell_failure(self, error: str) -> None:
        self.post("failures", f"process {self.rank} failed: {error}")

    def failure_elsewhere(self) -> str | None:
        return within_grace(lambda: next(iter(self.notes("failures")), None))

    def lost_contact(self, cause: str) -> str:
        return self.failure_elsewhere() or (
            "lost contact with another process: it was killed, ran out of memory, never arrived or is stuck, its link "
            "is cut, or the processes are not making the same calls. See their output, then run the same command again."
            f"\nCause: {cause}"
        )

    def at_exit(self) -> None:
        self.finish()
        if UserError.uncaught:
            claim(f"{self.name} report")  # this machine has printed it
            self.tell_failure(UserError.uncaught)

    def differs_at_exit(self, count: int) -> bool:
        """From those that have exited already. Nobody waits, and the last process sees them all."""
        self.post("counts at exit", str(count))
        return len(set(self.notes("counts at exit"))) > 1

    def end(self, report: str) -> None:
        """Says it once on each machine, and exits. An orderly exit would wait for the other processes."""
        if claim(f"{self.name} report"):
            show(banner(report))
        else:
            time.sleep(GRACE_SECONDS)
        os._exit(1)

    def explain(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Takes the place of `sys.excepthook`."""
        self.has_uncaught_error = True
        text = str(error).split("\nException raised from")[0].strip()  # what follows is a C++ stack
        if "NCCL" in text:
            text += "\nExport NCCL_DEBUG=INFO to see more. In a container, try: docker run --shm-size 8g"
        if isinstance(error, dist.DistError) or (kind is RuntimeError and re.search("[Gg]loo", text)):
            self.end(self.lost_contact(text))
        self.tell_failure(f"{kind.__name__}: {text[:500]}")
        for symptom, remedy in KNOWN_FAILURES.items():
            if symptom in text:
                raise UserError(f"{remedy}\n{text.split('. ')[0]}")
        if kind is not KeyboardInterrupt:
            sys.__excepthook__(kind, error, trace)


watch = Watch()
atexit.register(watch.at_exit)


def show(text: str) -> None:
    os.write(2, f"{text}\n".encode(errors="replace"))  # one write, so that the processes' lines do not mix


def within_grace(question: Callable[[], str | None]) -> str | None:
    """In a thread, since the store may lie behind a cut link."""
    answers: list[str | None] = []
    reader = threading.Thread(target=lambda: answers.append(question()), daemon=True)
    reader.start()
    reader.join(GRACE_SECONDS)
    return next(iter(answers), None)


def exit_as_stopped(how_to_go_on: str, *_: object) -> None:
    if watch.failed:  # running the command again would not help
        os._exit(1)
    if multiprocessing.parent_process() is None:  # a pool's workers inherit the handler
        os.write(2, os.fsencode(f"Stopped after the last step. {how_to_go_on}\n"))
    os._exit(STOPPED_STATUS)


def main_stack() -> str:
    """The script's own lines, and the innermost one. After an uncaught error, those of its traceback."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)  # documented, despite its name
    trace = getattr(sys, "last_traceback", None)
    entries = traceback.extract_tb(trace) if trace else traceback.extract_stack(frame)
    libraries = ("-packages", "<frozen", str(Path(__file__).parents[1]), str(Path(os.__file__).parent))
    own = [entry for entry in entries[:-1] if not any(part in entry.filename for part in libraries)]
    loading = any(entry.filename.endswith("dataloader.py") for entry in entries)
    heading = " waiting for its data set, at:\n" if loading else " at:\n"
    return heading + "".join(traceback.format_list(own[-8:] + entries[-1:]))
