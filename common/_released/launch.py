"""`common.launch`: the launch checks, for a script that makes Accelerate's own `Accelerator`."""

import os
from argparse import Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs, set_seed

from common import options
from common._core.arguments import refuse_other_configs
from common._core.processes import launch
from common._core.processes.group import on_main
from common._core.processes.launch import launch_faults, local_processes, thread_count  # noqa: F401
from common.data._options import reader_version_of


def settings(args: Namespace, all_parameters_used: bool = False) -> dict[str, Any]:
    timeout = timedelta(seconds=args.timeout)
    cpu = launch.before_accelerator(False, timeout, args.log_with)
    if not cpu:
        launch.tune_gpus(bool(options._own_flag(args, "bitwise")))
    ddp = DistributedDataParallelKwargs(
        broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=not all_parameters_used
    )
    return {
        "cpu": cpu,
        "dataloader_config": DataLoaderConfiguration(even_batches=False, non_blocking=not cpu),
        "kwargs_handlers": [InitProcessGroupKwargs(timeout=timeout), ddp],
        "log_with": args.log_with,
        "project_dir": os.path.join(args.output_dir, "logs"),
    }


def start(accelerator: Accelerator, args: Namespace) -> None:
    bitwise = options._own_flag(args, "bitwise")
    threads = options._own_flag(args, "bitwise_threads", 1)
    launch.after_accelerator(accelerator, bool(bitwise), threads)
    refuse_other_configs(options._shared_by_machines(args) | {"mixed_precision": accelerator.mixed_precision}, None)
    args._origin = {"reading": on_main(lambda: reader_version_of(Path(args.output_dir)))}
    set_seed(args.seed)
