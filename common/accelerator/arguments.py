"""Accelerate's own arguments: which cannot be had, and what the rest are completed with."""

import dataclasses
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate.utils import DataLoaderConfiguration, DistributedDataParallelKwargs, InitProcessGroupKwargs

from . import secrets
from .errors import refuse_if_any
from .processes import launch, shared_sums
from .processes.exchange import exchange
from .settings import COUNTS, RANKS, Settings, are_equal, without_flags

SHARDING = "deepspeed_plugin deepspeed_plugins fsdp_plugin megatron_lm_plugin torch_tp_plugin parallelism_config"
LOGS = "<run_dir>/logs"  # stands for Accelerate's project_dir until the run's folder is settled
TIMEOUT = timedelta(minutes=10)


def faults_in(arguments: dict[str, Any]) -> list[str]:
    faults = [f"{name}: a checkpoint holds a whole model" for name in SHARDING.split() if arguments.get(name)]
    for name in "dispatch_batches", "use_stateful_dataloader", "data_seed":
        if getattr(arguments.get("dataloader_config"), name, None) not in (None, False):
            faults.append(f"{name}: each process fetches its own part of a batch, and the run seeds and resumes")
    if not getattr(arguments.get("gradient_accumulation_plugin"), "sync_with_dataloader", True):
        faults.append("sync_with_dataloader=False: an update cannot reach across epochs")
    return faults


def handlers_in(arguments: dict[str, Any]) -> dict[type, Any]:
    handlers: dict[type, Any] = {InitProcessGroupKwargs: InitProcessGroupKwargs(timeout=TIMEOUT)}
    return handlers | {type(each): each for each in arguments.get("kwargs_handlers") or []}


def join(arguments: dict[str, Any]) -> bool:
    """Readies the process, and returns whether it trains on the CPU."""
    launch.check_tracker(arguments.get("log_with"))
    return launch.join_processes(handlers_in(arguments)[InitProcessGroupKwargs], bool(arguments.get("cpu")))


def completed(arguments: dict[str, Any], cpu: bool) -> dict[str, Any]:
    """The arguments for Accelerate."""
    handlers = handlers_in(arguments)
    usual = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    if cpu and shared_sums.may_share_memory():
        usual.bucket_cap_mb = shared_sums.BUCKET_MB
    ddp = handlers.get(DistributedDataParallelKwargs, usual)
    # Buffers are not sent with every step: the run combines BatchNorm's, and compares the rest.
    handlers[DistributedDataParallelKwargs] = dataclasses.replace(ddp, broadcast_buffers=False)
    arguments.pop("split_batches", None)  # a loader's batches are global ones anyway
    if not getattr(arguments.get("project_config"), "project_dir", None):
        arguments["project_dir"] = arguments.get("project_dir") or LOGS
    loading = DataLoaderConfiguration(even_batches=False)
    return arguments | {"cpu": cpu, "kwargs_handlers": list(handlers.values()), "dataloader_config": loading}


def agreed(settings: Settings, given_config: Any) -> Settings:
    """Every process calls it. Paths, ranks and secrets may differ between machines.

    Under one command, folders differ only if the clock or chance has named them. The main process's counts then.
    """
    given = given_config if hasattr(given_config, "items") or given_config is None else vars(given_config)
    local = {name for name, value in (given or {}).items() if isinstance(value, Path)} | set(RANKS)
    commands = exchange((without_flags(secrets.blanked(list(settings.argv)), set(RANKS)), settings.run_dir))
    main_command, main_folder = commands[0]
    if all(command == main_command for command, _ in commands):
        for name, value in settings.config.items():
            is_in_folder = bool(
                settings.run_dir and value and isinstance(value, str) and value in str(settings.run_dir)
            )
            if any(folder != main_folder for _, folder in commands) and is_in_folder:
                local.add(name)
        settings = dataclasses.replace(settings, run_dir=main_folder)

    shared = {name: getattr(settings, name) for name in (*COUNTS, "bitwise", "best", "overwrite")}
    config = {name: value for name, value in (settings.config | shared).items() if name not in local}
    first, *others = exchange(secrets.blanked(config))
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in first | theirs if not are_equal(first.get(name), theirs.get(name))]
        refuse_if_any(
            [
                f"{name} is {first.get(name, 'absent')}, but {theirs.get(name, 'absent')} on process {rank}"
                for name in differing
            ],
            "the machines were given different options. Run the same command on each:",
        )
    return settings
