"""Run a command while sampling its memory."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]


def launcher(config: str, processes: int) -> list[Any]:
    file = ROOT / "accelerate_configs" / f"{config}.yaml"
    return [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        file,
        "--num_processes",
        str(processes),
    ]


def watch(command: list[Any], reached: Callable[[str], bool]) -> tuple[float, list[float]]:
    """Returns the seconds until `reached(output)`, and each worker's peak private memory in MB, largest first.

    Private means resident and not backed by a file, so the shared data cache and libraries are left out.
    A worker's decoding processes count towards it with the pages that they have made their own.
    """
    peaks: dict[int, float] = {}
    with tempfile.NamedTemporaryFile("w") as log:
        started, seconds = time.monotonic(), None
        job = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT)
        while job.poll() is None:
            if seconds is None and reached(Path(log.name).read_text()):
                seconds = time.monotonic() - started
            with contextlib.suppress(psutil.Error):
                for worker in job.children():
                    memory = worker.memory_info()
                    private = memory.rss - getattr(memory, "shared", 0)
                    private += sum(child.memory_full_info().uss for child in worker.children())
                    peaks[worker.pid] = max(peaks.get(worker.pid, 0), private / 1e6)
            time.sleep(0.1 if seconds is None else 0.5)
        if job.returncode or seconds is None:
            sys.exit(f"{command} failed:\n{Path(log.name).read_text()}")
    return seconds, sorted(peaks.values(), reverse=True)
