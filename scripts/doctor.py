"""Check a launch before a job depends on it. Launch this exactly as you would a training script.

accelerate launch --config_file accelerate_configs/multi_node.yaml --machine_rank 0 scripts/doctor.py
"""

import argparse
import sys
from argparse import Namespace
from collections.abc import Sequence


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output-dir", "--output_dir", default="runs", help="the folder to check (default: runs)")
    parser.add_argument("--timeout", type=int, default=60, help="seconds to wait for a silent process (default: 60)")
    return parser.parse_args(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import glob
import os
import platform
import socket
import statistics
import tempfile
import time
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import torch
from accelerate.utils import InitProcessGroupKwargs, gather_object

from common import Accelerator, tools
from common.errors import refuse_if_any

LIBRARIES = ("torch", "accelerate", "ddp-recipes")
LARGE = 2**22  # float32 elements


def time_all_reduce(accelerator: Accelerator, elements: int, repeats: int) -> tuple[float, bool]:
    """The median seconds, and whether every sum was right."""
    processes = accelerator.num_processes
    times = []
    right = True
    for _ in range(repeats):
        tensor = torch.full((elements,), accelerator.process_index + 1.0, device=accelerator.device)
        accelerator.wait_for_everyone()
        started = time.perf_counter()
        torch.distributed.all_reduce(tensor)
        tensor[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
        right &= bool((tensor == processes * (processes + 1) / 2).all())
    return statistics.median(times), all(gather_object([right]))


def check_folder(folder: Path) -> dict[str, bool]:
    """Each process leaves a file in the folder, and looks for the main process's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker = tempfile.NamedTemporaryFile(dir=folder, prefix=".doctor-")  # noqa: SIM115
    except OSError:
        marker = None
    first = gather_object([marker and Path(marker.name).name])[0]
    found = {"writable": marker is not None, "shared": bool(first) and os.path.exists(folder / first)}
    gather_object([None])  # everyone has looked before the files go
    return found


def has_gpus_beyond_torch() -> bool:
    asked_for_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0] in ("", "-1")  # as by cpu.yaml
    return not (asked_for_cpu or are_hidden or torch.version.cuda) and bool(glob.glob("/dev/nvidia[0-9]*"))


def main(args: Namespace) -> None:
    patience = InitProcessGroupKwargs(timeout=timedelta(seconds=args.timeout))
    accelerator = Accelerator(config={}, kwargs_handlers=[patience])  # refuses a launch that is not one job
    faults = []
    interface = os.environ.get("GLOO_SOCKET_IFNAME" if accelerator.device.type == "cpu" else "NCCL_SOCKET_IFNAME")
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    me = {"host": socket.gethostname(), "rank": accelerator.process_index, "device": str(accelerator.device)}
    me |= {"threads": torch.get_num_threads(), **versions, "interface": interface or "automatic"}
    rows = gather_object([me | check_folder(Path(args.output_dir))])
    accelerator.print(tools.table(rows))

    if accelerator.num_processes > 1:
        latency, small_right = time_all_reduce(accelerator, 1, repeats=50)
        seconds, large_right = time_all_reduce(accelerator, LARGE, repeats=5)
        speed = f"latency {latency * 1e3:.2f} ms, bandwidth {4 * LARGE / seconds / 1e6:,.0f} MB/s"
        accelerator.print(f"\nall-reduce: {'correct' if small_right and large_right else 'WRONG'}, {speed}")
        if not (small_right and large_right):
            faults.append("an all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1, and have the hardware checked.")
    sharing = "shared by all processes" if all(row["shared"] for row in rows) else "not shared, which is fine"
    accelerator.print(f"output folder {args.output_dir}: {sharing if rows[0]['writable'] else 'not writable'}")

    if not rows[0]["writable"]:
        faults.append(f"the main process cannot write to {args.output_dir}. Choose another --output-dir.")
    if any(gather_object([has_gpus_beyond_torch()])):
        faults.append("a machine has GPUs, but its torch is built for CPUs. Install one for CUDA, or use cpu.yaml.")
    for name in LIBRARIES:
        if len({row[name] for row in rows}) > 1:
            faults.append(f"the versions of {name} differ. Install the same one on every machine.")
    if any(gather_object([accelerator.device.type == "cpu" and tools.local_processes() > tools.available_cores()])):
        accelerator.print("A machine has more processes than cores. That works, but fewer would be faster.")
    if (accelerator.device.type, accelerator.mixed_precision) == ("cpu", "no") and (hint := tools.bfloat16_hint()):
        accelerator.print(f"Hint: {hint}")
    accelerator.end_training()
    refuse_if_any(faults, "this launch has faults:")
    accelerator.print("No faults found.")


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
