"""Which run this is: another one gets another folder or a stop, and never an old result."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from habits import fit, mlp, table
from helpers import refusal, results, rewind
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from common import Accelerator

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


def trained(data=None, seed=0, gamma=1.0, rule=1.0, sampler=None, validation=0, **options):
    """Returns its folder."""
    accelerator, net = Accelerator(config={}, **options), mlp()
    torch.manual_seed(seed)
    optimizer = SGD(net.parameters(), 0.1)
    schedulers = lr_scheduler.ExponentialLR(optimizer, gamma), lr_scheduler.LambdaLR(optimizer, lambda n: rule**n)
    accelerator.prepare(DataLoader(table(5, validation)))
    fit(accelerator, net, DataLoader(data or table(400), 200, sampler=sampler), optimizer, schedulers=schedulers)
    return accelerator.run_dir


def with_one_value_changed(column):
    data = table(400)
    data.tensors[column][201] = 1 - data.tensors[column][201]
    return data


class Lazy(torch.utils.data.Dataset):
    def __init__(self, odd=None, repeats=True):
        self.odd, self.generator = str(odd), None if repeats else np.random.default_rng()

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.full([6], self.generator.random() if self.generator else float(str(index) == self.odd)), 0


OTHERS = {
    "seed": ({}, {"seed": 1}),
    "feature": ({}, {"data": with_one_value_changed(0)}),
    "label": ({}, {"data": with_one_value_changed(1)}),
    "fold": tuple({"data": Subset(table(401), range(n, 400 + n))} for n in (0, 1)),
    "sampler": tuple({"sampler": SubsetRandomSampler(range(n, 200 + n))} for n in (0, 1)),
    "lazy": ({"data": Lazy()}, {"data": Lazy(odd=247)}),
    "validation": ({}, {"validation": 1}),
    "scheduler": ({}, {"gamma": 0.5}),
    "lambda": ({}, {"rule": 0.5}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_run_gets_a_default_folder_of_its_own_and_a_stop_in_a_named_one(name):
    first, other = OTHERS[name]
    folder = trained(**first)
    assert trained(**other) != folder == trained(**first) and len(list(Path("runs").iterdir())) == 2
    assert "holds a different run" in refusal(lambda: trained(run_dir=folder, **other))


def test_rounding_and_a_data_set_that_does_not_repeat_itself_make_no_other_run():
    inputs, labels = table(400).tensors
    assert trained(TensorDataset(inputs.nextafter(torch.tensor(9.0)), labels)) == trained()
    assert trained(Lazy(repeats=False)) == trained(Lazy(repeats=False))


def test_overwrite_replaces_only_a_different_run(capsys):
    trained(run_dir="run", overwrite=True)
    Path("run/notes.txt").write_text("mine")
    trained(run_dir="run", overwrite=True)
    assert "already finished" in capsys.readouterr().out
    trained(run_dir="run", overwrite=True, seed=1)
    assert (results(Path("run"))["seed"], results(Path("run"))["resumed_from_step"]) == (1, 0)
    assert Path("run/notes.txt").exists()


def test_a_folder_that_the_script_has_used_already_is_not_left_for_another():
    def script(seed):
        accelerator = Accelerator(config={})
        folder = accelerator.run_dir
        fit(accelerator, mlp(), DataLoader(table(16, seed), 8))
        assert folder == accelerator.run_dir

    script(0)
    script(0)
    assert "used that folder before epochs()" in refusal(script, 1)


def test_without_a_script_file_a_finished_run_is_not_taken_for_this_one(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["-c"])
    assert trained() != trained()


SCRIPT = """
import argparse, sys
from habits import fit, mlp
from common import Accelerator
import my_loss
parser = argparse.ArgumentParser()
parser.add_argument("--go-on", dest="allow_changed_model", action="store_true")
args = parser.parse_args()
accelerator = Accelerator(config=vars(args), allow_changed_model=args.allow_changed_model)
fit(accelerator, mlp(), loss=my_loss.loss)
"""
LOSS = "def loss(model, x, y):\n    return model(x).square().mean()\n"


@pytest.fixture
def launch(monkeypatch, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def launch(script=SCRIPT, loss=LOSS, flags=()):
        (tmp_path / "elsewhere/my_loss.py").write_text(loss)
        (tmp_path / "project/mine.py").write_text(script)
        monkeypatch.setattr(sys, "argv", ["project/mine.py", *flags])
        try:
            return runpy.run_path("project/mine.py", run_name="__main__")["accelerator"].run_dir
        finally:
            del sys.modules["my_loss"]

    return launch


def test_code_counts_wherever_it_lies_but_not_comments_or_a_new_flag(launch):
    folder = launch()
    assert launch(loss='"""Mine."""\n# a comment\n' + LOSS.replace("x, y", "x,\n y")) == folder
    assert launch(SCRIPT.replace("args =", "parser.add_argument('--new', default=3)\nargs =")) == folder
    assert len({folder, launch(loss=LOSS.replace("square", "abs")), launch(SCRIPT + "print(1)")}) == 3


def test_an_edit_to_an_unfinished_run_may_be_a_repair(launch):
    rewind(folder := launch(), Path("runs/mine-00000000"), 4)
    folder.rename("finished")
    assert "my_loss.py has been edited" in refusal(launch, SCRIPT, LOSS.replace("square", "abs"))
    assert results(launch(SCRIPT, LOSS.replace("square", "abs"), ["--go-on"]))["resumed_from_step"] == 4
