"""From whichever launcher started us to one checked group of processes."""

import contextlib
import functools
import gc
import io
import os
import socket
import sys
import threading
import time
import uuid
import warnings
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import InitProcessGroupKwargs

from ..console import outlive_readers
from ..errors import UserError, refuse_if_any, refused_before_restart, warn_once
from . import machine
from .watch import watch
from .workers import end_with_parent

SHARDING_PLUGINS = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
THREADS_AT_IMPORT = torch.get_num_threads()
NCCL_DUMP_SECONDS = 60  # its watchdog waits this much longer than the timeout before it ends a process
LEAVING_SECONDS = 10

has_accelerator = False


def join_processes(group: InitProcessGroupKwargs, cpu: bool = False) -> bool:
    """Readies this process and joins its group. Returns whether it trains on the CPU."""
    if refused_before_restart():
        sys.exit(1)  # it would only be refused again, perhaps after hours of training
    sys.excepthook = watch.explain
    outlive_readers()
    if has_launcher():
        end_with_parent(machine.PARENT_PID, grace_seconds=60)
    for plugin in SHARDING_PLUGINS:
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise UserError(f"{plugin} shards the model, and checkpoints here hold a whole one. Turn it off.")
    # Without cpu=True, a multi-process launch on CPUs gives independent copies.
    cpu = cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if not (cpu or torch.cuda.is_available()) and (gpus := torch.cuda.device_count() or machine.offered_gpus()):
        raise UserError(
            f"this machine has {gpus} GPUs that torch {torch.__version__} cannot use. It may be a build for CPUs, or "
            "the driver may be too old: see nvidia-smi, and install a build of torch for that CUDA version. To train "
            "on the CPU, use cpu.yaml, or export CUDA_VISIBLE_DEVICES= with no value."
        )
    cpu = cpu or not torch.cuda.is_available()
    if cpu:
        machine.tune_for_cpu_training()
    else:
        check_gpus()
    # Left alone, gloo advertises whatever the host name resolves to, which is often loopback.
    if "RANK" in os.environ and (interface := machine.interface_towards(os.environ.get("MASTER_ADDR", "localhost"))):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    may_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if may_restart and int(os.environ["WORLD_SIZE"]) > 1 and not dist.is_initialized():
        join_after_restarts("gloo" if cpu else "nccl", group.timeout)
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate cannot pass its successor
    # Accelerate would drop a timeout that equals its own default for NCCL, which is not gloo's.
    PartialState(cpu, **group.to_kwargs() | {"timeout": group.timeout})
    if dist.is_initialized():
        leaver()
        if dist.get_world_size() > 1 and group.timeout:
            watch.timeout = min(watch.timeout, group.timeout.total_seconds())
    return cpu


def after_accelerator(accelerator: Accelerator, bitwise: bool, bitwise_threads: int) -> None:
    """Refuses a launch that is not what the user meant, and sets how this process computes."""
    global has_accelerator
    has_accelerator = True
    refuse_if_any(launch_faults(accelerator), "this launch would not train as one job:")
    if bitwise:
        compute_bitwise(accelerator.device, bitwise_threads)
    elif torch.get_num_threads() == THREADS_AT_IMPORT:  # else the script has chosen
        torch.set_num_threads(thread_count())
    if accelerator.mixed_precision == "fp16" and not accelerator.native_amp:
        warn_once("fp16 has no effect on a CPU, so this run is in float32.")
    sys.stdout.write(  # one write, so that the processes' lines do not mix
        f"{socket.gethostname()}: rank {accelerator.process_index} of {accelerator.num_processes} "
        f"on {accelerator.device.type if accelerator.device.type == 'cpu' else accelerator.device}, "
        f"threads: {torch.get_num_threads()}\n"
    )
    sys.stdout.flush()
    watch.join_group()


def compute_bitwise(device: torch.device, threads: int) -> None:
    """After any accelerator is made: with a dynamo backend, Accelerate turns TF32 on."""
    torch.set_num_threads(threads)  # how a sum is split among threads decides how it rounds
    if device.type == "cuda":
        tune_gpus(bitwise=True)


@functools.cache
def leaver() -> tuple[threading.Thread, threading.Event]:
    """Started early, since Python 3.12.0 to 3.12.2 refuse a new thread at exit."""
    is_time = threading.Event()

    def leave() -> None:
        is_time.wait()
        dist.destroy_process_group()

    thread = threading.Thread(target=leave, daemon=True)
    thread.start()
    return thread, is_time


def leave_group() -> None:
    """NCCL waits here for the other processes, which never come if this one alone has called sys.exit."""
    if not (dist.is_initialized() and leaver.cache_info().currsize):
        return
    thread, is_time = leaver()
    is_time.set()
    thread.join(LEAVING_SECONDS)
    # gloo's threads need Python to free their last tensors. Once it has begun to exit, that aborts the process.
    machine.let_threads_settle()


