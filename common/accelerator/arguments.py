"""Accelerate's own arguments: which cannot be had, and what the rest are completed with."""

import dataclasses
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate.utils import DataLoaderConfiguration, DistributedDataParallelKwargs, InitProcessGroupKwargs

from . import secrets
from .errors import refuse_if_any
from .processes import launch
from .processes.exchange import exchange
from .settings import RANKS, differences

SHARDING = "deepspeed_plugin deepspeed_plugins fsdp_plugin megatron_lm_plugin torch_tp_plugin parallelism_config"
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


def completed(arguments: dict[str, Any], cpu: bool, logs: str) -> dict[str, Any]:
    """The arguments for Accelerate."""
    handlers = handlers_in(arguments)
    ddp = handlers.get(DistributedDataParallelKwargs, DistributedDataParallelKwargs(gradient_as_bucket_view=True))
    # Buffers are not sent with every step: the run combines BatchNorm's, and compares the rest.
    handlers[DistributedDataParallelKwargs] = dataclasses.replace(ddp, broadcast_buffers=False)
    arguments.pop("split_batches", None)  # a loader's batches are global ones anyway
    if not getattr(arguments.get("project_config"), "project_dir", None):
        arguments["project_dir"] = arguments.get("project_dir") or logs
    loading = DataLoaderConfiguration(even_batches=False)
    return arguments | {"cpu": cpu, "kwargs_handlers": list(handlers.values()), "dataloader_config": loading}


def refuse_other_configs(config: dict[str, Any], given: Any) -> None:
    """Paths, ranks and secrets may differ between machines."""
    given = given if hasattr(given, "items") or given is None else vars(given)
    local = {name for name, value in (given or {}).items() if isinstance(value, Path)} | set(RANKS)
    everyone = exchange(secrets.blanked({name: value for name, value in config.items() if name not in local}))
    for rank, theirs in enumerate(everyone):
        found = differences(everyone[0], theirs, f"on process {rank}")
        refuse_if_any(found, "the machines were given different options. Run the same command on each:")
