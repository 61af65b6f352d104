"""Which run a command continues: its own unfinished one, and never another's or a finished result."""

import io
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from habits import a_launch, fit, mlp, table
from helpers import checkpoint_steps, refusal, results
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from common import Accelerator
from common.accelerator import settings_files
from common.accelerator.batches.data_sketch import SAMPLES, Readings
from common.accelerator.record import run_dir
from common.accelerator.saving.lock import Lock

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
CONTINUE = "DDP_RECIPES_CONTINUE"


def die(epoch, _):
    if epoch == 2:
        raise InterruptedError


def trained(data=None, seed=0, gamma=1.0, rule=1.0, validation=0, killed=False, early=None, loader=None, **options):
    """Returns its folder. It has two steps in an epoch."""
    accelerator, net = Accelerator(**{"config": {}} | options), mlp()
    if early:
        early(accelerator.run_dir)
    torch.manual_seed(seed)
    optimizer = SGD(net.parameters(), 0.1)
    schedulers = lr_scheduler.ExponentialLR(optimizer, gamma), lr_scheduler.LambdaLR(optimizer, lambda n: rule**n)
    accelerator.prepare(DataLoader(table(5, validation)))
    loader = DataLoader(data or table(400), 200, **loader or {})
    with a_launch():
        fit(accelerator, net, loader, optimizer, schedulers=schedulers, opening=die if killed else None)
    return accelerator.run_dir


def resumed(folder):
    return results(folder)["resumed_from_step"]


UNREAD = min(set(range(400)) - set(Readings(DataLoader(table(400)), SAMPLES).indices) - {*range(0, 400, 57)})


def with_one_value_changed(column):
    """In a sample that is not among those that are read."""
    data = table(400)
    data.tensors[column][UNREAD] = 1 - data.tensors[column][UNREAD]
    return data


class Lazy(torch.utils.data.Dataset):
    """A tenth of its labels follow `label`. Its last samples are among them, and the first that a sketch reads not."""

    def __init__(self, label=0, repeats=True):
        self.label, self.generator = str(label), None if repeats else np.random.default_rng()

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.full([6], self.generator.random() if self.generator else 0.5), int(self.label) * (index >= 360)


