"""A trial is one launch of the script on the CPU, with its run in a temporary folder.

Its processes are forked from verify.py, which has imported torch already.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import re
import runpy
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from . import files
from .tracing import Orders, Trace, Tracer

FORK = multiprocessing.get_context("fork")
WAITING = re.compile(rb'lockstep.py", line \d+ in wait_for')
MOST_OUTPUT = 5000  # characters of a failed process's


@dataclass
class Script:
    file: Path
    flags: list[str]
    patience: float  # seconds without a step or a line of output
    scratch: Path
    started: float = field(default_factory=time.time)
    run_dir: Path | None = None  # its own, which no trial may touch

    def flags_for(self, folder: Path) -> list[str]:
        """A flag that names the run's folder, or a new folder around it, names one in the trial's instead."""
        flags = []
        for word in self.flags:
            flag, equals, value = word.rpartition("=")
            path = Path(value).expanduser()
            around = self.run_dir and path in self.run_dir.parents and not path.exists()
            flags.append(f"{flag}{equals}{folder / 'output'}" if path == self.run_dir or around else word)
        return flags


@dataclass
class Launch:
    script: Script
    folder: Path
    processes: int
    orders: Orders = field(default_factory=Orders)
    fresh_rank: int | None = None  # it gets a new interpreter, for another hash seed than forked processes share
    members: list[Any] = field(default_factory=list)
    failure: str = ""
    traces: list[Trace] = field(default_factory=list)  # by rank

    @property
    def trace(self) -> Trace:
        return self.traces[0]

    def start(self, heartbeat: Any) -> None:
        self.folder.mkdir(exist_ok=True)
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        sys.stdout.flush()
        self.members = [FORK.Process(target=self.enter, args=(rank, port, heartbeat)) for rank in range(self.processes)]
        for rank, member in enumerate(self.members):
            self.log(rank).write_text("")
            member.start()

    def log(self, rank: int) -> Path:
        return self.folder / f"output-{rank}"

    def enter(self, rank: int, port: int, heartbeat: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setsid()  # so that its loader's workers can be ended with it
        log = os.open(self.log(rank), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if rank != self.fresh_rank:
            return self.run(rank, port, heartbeat)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # until it can show its stack
        (order := self.folder / "fresh").write_bytes(pickle.dumps((replace(self, members=[]), rank, port)))
        hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        code = f"from {__name__} import run_afresh; run_afresh({str(order)!r})"
        os.execve(sys.executable, [sys.executable, "-P", "-c", code], environment)

    def run(self, rank: int, port: int, heartbeat: Any) -> None:
        sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        faulthandler.register(signal.SIGUSR2, 2, all_threads=False)
        os.environ.update(self.environment(rank, port))
        os.environ.pop("DDP_RECIPES_CONTINUE", None)  # it names a real run
        file = self.script.file.resolve()
        sys.argv = [str(file), *self.script.flags_for(self.folder)]
        sys.path[0] = str(file.parent)
        tracer = Tracer(self.folder, rank, self.orders, heartbeat)
        files.guard(self.script.scratch, self.script.started, tracer.trace.written)
        try:
            with tracer.watching():
                runpy.run_path(str(file), run_name="__main__")
                if tracer.run:  # a forked process runs no exit handler
                    tracer.run.evaluations.require_shared()
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
        except BaseException as error:
            show_traceback(error, file)
            os._exit(1)
        (self.folder / f"trace-{rank}").write_bytes(pickle.dumps(tracer.finish()))

    def environment(self, rank: int, port: int) -> dict[str, str]:
        """Trackers work, but report to no server."""
        variables: dict[str, Any] = {"WANDB_MODE": "offline", "WANDB_DIR": self.folder, "COMET_MODE": "offline"}
        variables |= {"MLFLOW_TRACKING_URI": (self.folder / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
        if self.processes > 1:
            variables |= {"RANK": rank, "WORLD_SIZE": self.processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": self.processes}
        return {name: str(value) for name, value in variables.items()}

    def poll(self) -> bool:
        """Whether it is over. The first process to fail ends the others."""
        statuses = [member.exitcode for member in self.members]
        failed = [rank for rank, status in enumerate(statuses) if status]
        if failed and not self.failure:
            causes = [rank for rank in failed if "lost contact" not in self.output(rank)] or failed
            self.failure = f"ended with status {statuses[causes[0]]}:\n{self.output(causes[0])}"
            self.kill()
        if self.orders.lockstep and (failed or None not in statuses):
            self.orders.lockstep.leave()
        return bool(failed) or None not in statuses

    def output(self, rank: int, start: int = 0) -> str:
        text = self.log(rank).read_bytes()[start:].decode(errors="replace")[-MOST_OUTPUT:]
        return "\n".join(f"       | {line}" for line in text.splitlines())

    def end_if_hung(self) -> None:
        """Unless it only waits for another trial's step."""
        alive = {rank: self.log(rank).stat().st_size for rank, each in enumerate(self.members) if each.is_alive()}
        for rank in alive:
            os.kill(self.members[rank].pid, signal.SIGUSR2)
        time.sleep(1)
        if any(WAITING.search(self.log(rank).read_bytes(), start) for rank, start in alive.items()):
            return
        stacks = "".join(f"\n       Rank {rank}:\n{self.output(rank, start)}" for rank, start in alive.items())
        self.failure = f"hung: it made no step and no output in {self.script.patience:g} s (see --patience).{stacks}"
        self.kill()

    def kill(self) -> None:
        for member in self.members:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(member.pid, signal.SIGKILL)
            member.kill()
            member.join()


def run_afresh(order: str) -> None:
    """It ends as a forked process does, without the exit handlers."""
    launch, rank, port = pickle.loads(Path(order).read_bytes())  # our own file
    sys.path.insert(0, "")  # the script's folder takes this place
    status = 0
    try:
        launch.run(rank, port, FORK.RawValue("q", 0))
    except SystemExit as ending:
        status = 1
        print(ending.code, file=sys.stderr)
    sys.stdout.flush()
    os._exit(status)


def run_together(*trials: Launch) -> None:
    heartbeat = FORK.RawValue("q", 0)
    for trial in trials:
        trial.start(heartbeat)
    latest_signs = None
    latest_change = time.monotonic()
    try:
        while running := [trial for trial in trials if not trial.poll()]:
            signs = heartbeat.value, [trial.log(0).stat().st_size for trial in running]
            if signs != latest_signs:
                latest_signs = signs
                latest_change = time.monotonic()
            elif time.monotonic() - latest_change > trials[0].script.patience:
                for trial in running:
                    trial.end_if_hung()
                latest_change = time.monotonic()
            time.sleep(0.02)
    finally:
        for trial in trials:
            trial.kill()
        files.put_back(trials[0].script.scratch)
    for trial in trials:
        if not trial.failure:  # these are our own processes' files
            trial.traces = [pickle.loads((trial.folder / f"trace-{n}").read_bytes()) for n in range(trial.processes)]


def show_traceback(error: BaseException, script: Path) -> None:
    """From the script's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    sys.stdout.flush()
    traceback.print_exception(type(error), error, frames or error.__traceback__)
    sys.stderr.flush()
