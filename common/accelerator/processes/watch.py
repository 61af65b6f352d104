"""Requests to stop, and saying why a job is stuck or has failed.

A thread in each process answers a roll call over the launcher's store, which works whatever the main thread is doing.
Its answer is where that thread is, or the error that it died of.
"""

import atexit
import contextlib
import functools
import json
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
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any

import torch.distributed as dist
from accelerate.utils import broadcast_object_list

from ..errors import UserError, a_few, banner, claim

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
STOPPED_STATUS = 75  # EX_TEMPFAIL: run the same command again
STOP_PATIENCE_SECONDS = max(5, int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30)) - 10)
ANSWER_SECONDS = 2.0
FINISH = b"\0"  # no signal has this number
KNOWN_FAILURES = {
    "does not have a deterministic implementation": "bitwise cannot be kept on this device. Replace that operation.",
    "Expected to have finished reduction": "the model left a parameter unused. Set find_unused_parameters=True.",
    "ready only once": "DDP's search for unused parameters breaks reentrant checkpointing. Pass use_reentrant=False.",
}


class Watch:
    def __init__(self) -> None:
        self.store: Any = None
        self.name = ""  # of this attempt
        self.rank = 0
        self.size = 1
        self.stop_requested = False
        self.failed = False
        self.last_divergence = ""  # what this process has done since the last sync that the others must do too
        self.progress_at = time.monotonic()
        self.longest_pause = 0.0
        self.undo = contextlib.ExitStack()

    def join_roll(self) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1 and not self.store and "MASTER_PORT" in os.environ:
            self.name = broadcast_object_list([uuid.uuid4().hex])[0]
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self.store = dist.PrefixStore(self.name, dist.TCPStore(*address, timeout=timedelta(seconds=30)))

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
        self.undo.callback(thread.join, ANSWER_SECONDS)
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

    def whereabouts(self) -> str:
        return self.last_divergence + main_stack()

    def keep_watch(self, pipe: tuple[int, int]) -> None:
        asked_at = None
        listening = bool(self.store)
        while True:
            is_readable = select.select([pipe[0]], [], [], 0.5)[0]
            received = os.read(pipe[0], 64) if is_readable else b""
            if FINISH in received:
                break
            if not asked_at and self.stop_requested | any(number in STOP_SIGNALS for number in received):
                asked_at = time.monotonic()
            patience = max(STOP_PATIENCE_SECONDS, 3 * self.longest_pause)
            if asked_at and time.monotonic() > max(asked_at, self.progress_at) + patience:
                self.end(f"a stop could not be honoured within {patience:.0f} s. The last checkpoint stands.")
            try:
                if listening and self.store.check(["roll call"]):
                    self.answer(stack=self.whereabouts())
                    listening = False
            except dist.DistError:
                listening = False
        for descriptor in pipe:
            os.close(descriptor)

    def answer(self, **status: str) -> None:
        if self.store:
            with contextlib.suppress(dist.DistError):
                self.store.set(f"answer/{self.rank}", json.dumps(status))

    def at_exit(self) -> None:
        self.finish()
        if UserError.uncaught:
            claim(f"{self.name} report")  # this machine has printed it
            self.answer(error=UserError.uncaught)

    def differs_at_exit(self, count: int) -> bool:
        """From those that have exited already. Nobody waits, and the last process sees them all."""
        if not self.store:
            return False
        with contextlib.suppress(dist.DistError):
            self.store.append("counts at exit", f"{count} ")
            return len(set(self.store.get("counts at exit").split())) > 1
        return False

    def roll_call(self) -> dict[int, dict[str, str]]:
        answers = {self.rank: {"stack": self.whereabouts()}}

        def collect() -> None:
            self.answer(**answers[self.rank])
            with contextlib.suppress(dist.DistError):
                self.store.set("roll call", "")
                while missing := set(range(self.size)) - answers.keys():
                    for rank in (rank for rank in missing if self.store.check([f"answer/{rank}"])):
                        answers[rank] = json.loads(self.store.get(f"answer/{rank}"))
                    time.sleep(0.05)

        if self.store:  # in a thread, since the store may lie behind a cut link
            collector = threading.Thread(target=collect, daemon=True)
            collector.start()
            collector.join(ANSWER_SECONDS)
        return dict(answers)

    def end(self, heading: str, lost_contact: bool = False) -> None:
        """Says once where each process is, and exits. An orderly exit would wait for the other processes."""
        answers = self.roll_call()
        silent = sorted(set(range(self.size)) - answers.keys())
        failed = {rank: answer["error"] for rank, answer in answers.items() if "error" in answer}
        if failed:
            report = f"process {min(failed)} failed: {failed[min(failed)]}"
        elif lost_contact and (silent or not self.store):
            report = (
                f"lost contact with another process{f' ({a_few(silent)})' if silent else ''}: it was killed, "
                "ran out of memory, never arrived, or its link is cut. See its output, "
                f"then run the same command again.\n{heading}"
            )
        else:
            stuck = (
                "every process is alive, so one is stuck, or they are not making the same calls: all of them must "
                "skip a batch, break or evaluate when one does.\n"
            )
            report = heading + by_place(answers)
            if lost_contact:
                report = stuck + report
        if claim(f"{self.name} report"):
            print(banner(report), file=sys.__stderr__, flush=True)  # torch swaps sys.stderr around its hook
        else:
            time.sleep(ANSWER_SECONDS)  # the launcher would end the process that is about to say it
        os._exit(1)

    def explain(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Takes the place of `sys.excepthook`."""
        text = str(error).split("\nException raised from")[0].strip()  # what follows is a C++ stack
        if "NCCL" in text:
            text += "\nExport NCCL_DEBUG=INFO to see more. In a container, try: docker run --shm-size 8g"
        if isinstance(error, dist.DistError) or (kind is RuntimeError and re.search("[Gg]loo", text)):
            self.end(f"Cause: {text}", lost_contact=True)
        self.failed = True
        self.answer(error=f"{kind.__name__}: {text[:500]}")
        for symptom, remedy in KNOWN_FAILURES.items():
            if symptom in text:
                raise UserError(f"{remedy}\n{text.split('. ')[0]}")
        if kind is not KeyboardInterrupt:
            sys.__excepthook__(kind, error, trace)


watch = Watch()
atexit.register(watch.at_exit)


def exit_as_stopped(how_to_go_on: str, *_: object) -> None:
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
    heading = " waiting for its data set\n" if loading else "\n"
    return heading + "".join(traceback.format_list(own[-8:] + entries[-1:]))


def by_place(answers: dict[int, dict[str, str]]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank in sorted(answers):
        ranks.setdefault(answers[rank]["stack"], []).append(rank)
    return "".join(f"\n\nProcess {a_few(each)}: {stack.rstrip().lstrip(' ')}" for stack, each in ranks.items())