def flipping(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x, 1 - y


OTHERS = {
    "seed": ({}, {"seed": 1}),
    "feature": ({}, {"data": with_one_value_changed(0)}),
    "label": ({}, {"data": with_one_value_changed(1)}),
    "fold": tuple({"data": Subset(table(401), range(n, 400 + n))} for n in (0, 1)),
    "sampler": tuple({"loader": {"sampler": SubsetRandomSampler(range(n, 399 + n))}} for n in (0, 1)),
    "lazy": ({"data": Lazy()}, {"data": Lazy(1)}),
    "lazy with noise": ({"data": Lazy(repeats=False)}, {"data": Lazy(1, repeats=False)}),
    "collate": ({}, {"loader": {"collate_fn": flipping}}),
    "validation": ({}, {"validation": 1}),
    "scheduler": ({}, {"gamma": 0.5}),
    "lambda": ({}, {"rule": 0.5}),
    "model_key": tuple({"config": {"model_key": name}} for name in ("resnet18", "resnet50")),
    "pool_token": tuple({"config": {"pool_token": name}} for name in ("first", "last")),
    "a key that looks secret": tuple({"config": {"data_key": 4 * name}} for name in ("9f86d081", "884c7d65")),
    "and none": ({"config": {"data_key": 4 * "9f86d081"}}, {"config": {"data_key": None}}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_run_trains_anew_in_a_default_folder_and_stops_in_a_named_one(name):
    first, other = OTHERS[name]
    folder = trained(killed=True, **first)
    assert resumed(second := trained(**other)) == 0 and second != folder
    assert "a different run" in refusal(lambda: trained(run_dir=folder, **other))
    assert trained(**first) == folder and resumed(folder) == 4


def test_rounding_and_a_new_secret_make_no_other_run():
    inputs, labels = table(400).tensors
    folder = trained(TensorDataset(inputs.nextafter(torch.tensor(9.0)), labels), killed=True, config={"api_key": "a"})
    assert trained(config={"api_key": "b"}) == folder and resumed(folder) == 4


def test_a_finished_run_is_never_taken_for_a_command_that_names_no_folder(capsys):
    first = trained()
    assert (
        resumed(second := trained(allow_changed_model=True, overwrite=True)) == 0 and results(first) and first != second
    )
    assert f"{CONTINUE}={first}" in capsys.readouterr().out


def test_a_run_that_was_killed_before_its_first_checkpoint_keeps_its_folder():
    folder = trained(killed=True, save_every_epochs=9)
    assert not checkpoint_steps(folder) and trained() == folder


def test_a_start_opens_no_folder_of_another_config_and_no_backup(monkeypatch):
    others = [trained(killed=True, config={"lr": 1})]
    folder = trained(killed=True)
    others += [shutil.copytree(folder, f"{folder}{suffix}") for suffix in ("-20261229", "-2", ".bak")]
    Path(f"{str(folder)[:-6]}000000").symlink_to("gone")
    opened, plain_open = [], io.open
    monkeypatch.setattr(
        io, "open", lambda file, *rest, **more: opened.append(str(file)) or plain_open(file, *rest, **more)
    )
    assert trained() == folder and any(Path(each).is_relative_to(folder) for each in opened)
    assert not any(Path(each).is_relative_to(other) for each in opened for other in others)


def test_a_run_that_another_job_is_training_is_left_to_it(monkeypatch):
    monkeypatch.setattr(run_dir, "LOCK_PATIENCE_SECONDS", 0)
    folder = trained(killed=True)
    assert (other_job := Lock(folder / ".lock")).take(0)
    assert resumed(trained()) == 0 and checkpoint_steps(folder) == [2, 4]
    other_job.release()


def test_overwrite_replaces_only_a_different_run(capsys):
    trained(run_dir="run", overwrite=True)
    trained(run_dir="run", overwrite=True)
    assert "already finished" in capsys.readouterr().out
    trained(run_dir="run", overwrite=True, seed=1, killed=True)
    shutil.copy(trained(run_dir="other") / "results.json", "run")
    trained(run_dir="run", overwrite=True, seed=1)
    assert (results(Path("run"))["seed"], resumed(Path("run"))) == (1, 4)


def test_overwrite_asks_where_a_changed_key_may_be_a_secret(monkeypatch):
    trained(run_dir="run", killed=True, config={"key": 4 * "9f86d081"})
    again = lambda: trained(run_dir="run", overwrite=True, config={"key": 4 * "884c7d65"})  # noqa: E731
    assert "either a secret or a setting" in refusal(again)
    monkeypatch.setenv(CONTINUE, "run")
    assert resumed(again()) == 4


@pytest.mark.parametrize("save_every_epochs", [1, 9])
def test_a_folder_that_the_script_has_used_stops_another_run_and_keeps_its_files(save_every_epochs):
    def with_vocabulary(seed, **more):
        early = lambda folder: (folder / "vocab.txt").write_text(f"of seed {seed}")  # noqa: E731
        return trained(early=early, seed=seed, save_every_epochs=save_every_epochs, **more)

    folder = with_vocabulary(0, killed=True)
    assert f"{folder} holds a different run" in refusal(with_vocabulary, 1)
    assert (folder / "vocab.txt").read_text() == "of seed 0" and list(Path("runs").iterdir()) == [folder]
    assert with_vocabulary(0) == folder and resumed(folder) == (4 if save_every_epochs == 1 else 0)
    assert with_vocabulary(1) != folder and not (folder / ".early-files").exists()


def test_a_default_folder_follows_from_the_options_and_the_data():
    first = trained()
    shutil.rmtree("runs")
    assert trained() == first
    for other in {"seed": 1}, {"data": with_one_value_changed(1)}, {"config": {"lr": 1}}:
        shutil.rmtree("runs")
        assert trained(**other) != first


def test_a_deleted_run_hides_no_later_one():
    finished, unfinished = trained(), trained(killed=True)
    shutil.rmtree(finished)
    assert trained() == unfinished and resumed(unfinished) == 4


def test_a_folder_that_has_only_a_scripts_files_is_not_handed_to_another_run():
    (left := Accelerator(config={}).run_dir / "vocab.txt").write_text("of a launch that failed")
    assert trained(early=str) != left.parent


def test_the_variable_yields_to_no_named_folder_but_stops_at_a_finished_run(monkeypatch, capsys):
    trained(run_dir="old", killed=True)
    monkeypatch.setenv(CONTINUE, "old")
    assert resumed(trained(run_dir="new")) == 4 and f"as {CONTINUE} says, and not new" in capsys.readouterr().out
    monkeypatch.setenv(CONTINUE, "old")
    assert "the finished run in old, but the command names new" in refusal(lambda: trained(run_dir="new"))
    assert not Path("new").exists()


SETTINGS = {
    "c.json": ('{"noise": 0}', '{ "noise":\n0 }', '{"noise": 1}'),
    "c.yaml": ("noise: 0\npassword: a", "noise: 0  # mine\npassword: b", "noise: 1"),
    "c.toml": ("noise = 0", "noise=0 # mine", "noise = 1"),
    "c.ini": ("[a]\nnoise = 0", "; mine\n[a]\nnoise: 0", "[a]\nnoise = 1"),
}


def as_the_user(file, text):
    """Another process writes it."""
    subprocess.run(["tee", file], input=text.encode(), check=True, capture_output=True)


@pytest.mark.parametrize("file", SETTINGS)
def test_a_file_of_settings_counts_as_code(file):
    first, same, other = SETTINGS[file]
    config = {"overrides": [f"base={file}"]}
    as_the_user(file, first)
    folder = trained(config=config, killed=True, early=lambda _: as_the_user(file, other))
    assert f"{file} has been edited" in refusal(lambda: trained(config=config, run_dir=folder))
    assert resumed(trained(config=config)) == 0
    as_the_user(file, same)
    assert trained(config=config) == folder and resumed(folder) == 4


def test_a_file_that_the_script_writes_is_no_file_of_settings(monkeypatch, capsys):
    as_the_user("scores.json", "{}")
    for text in "[1]", "[2]":
        monkeypatch.setattr(settings_files, "written", set())  # as in a new process
        trained(config={"output": "scores.json"}, run_dir="run")
        Path("scores.json").write_text(text)
    assert "already finished" in capsys.readouterr().out


def sweep(kill_in=None, name=lambda _: None, scales=(1, 2, 3)):
    """Its runs differ in nothing that the accelerator sees. Returns where each began, and its weights."""
    outcomes = []
    with a_launch():
        for scale in scales:
            accelerator = Accelerator(run_dir=name(scale), config={})
            loss = lambda model, x, _, scale=scale: scale * model(x).square().mean()  # noqa: E731
            net = fit(accelerator, mlp(), loss=loss, opening=die if scale == kill_in else None)
            outcomes.append((resumed(accelerator.run_dir), net[0].weight.tolist()))
    return outcomes


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("name", [lambda _: None, lambda scale: f"named/{scale}"])
def test_each_run_of_a_launch_resumes_only_its_own(monkeypatch, name, continues):
    unbroken = [weights for _, weights in sweep(name=lambda scale: f"unbroken/{scale}")]
    sweep(2, name)
    (killed,) = (each.parent for each in Path().glob("*/*/run.json") if not each.with_name("results.json").exists())
    if continues:
        monkeypatch.setenv(CONTINUE, str(killed))
    assert sweep(name=name) == list(zip([0, 8, 0], unbroken))


SCRIPT = """
import argparse, itertools, os
from habits import fit, mlp
from common import Accelerator
import my_loss
parser = argparse.ArgumentParser()
parser.add_argument("--out")
parser.add_argument("--lr", default=1)
parser.add_argument("--go-on", dest="allow_changed_model", action="store_true")
args = parser.parse_args()
accelerator = Accelerator(run_dir=args.out, config=vars(args), allow_changed_model=args.allow_changed_model)
def opening(epoch, _):
    if epoch == 2 and os.environ.get("DIE"):
        raise InterruptedError
address = lambda token, sign: f"https://{token}@host/?sig={sign(1)}"
net = fit(accelerator, mlp(), loss=my_loss.loss, opening=opening)
"""
LOSS = "def loss(model, x, y):\n    return model(x).square().mean()\n"
EDITED_LOSS = LOSS.replace("square", "abs")


@pytest.fixture
def launch(monkeypatch, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def launch(script=SCRIPT, loss=LOSS, flags="", **environment):
        """Returns the newest folder."""
        (tmp_path / "elsewhere/my_loss.py").write_text(loss)
        (tmp_path / "project/mine.py").write_text(script)
        monkeypatch.setattr(sys, "argv", ["project/mine.py", *flags.split()])
        with pytest.MonkeyPatch.context() as patch, a_launch():
            for name, value in environment.items():
                patch.setenv(name, str(value))
            sys.modules.pop("my_loss", None)
            runpy.run_path("project/mine.py", run_name="__main__")
        return max(Path().glob("runs/*/run.json"), key=os.path.getmtime).parent

    yield launch
    sys.modules.pop("my_loss", None)


def test_comments_and_a_new_flag_are_no_edit(launch):
    folder = launch(DIE=1)
    script = SCRIPT.replace("args =", "parser.add_argument('--new', default=3)\nargs =") + "# a comment"
    assert launch(script, '"""Mine."""\n' + LOSS.replace("x, y", "x,\n y")) == folder and resumed(folder) == 8


@pytest.mark.parametrize("edit", [{"loss": EDITED_LOSS}, {"script": SCRIPT + "print(1)"}])
def test_after_an_edit_it_trains_anew_and_says_how_to_go_on(launch, edit, capsys):
    folder = launch(DIE=1)
    assert resumed(launch(**edit)) == 0
    (line,) = (each for each in capsys.readouterr().out.splitlines() if CONTINUE in each)
    assert "has been edited" in line and line.endswith(f"{CONTINUE}={folder}")
    assert launch(**edit, **{CONTINUE: folder}) == folder and resumed(folder) == 8


def test_allowing_an_edit_says_which_files_differ(launch, capsys):
    folder = launch(DIE=1)
    assert launch(loss=EDITED_LOSS, flags="--go-on") == folder and resumed(folder) == 8
    assert "my_loss.py has been edited" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--out runs/named"])
def test_a_typo_after_the_end_costs_no_training(launch, flags, capsys):
    with pytest.raises(NameError):
        launch(SCRIPT + "prnt(net[0].weight.sum())", flags=flags)
    (folder,) = Path("runs").iterdir()
    fixed = SCRIPT + "print(net[0].weight.sum())"
    if flags:
        message = refusal(lambda: launch(fixed, flags=flags))
        assert f"{CONTINUE}={folder}" in message and "--" not in message
    before = results(folder)
    assert launch(fixed, flags=flags, **{CONTINUE: folder}) == folder and results(folder) == before
    assert "already finished" in capsys.readouterr().out


def test_continuing_takes_no_other_run_and_no_folder_without_one(launch):
    folder = launch(DIE=1)
    assert "--lr is 2, but 1" in refusal(lambda: launch(flags="--lr 2", **{CONTINUE: folder}))
    assert "holds no run" in refusal(lambda: launch(**{CONTINUE: "runs/misspelt"}))
    assert list(Path("runs").iterdir()) == [folder]


def test_a_default_folder_can_be_named_later_where_the_config_is_the_command(launch):
    script = SCRIPT.replace("config=vars(args), ", "")
    folder = launch(script, DIE=1)
    assert resumed(launch(script, flags=f"--out {folder}")) == 8