def fail_at_exit() -> None:
    """Python ignores a status from its own exit handlers, and os._exit flushes nothing."""
    for file in (each for each in gc.get_objects() if issubclass(type(each), io.IOBase)):
        with contextlib.suppress(OSError, ValueError):
            file.flush()
    os._exit(1)


def launch_faults(accelerator: Accelerator) -> list[str]:
    faults = []
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if int(os.environ.get(name, 1)) > accelerator.num_processes:
            faults.append(
                f"{name} is {os.environ[name]}, but this group has {accelerator.num_processes}, so independent copies "
                f"would run. Launch with a config from accelerate_configs/, or unset {name} if that is what you want."
            )
    # The single-process launcher sets MASTER_ADDR only when it was asked for more than it gives.
    if set_by_launcher("MASTER_ADDR") and "RANK" not in os.environ:
        faults.append(
            "several processes were asked for, but with --cpu, MULTI_CPU or no config Accelerate starts only one. "
            "Use --config_file accelerate_configs/cpu.yaml (multi_node.yaml on several machines), "
            "or answer multi-GPU in `accelerate config`: that works on CPUs too."
        )
    return faults


def check_tracker(name: object) -> None:
    """Accelerate drops a tracker that is not installed without a word."""
    names = name if isinstance(name, list) else [name]
    for each in names:
        if isinstance(each, str) and each != "all" and each not in map(str, get_available_trackers()):
            if each not in LOGGER_TYPE_TO_CLASS:
                raise UserError(f"there is no tracker {each}. Choose from {', '.join(LOGGER_TYPE_TO_CLASS)}.")
            raise UserError(f"the tracker {each} is not installed. Run: pip install {each}")


def check_gpus() -> None:
    processes = local_processes()
    gpus = torch.cuda.device_count()
    if processes > gpus:
        raise UserError(
            f"{processes} processes on a machine with {gpus} GPUs. "
            "Lower --num_processes, or use accelerate_configs/cpu.yaml."
        )
    try:  # is_available() only counts devices
        torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").add(1).item()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot compute on this GPU: {str(error).splitlines()[0]}. Install a build of "
            "torch that supports it, or free it. To train on the CPU, use cpu.yaml."
        ) from None
    if processes < gpus:
        warn_once(f"{gpus - processes} of this machine's {gpus} GPUs are idle. Raise --num_processes to use them.")


def tune_gpus(bitwise: bool) -> None:
    torch.backends.cudnn.benchmark = not bitwise  # its choice depends on timings
    torch.backends.cuda.matmul.allow_tf32 = not bitwise
    torch.backends.cudnn.allow_tf32 = not bitwise
    if bitwise:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # Launchers set 1 where the user set nothing, even for a single process.
    if asked.isdigit() and (int(asked) > 1 or not set_by_launcher("OMP_NUM_THREADS")):
        return max(1, int(asked))
    return max(1, machine.available_cores() // local_processes())


def has_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_MODE" in os.environ


def set_by_launcher(variable: str) -> bool:
    try:
        parent = psutil.Process(machine.PARENT_PID)
        return variable in os.environ and has_launcher() and variable not in parent.environ()
    except psutil.Error:
        return False


def join_after_restarts(backend: str, timeout: timedelta) -> None:
    """The launcher's store outlives its workers and holds the dead ones' addresses, so each attempt needs keys of its
    own. The launchers' counts of restarts cannot name them: a machine that was still waiting has not restarted."""
    # Another machine's workers may learn of the failure only when their own timeout has run out.
    patience = timeout + timedelta(seconds=2 * NCCL_DUMP_SECONDS)
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    attempt = agree_on_attempt(dist.PrefixStore("ddp-recipes", store), rank, size, patience.total_seconds())
    store.delete_key("exception_dump")  # NCCL leaves it under no prefix, and would end the healthy group for it
    attempts_store = dist.PrefixStore(attempt, store)
    dist.init_process_group(backend, store=attempts_store, rank=rank, world_size=size, timeout=timeout)


def agree_on_attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """Each process calls with a new name until rank 0 answers that name. Only a living one can then confirm."""
    name = uuid.uuid4().hex
    deadline = time.monotonic() + patience
    store.set(f"caller/{rank}", name)
    while time.monotonic() < deadline:
        if rank == 0:
            for caller in (f"caller/{other}" for other in range(1, size)):
                if store.check([caller]):
                    store.set(f"answer/{store.get(caller).decode()}", name)
            if store.check([f"confirmed/{name}/{other}" for other in range(1, size)]):
                store.set(f"complete/{name}", "")
                return name
        elif store.check([f"answer/{name}"]):
            attempt = store.get(f"answer/{name}").decode()
            store.set(f"confirmed/{attempt}/{rank}", "")
            if store.check([f"complete/{attempt}"]):
                return attempt
        time.sleep(0.05)
    # Not a UserError, which would end all further restarts.
    raise dist.DistStoreError(f"the other processes did not arrive within {patience:.0f} s")
