"""From whichever launcher started us to one checked group of processes."""

import os
import re
import socket
import sys
import warnings
from argparse import Namespace
from datetime import timedelta
from types import TracebackType
from typing import Any

import psutil
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs, gather_object, set_seed

from common import PARENT_PID, options
from common._system import machine
from common._system.signals import end_with_parent
from common.errors import UserError, refuse_if_any


def settings(args: Namespace) -> dict[str, Any]:
    """Readies this process to join its group, and returns the arguments for `Accelerator`."""
    sys.excepthook = _explain_lost_contact
    if _has_launcher():
        end_with_parent(PARENT_PID, grace_seconds=15)
    _check_tracker(args.log_with)
    # Without cpu=True, a multi-process launch on CPUs gives independent copies.
    cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if cpu:
        machine.tune_for_cpu_training()
    else:
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        if local_processes() > torch.cuda.device_count():
            raise UserError(
                f"{local_processes()} processes on a machine with {torch.cuda.device_count()} GPUs. "
                "Lower --num_processes, or use accelerate_configs/cpu.yaml."
            )
    # Left alone, gloo advertises whatever the host name resolves to, which is often loopback.
    if "RANK" in os.environ and (interface := machine.interface_towards(os.environ.get("MASTER_ADDR", "localhost"))):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # Accelerate cannot pass the argument that replaces it.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    return {
        "cpu": cpu,
        "dataloader_config": DataLoaderConfiguration(even_batches=False, non_blocking=not cpu),
        "kwargs_handlers": [
            InitProcessGroupKwargs(timeout=timedelta(seconds=args.timeout)),
            # Buffers are sent once before each evaluation instead of with every step.
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
        ],
        "log_with": args.log_with,
        "project_dir": os.path.join(args.output_dir, "logs"),
    }


def start(accelerator: Accelerator, args: Namespace) -> None:
    """Refuses a launch that is not what the user meant, then sets the threads and the seed."""
    refuse_if_any(launch_faults(accelerator), "this launch would not train as one job:")
    torch.set_num_threads(thread_count())
    sys.stdout.write(  # one write, so that the processes' lines do not mix
        f"{socket.gethostname()}: rank {accelerator.process_index} of {accelerator.num_processes} "
        f"on {accelerator.device.type if accelerator.device.type == 'cpu' else accelerator.device}, "
        f"threads: {torch.get_num_threads()}\n"
    )
    sys.stdout.flush()
    # Paths may differ between machines: the data is compared by content once it is loaded.
    mine = {name: value for name, value in vars(args).items() if name not in ("data", "output_dir", "given")}
    everyone = gather_object([mine | {"mixed_precision": accelerator.mixed_precision}])
    for rank, theirs in enumerate(everyone):
        found = options.differences(everyone[0], theirs, f"on process {rank}")
        refuse_if_any(found, "the machines were given different options. Run the same command on each:")
    if getattr(args, "sync_batchnorm", False) and accelerator.device.type == "cpu":
        raise UserError("--sync-batchnorm needs GPUs. Leave it out on CPU.")
    set_seed(args.seed)


def launch_faults(accelerator: Accelerator) -> list[str]:
    faults = []
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if int(os.environ.get(name, 1)) > accelerator.num_processes:
            faults.append(
                f"{name} is {os.environ[name]}, but this group has {accelerator.num_processes}, so independent copies "
                f"would run. Launch with a config from accelerate_configs/, or unset {name} if that is what you want."
            )
    # The single-process launcher sets MASTER_ADDR only when it was asked for more than it gives.
    if _set_by_launcher("MASTER_ADDR") and "RANK" not in os.environ:
        faults.append(
            "several processes were asked for, but with --cpu, MULTI_CPU or no config Accelerate starts only one. "
            "Use --config_file accelerate_configs/cpu.yaml (multi_node.yaml on several machines), "
            "or answer multi-GPU in `accelerate config`: that works on CPUs too."
        )
    return faults


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # Launchers set 1 where the user set nothing, even for a single process.
    if asked.isdigit() and (int(asked) > 1 or not _set_by_launcher("OMP_NUM_THREADS")):
        return max(1, int(asked))
    return max(1, machine.available_cores() // local_processes())


def _has_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_MODE" in os.environ


def _set_by_launcher(variable: str) -> bool:
    try:
        return variable in os.environ and _has_launcher() and variable not in psutil.Process(PARENT_PID).environ()
    except psutil.Error:
        return False


def _check_tracker(name: str | None) -> None:
    # Accelerate drops a tracker that is not installed without a word.
    if name and name not in LOGGER_TYPE_TO_CLASS:
        raise UserError(f"--log-with {name}: choose from {', '.join(LOGGER_TYPE_TO_CLASS)}.")
    if name and name not in map(str, get_available_trackers()):
        raise UserError(f"--log-with {name}: that tracker is not installed. Run: pip install {name}")


def _explain_lost_contact(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, torch.distributed.DistError) or (kind is RuntimeError and re.search("[Gg]loo", str(error))):
        message = (
            "lost contact with another process: it died, never arrived, or was silent for longer than --timeout.\n"
            "Check the other machines' output and the network (scripts/doctor.py), then run the same command again.\n"
            f"Cause: {str(error).splitlines()[0]}"
        )
        print(UserError(message), file=sys.__stderr__, flush=True)  # torch swaps sys.stderr for a buffer here
        os._exit(1)  # an orderly exit would wait for the lost process
    if kind is not KeyboardInterrupt:
        sys.__excepthook__(kind, error, trace)
