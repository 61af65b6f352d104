"""What test_loops.py runs in each process group."""

import contextlib
import json
from unittest import mock

import faults
import habits
import pytest
import rules_on_processes
import torch
import torch.nn.functional as F
from accelerate import PartialState
from torch import nn
from torch.utils.checkpoint import checkpoint

from common import Accelerator
from common.accelerator.run.evaluation import Evaluations
from common.errors import UserError

KILL_AT = 7  # inside the second epoch


class Killed(Exception):
    pass


def maker(folder, kill_at=None, **options):
    class Mortal(Accelerator):
        def backward(self, *args, **kwargs):
            if self.updates == kill_at and self.project_dir.endswith("0/logs"):
                raise Killed
            super().backward(*args, **kwargs)

    return lambda fold=1, **more: Mortal(run_dir=folder / str(1 - fold), config={}, **options, **more)


def dropout_and_batchnorm(make):
    torch.manual_seed(0)
    return habits.fit(make(), nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)))


def checkpointed_batchnorm(make):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    loader = habits.shuffled(habits.table(24))
    return habits.fit(
        make(), net, loader, loss=lambda _, x, y: F.cross_entropy(checkpoint(net, x, use_reentrant=False), y)
    )


BITWISE = [dropout_and_batchnorm, habits.token_losses, habits.sparse_embedding, habits.gradient_accumulation_steps]
BITWISE.append(habits.HABITS["class_weights"])


def run(root, habit, name, kill_at=None, folder=None, **options):
    here = root / str(PartialState().num_processes)
    with pytest.raises(Killed) if kill_at else contextlib.nullcontext():
        with mock.patch("common.accelerator.display.report.draw_report", return_value=b""):
            net = habit(maker((folder or here) / habit.__name__ / name, kill_at, **options))
        if PartialState().is_last_process:
            torch.save(net.state_dict(), here / f"{habit.__name__}-{name}.pt")


def every_habit(root):
    Accelerator(config={})
    for habit in habits.HABITS.values():
        run(root, habit, "whole")
        for name, every in ("within", 3), ("between", None):  # a resume within an epoch, and between two
            run(root, habit, name, KILL_AT, save_every=every)
            run(root, habit, name, save_every=every)
        if habit.several_passes:
            run(root, habit, "passes", micro_batch=2)
        run(root, habit, "whole")  # the finished run gives its script the same weights again


def main(root):
    Accelerator(config={})
    size, rank, report = PartialState().num_processes, PartialState().process_index, {}
    here = root / str(size)
    if size == 1:  # the others are left to the slow tests
        every_habit(root)
    for habit in BITWISE:
        run(root, habit, "bitwise", bitwise=True, micro_batch=3)
        if size != 2:
            run(root, habit, "moved", KILL_AT if size == 3 else None, root, bitwise=True, micro_batch=3, save_every=3)
    rules_on_processes.main(here / "rules")
    run(root, checkpointed_batchnorm, "passes", micro_batch=4)

    if size == 2:
        for name, fault in faults.REFUSED.items():
            Evaluations.newest = None  # each case stands for a launch of its own
            with pytest.raises(UserError) as refusal:
                fault(maker(here / name)())
            report[name] = refusal.value.message
    (here / f"report-{rank}.json").write_text(json.dumps(report))
