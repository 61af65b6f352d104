"""Gradients that are summed through shared memory, on real processes."""

import json
import os
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import run_in_groups
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, TensorDataset

from common import Accelerator
from common.accelerator.processes import shared_sums as module
from common.accelerator.processes.exchange import collectives

SIZES = 2, 3


def terms(rank, length, dtype):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank + length)).to(dtype)


def are_sums_in_order(sums):
    """Many in a row, with one process late, so that a slot that is reused too early would show."""
    right = []
    for turn, length in enumerate([0, 1, 5, 1000, 2 * module.SLOT_BYTES // 4 + 3] * 4):
        dtype = [torch.float32, torch.float64, torch.bfloat16][turn % 3]
        ours = terms(sums.rank, length, dtype)
        time.sleep(0.01 * (turn % sums.processes == sums.rank))
        sums.sum_(ours)
        right.append(ours.equal(sum(terms(rank, length, dtype) for rank in range(sums.processes))))
    return all(right)


def gloos_sums_in_a_step(folder, width=4, own_hook=False):
    accelerator = Accelerator(run_dir=folder, config={})
    model = nn.Linear(width, width, bias=False)
    loader = DataLoader(TensorDataset(torch.ones(6, width)), 6)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    if own_hook:
        model.register_comm_hook(None, allreduce_hook)
    for _ in accelerator.epochs(loader, 1):
        for (inputs,) in loader:
            before = collectives()
            accelerator.backward(model(inputs).sum(), reduction="sum")
            count = collectives() - before
            assert model.module.weight.grad.allclose(torch.tensor(6.0))
            optimizer.step()
    accelerator.end_training()
    return count


def failure_of(sums, length):
    try:
        sums.sum_(torch.zeros(length))
    except dist.DistError as error:
        return str(error)


def main(root):
    root = root / str(os.environ["WORLD_SIZE"])
    seen = {
        "small": gloos_sums_in_a_step(root / "small"),
        "large": gloos_sums_in_a_step(root / "large", width=2100),
        "own hook": gloos_sums_in_a_step(root / "own", own_hook=True),
    }
    rank = dist.get_rank()

    def connect():
        return module.shared_sums.__wrapped__(dist.group.WORLD)

    seen["in order"] = are_sums_in_order(connect())
    seen["other size"] = failure_of(connect(), 1 + rank)
    sums = connect()
    if rank == 1:
        sums.close()
    seen["gone"] = failure_of(sums, 1)
    with mock.patch.object(module.watch, "timeout", 0.5):
        sums = connect()
    seen["stuck"] = rank == 1 or failure_of(sums, 1)
    dist.barrier()
    with mock.patch.object(module, "nameless_file", side_effect=OSError):
        seen["without the means"] = connect()
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"):
        seen["several machines"] = connect()
    (root / f"{rank}.json").write_text(json.dumps(seen | {"processes": dist.get_world_size()}))


@pytest.fixture(scope="module")
def everyone(tmp_path_factory):
    root = tmp_path_factory.mktemp("sums")
    run_in_groups("core/test_shared_sums:main", root, SIZES)
    seen = [json.loads(file.read_text()) for file in sorted(root.glob("**/[0-9].json"))]
    assert [each["processes"] for each in seen] == [size for size in SIZES for _ in range(size)]
    return seen


def test_every_process_gets_the_sum_in_the_order_of_the_ranks(everyone):
    assert all(each["in order"] for each in everyone)


def test_gloo_keeps_large_buckets_and_a_scripts_own_hook(everyone):
    assert all(each["small"] == 0 and each["large"] == each["own hook"] == 1 for each in everyone)


@pytest.mark.parametrize("fault", ["other size", "gone", "stuck"])
def test_a_fault_of_one_process_is_raised_on_the_others(everyone, fault):
    assert all(each[fault] for each in everyone)


def test_all_fall_back_together(everyone):
    assert all(each["without the means"] is each["several machines"] is None for each in everyone)


def test_another_user_gets_no_memory(monkeypatch):
    monkeypatch.setattr(module, "SET_UP_SECONDS", 0.2)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as stranger:
        listener.bind("")
        listener.listen()
        stranger.connect(listener.getsockname())
        with pytest.raises(TimeoutError):
            module.host(listener, 2)
        assert socket.recv_fds(stranger, 1, 1)[:2] == (b"", [])
