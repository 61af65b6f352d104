"""How a run begins and ends: tries before its first step, endless epochs, several models, and what it says."""

import itertools
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import find_executable_batch_size, gather_object
from habits import a_launch, fit, mlp, table
from helpers import refusal, results, run, run_in_groups, weight_gap
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader

from common import Accelerator

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


def one_epoch(accelerator, model, optimizer, loader):
    for x, y in loader:
        if len(x) * accelerator.num_processes > 32:
            raise RuntimeError("CUDA out of memory.")
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()


def with_batch_finder(start, frees_memory=True, **options):
    accelerator, net = Accelerator(config={}, **options), mlp()
    if not frees_memory:
        prepared = accelerator.prepare(net, SGD(net.parameters(), 0.1))

    @find_executable_batch_size(starting_batch_size=start)
    def train(batch_size):
        if frees_memory:
            accelerator.free_memory()
        model, optimizer = accelerator.prepare(net, SGD(net.parameters(), 0.1)) if frees_memory else prepared
        loader = accelerator.prepare(DataLoader(table(96), batch_size))
        for _ in accelerator.epochs(loader, 2):
            one_epoch(accelerator, model, optimizer, loader)

    train()
    accelerator.end_training()
    return accelerator.run_dir


@pytest.mark.parametrize("frees_memory", [True, False])
@pytest.mark.parametrize("folder", [None, "runs/named"])
def test_a_smaller_batch_may_be_tried_before_the_first_step(folder, frees_memory):
    found = with_batch_finder(40, frees_memory, run_dir=folder)
    assert results(found)["global_batch_size"] == 32 and list(Path("runs").iterdir()) == [found]
    assert weight_gap(found, with_batch_finder(32, run_dir="direct")) == 0


def test_a_second_try_takes_no_second_model_beside_the_first():
    accelerator = Accelerator(config={})
    with pytest.raises(ZeroDivisionError):
        fit(accelerator, mlp(), loss=lambda *_: 1 / 0)
    loader = accelerator.prepare(mlp(), DataLoader(table(8)))[1]
    assert "free_memory()" in refusal(accelerator.epochs, loader, 1)


def short_run(epochs, folder="run", **limits):
    accelerator, net = Accelerator(run_dir=folder, config={}), mlp()
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.1), DataLoader(table(16), 4))
    history = []
    for epoch in accelerator.epochs(loader, epochs, **limits):
        one_epoch(accelerator, model, optimizer, loader)
        history.append(epoch)
    accelerator.end_training()
    return history, accelerator.already_finished


@pytest.mark.parametrize("epochs", [itertools.count, lambda: range(10**12), lambda: 10**30, lambda: iter(range(3))])
def test_epochs_are_never_listed(epochs):
    assert short_run(epochs(), max_updates=6) == ([0, 1], False)
    assert short_run(epochs(), max_updates=6) == ([0, 1], True)
    assert short_run(epochs(), max_updates=12) == ([0, 1, 2], False)


def test_endless_epochs_need_a_budget():
    assert "max_updates" in refusal(short_run, itertools.count())


def test_whether_a_run_had_finished_is_unknown_before_its_epochs():
    assert "accelerator.epochs" in refusal(lambda: Accelerator(config={}).already_finished)


def test_a_copy_without_the_final_state_gives_no_stale_variables():
    short_run(2, max_updates=6)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))
    assert "has lost the checkpoint of its last step" in refusal(lambda: short_run(2, "copy", max_updates=6))


def two_models(kill_at=None):
    """Returns the weights of each epoch that it has trained."""
    accelerator = Accelerator(run_dir="run", config={}, best="max:score", save_every_epochs=2)
    teacher, encoder, head = mlp(), mlp(), nn.Linear(2, 2)
    optimizer = SGD([*encoder.parameters(), *head.parameters()], 0.1)
    *_, optimizer, loader = accelerator.prepare(teacher, encoder, head, optimizer, DataLoader(table(16), 8))
    heads = {}
    with a_launch():
        for epoch in accelerator.epochs(loader, 4):
            one_epoch(accelerator, lambda x: head(encoder(x)), optimizer, loader)
            heads[epoch] = head.weight.tolist()
            accelerator.log({"score": 9.0 if epoch == kill_at else [1.0, 3.0, 2.0, 2.0][epoch]})
            if epoch == kill_at:
                raise InterruptedError
        accelerator.end_training()
    return heads


def test_each_trained_model_has_its_final_and_its_best_weights():
    two_models(kill_at=2)
    heads = two_models()
    files = {file.stem: load_file(file) for file in Path("run").glob("*.safetensors")}
    assert sorted(files) == ["best", "best_1", "model", "model_1"] and "0.weight" in files["best"]
    assert (files["best_1"]["weight"].tolist(), files["model_1"]["weight"].tolist()) == (heads[1], heads[3])
    Path("run/model_1.safetensors").unlink()
    two_models()
    assert load_file("run/model_1.safetensors")["weight"].tolist() == heads[3]


def test_a_stopped_runs_last_line_names_its_folder(capsys):
    with pytest.raises(SystemExit, match="75"):
        fit(Accelerator(run_dir="at-noon", config={}), mlp(), opening=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert capsys.readouterr().out.splitlines()[-1].endswith("DDP_RECIPES_CONTINUE=at-noon")


UNSEEDED = """
import torch
from common import Accelerator
for name in "unseeded", "seeded":
    accelerator, net = Accelerator(run_dir=name), torch.nn.Linear(1, 1)
    *_, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), torch.utils.data.DataLoader([1]))
    next(accelerator.epochs(loader, 1))
    torch.manual_seed(0)
import os; os._exit(0)
"""


def test_the_opening_lines_say_if_the_script_set_no_seed():
    output = run([sys.executable, "-c", UNSEEDED], "log")
    assert [line.partition("seed ")[2] for line in output.splitlines() if "parameters" in line] == [
        "0 (the script set none)",
        "0",
    ]


def test_several_processes_agree_on_their_folder_whichever_asks(tmp_path):
    run_in_groups("core/test_run_lifetime:on_several_processes", tmp_path, [2])
    assert [results(each.parent)["world_size"] for each in tmp_path.glob("runs/*/results.json")] == [2] * 6


def on_several_processes(root):
    os.chdir(root)
    rank = PartialState(cpu=True).process_index
    for asker in 0, 1:
        accelerator = Accelerator(config={"asker": asker})
        if rank == asker:
            (accelerator.run_dir / "early.txt").write_text("mine")
        fit(accelerator, mlp())
        assert (accelerator.run_dir / "early.txt").exists()

    name = str(time.time_ns())
    accelerator = Accelerator(run_dir=f"runs/{name}", config={"name": name})
    assert len(set(gather_object([accelerator.run_dir]))) == 1
    fit(accelerator, mlp())

    for frees_memory in True, False:
        assert results(with_batch_finder(40, frees_memory))["global_batch_size"] == 32

    net = mlp()
    net[0].spare = nn.Linear(1, 1)
    before = net[0].spare.weight.clone()
    fit(Accelerator(config={"unused": True}, allow_unused_parameters=False), net)
    assert torch.equal(net[0].spare.weight, before), "weight decay has spared it, as on one process"
