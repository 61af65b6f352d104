"""What a process asks of its operating system: cores, memory, scheduling and a network interface."""

import contextlib
import ctypes
import math
import os
import platform
import socket
import sys
import threading
import time
from pathlib import Path

import psutil

PARENT_PID = os.getppid()  # read before the slow imports, so that a launcher that dies during them is noticed too


def note_parent() -> None:
    global PARENT_PID
    PARENT_PID = os.getppid()


os.register_at_fork(after_in_child=note_parent)  # notebook_launcher forks its workers after the import


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota, where there is one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return min(cores, psutil.cpu_count(logical=False) or cores)


def offered_gpus(devices: Path = Path("/dev")) -> int:
    """NVIDIA's, whichever build of torch this is. Slurm hides those that a job was not given."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").partition(",")[0] in ("", "-1", "NoDevFiles"):
        return 0
    return sum(os.access(each, os.R_OK) for each in devices.glob("nvidia[0-9]*"))


def processor_has(*words: str) -> bool:
    """Whether Linux lists one of these as the processor's vendor or among its features."""
    listing = Path("/proc/cpuinfo")
    return listing.exists() and not set(words).isdisjoint(listing.read_text().split())


def bfloat16_hint() -> str | None:
    # Without AMX, Intel's bfloat16 instructions train more slowly than float32.
    if processor_has("amx_bf16") or (processor_has("avx512_bf16") and processor_has("AuthenticAMD")):
        return "this processor has bfloat16: accelerate launch --mixed_precision bf16 should speed up convolutions."
    return None


def tune_for_cpu_training() -> None:
    """Call before the process group starts its threads, which inherit the scheduling policy."""
    if sys.platform != "linux":
        return
    # A waking gloo thread preempts the one that holds its lock, then spins for a whole time slice.
    # Batch scheduling has no preemption on waking.
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # any other is the user's choice
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory, or every step page-faults its activations in again. The largest blocks are given back.
        trim_threshold = -1
        mmap_threshold = -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**25)


def let_threads_settle(patience: float = 1.0) -> None:
    """Waits until no other thread of this process is running. Linux alone can tell."""
    deadline = time.monotonic() + patience
    while sys.platform == "linux" and time.monotonic() < deadline:
        time.sleep(0.005)  # gives up the interpreter's lock
        others = [each.id for each in psutil.Process().threads() if each.id != threading.get_native_id()]
        with contextlib.suppress(psutil.Error):  # one has just ended
            if all(psutil.Process(each).status() != psutil.STATUS_RUNNING for each in others):
                return


def interface_towards(host: str) -> str | None:
    """The network interface through which this machine reaches `host`."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # only looks up the route; nothing is sent
            address = probe.getsockname()[0]
    except OSError:
        return None
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    interfaces = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in up
    }
    if address.startswith("127.") and not host.startswith(("127.", "localhost")):
        # Debian maps a machine's own name to loopback, which its peers cannot reach.
        address = next((other for other in interfaces if not other.startswith("127.")), address)
    return interfaces.get(address)
