"""python groups.py JOB[:FUNCTION] FOLDER SIZE...: runs JOB's `main`, or FUNCTION, in one gloo group of each size.

The processes are forked from this one, since importing torch in each would take longer than their work.
"""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
from pathlib import Path

import torch
import torch._dynamo
from accelerate import PartialState
from helpers import free_port

import common.accelerator.display.report  # noqa: F401
from common.accelerator.record import saver


def member(job, rank, size, port):
    if size > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    try:
        job()
    except SystemExit as early:
        raise AssertionError("the job ended early") from early
    assert PartialState().num_processes == size
    if size > 1:
        torch.distributed.barrier()


def run_group(job, size):
    """Returns each process's exit status. The first failure ends the others."""
    gc.freeze()  # as in conftest.py
    fork, port = multiprocessing.get_context("fork"), free_port()
    members = [fork.Process(target=member, args=(job, rank, size, port)) for rank in range(size)]
    for each in members:
        each.start()
    while any(each.is_alive() for each in members) and not any(each.exitcode for each in members):
        multiprocessing.connection.wait([each.sentinel for each in members if each.is_alive()], 1)
    for each in members:
        each.kill()
        each.join()
    return [each.exitcode for each in members]


if __name__ == "__main__":
    saver.BRIEF_SECONDS = 60  # as in conftest.py
    module, _, function = sys.argv[1].partition(":")
    file = Path(__file__).parent / module
    sys.path.append(str(file.parent))
    job, root = getattr(importlib.import_module(file.name), function or "main"), Path(sys.argv[2])
    for size in map(int, sys.argv[3:]):
        if any(run_group(lambda: job(root), size)):
            sys.exit(f"the group of {size} failed")
