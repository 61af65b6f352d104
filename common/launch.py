"""From whichever launcher started us to one checked group of processes."""

import os
import re
import socket
import sys
import warnings
from argparse import Namespace
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any

import psutil
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs, gather_object, set_seed

from common import PARENT_PID, options
from common._system import machine, restarts
from common._system.leader import on_main
from common._system.progress import _outlive_readers
from common._system.signals import end_with_parent
from common.errors import UserError, _refused_before_restart, refuse_if_any, warn
from common.run import _stored

_SHARDING_PLUGINS = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def settings(args: Namespace, all_parameters_used: bool = False) -> dict[str, Any]:
    """Readies this process to join its group, and returns the arguments for `Accelerator`.

    With `all_parameters_used`, DDP skips the all-reduce that looks for unused ones in every step.
    """
    if _refused_before_restart():
        sys.exit(1)  # it would only be refused again, perhaps after hours of training
    sys.excepthook = _explain
    _outlive_readers()
    if _has_launcher():
        end_with_parent(PARENT_PID, grace_seconds=15)
    _check_tracker(args.log_with)
    for plugin in _SHARDING_PLUGINS:
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise UserError(
                f"{plugin} shards the model, and checkpoints here hold a whole one. Turn it off in the config."
            )
    # Without cpu=True, a multi-process launch on CPUs gives independent copies.
    cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if cpu:
        machine.tune_for_cpu_training()
    else:
        _tune_for_gpus(bool(options._later_value(args, "bitwise")))
    # Left alone, gloo advertises whatever the host name resolves to, which is often loopback.
    if "RANK" in os.environ and (interface := machine.interface_towards(os.environ.get("MASTER_ADDR", "localhost"))):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    timeout, may_restart = timedelta(seconds=args.timeout), int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if may_restart and int(os.environ["WORLD_SIZE"]) > 1 and not torch.distributed.is_initialized():
        restarts.join_group("gloo" if cpu else "nccl", timeout)
    # Accelerate cannot pass the argument that replaces it.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    return {
        "cpu": cpu,
        "dataloader_config": DataLoaderConfiguration(even_batches=False, non_blocking=not cpu),
        "kwargs_handlers": [
            InitProcessGroupKwargs(timeout=timeout),
            # Buffers are not sent with every step: the run combines BatchNorm's, and sends the rest to evaluate.
            DistributedDataParallelKwargs(
                broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=not all_parameters_used
            ),
        ],
        "log_with": args.log_with,
        "project_dir": os.path.join(args.output_dir, "logs"),
    }


def _tune_for_gpus(bitwise: bool) -> None:
    processes, gpus = local_processes(), torch.cuda.device_count()
    if processes > gpus:
        raise UserError(
            f"{processes} processes on a machine with {gpus} GPUs. "
            "Lower --num_processes, or use accelerate_configs/cpu.yaml."
        )
    if processes < gpus:
        warn(f"{gpus - processes} of this machine's {gpus} GPUs are idle. Raise --num_processes to use them.")
    torch.backends.cudnn.benchmark = not bitwise  # its choice depends on timings
    _allow_tf32(not bitwise)
    if bitwise:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def start(accelerator: Accelerator, args: Namespace) -> None:
    """Refuses a launch that is not what the user meant, then sets the threads and the seed."""
    refuse_if_any(launch_faults(accelerator), "this launch would not train as one job:")
    # How a sum is split among threads decides how it rounds.
    torch.set_num_threads(args.bitwise_threads if options._later_value(args, "bitwise") else thread_count())
    sys.stdout.write(  # one write, so that the processes' lines do not mix
        f"{socket.gethostname()}: rank {accelerator.process_index} of {accelerator.num_processes} "
        f"on {accelerator.device.type if accelerator.device.type == 'cpu' else accelerator.device}, "
        f"threads: {torch.get_num_threads()}\n"
    )
    sys.stdout.flush()
    # Paths may differ between machines: the data is compared by content once it is loaded.
    local = ("data", "output_dir", "given", "_origin")
    mine = {name: value for name, value in vars(args).items() if name not in local and not isinstance(value, Path)}
    everyone = gather_object([mine | {"mixed_precision": accelerator.mixed_precision}])
    for rank, theirs in enumerate(everyone):
        found = options.differences(everyone[0], theirs, f"on process {rank}")
        refuse_if_any(found, "the machines were given different options. Run the same command on each:")
    if getattr(args, "sync_batchnorm", False) and accelerator.device.type == "cpu":
        raise UserError("--sync-batchnorm needs GPUs. Leave it out on CPU.")
    options._origin(args)["reading"] = on_main(lambda: _stored.reading(Path(args.output_dir)))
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


def _explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    text = str(error).split("\nException raised from")[0].strip()  # what follows is a C++ stack
    if "does not have a deterministic implementation" in text:
        raise UserError(f"--bitwise cannot be kept on this device: {text.split(',')[0]}. Replace it, or drop the flag.")
    if "Expected to have finished reduction" in text:
        raise UserError("the model left a parameter unused. Remove all_parameters_used=True from the script.")
    if isinstance(error, torch.distributed.DistError) or (kind is RuntimeError and re.search("[Gg]loo", text)):
        print(UserError(_network_failure(text)), file=sys.__stderr__, flush=True)  # torch swaps sys.stderr here
        os._exit(1)  # an orderly exit would wait for the lost process
    if kind is not KeyboardInterrupt:
        sys.__excepthook__(kind, error, trace)


def _network_failure(cause: str) -> str:
    if "NCCL" in cause:  # which gives the reason after its first line
        return (
            f"NCCL failed:\n{cause}\nExport NCCL_DEBUG=INFO to see more. In a container, /dev/shm may be too small "
            "(docker run --shm-size 8g). If another process died, run the same command again."
        )
    return (
        "lost contact with another process: it died, never arrived, or was silent for longer than --timeout.\n"
        "Check the other machines' output and the network (scripts/doctor.py), then run the same command again.\n"
        f"Cause: {cause.splitlines()[0]}"
    )
