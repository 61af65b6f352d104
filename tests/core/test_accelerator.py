"""`common.Accelerator` on one process: its arguments, its folder and its seeds."""

import ast
import shutil
import subprocess
import sys

import accelerate
import pytest
import torch
import yaml
from habits import Noisy, fit, mlp, table
from helpers import ROOT, refusal, results, run, run_in_groups
from PIL import Image
from torch.utils.data import DataLoader

from common import Accelerator
from common.accelerator.batches.micro_batches import Splitter
from common.accelerator.batches.randomness import hashed

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"bitwise": True},
        {"micro_batch": 0},
        {"best": "accuracy"},
        {"fsdp_plugin": object()},
        {"dataloader_config": accelerate.DataLoaderConfiguration(dispatch_batches=True)},
    ],
)
def test_arguments_that_cannot_work_are_refused_by_name(arguments):
    name = next(iter(arguments)).replace("dataloader_config", "dispatch_batches")
    assert name in refusal(lambda: Accelerator(**arguments))


def test_a_config_file_names_the_folder_and_another_value_is_refused(tmp_path):
    config = yaml.safe_load("lr: 0.1\nmodel: {width: 8}") | {"activation": lambda: 0}
    fit(Accelerator(config=config), mlp())
    (folder,) = (tmp_path / "runs").iterdir()
    assert results(folder)["options"]["model"] == {"width": 8} and Image.open(folder / "report.png").width == 1400
    (folder / "results.json").unlink()
    fit(Accelerator(config=config | {"activation": lambda: 0}), mlp())
    assert list((tmp_path / "runs").iterdir()) == [folder]
    assert "lr is 0.2, but 0.1" in refusal(fit, Accelerator(run_dir=folder, config=config | {"lr": 0.2}), mlp())
    other_batch = DataLoader(table(25), 7)
    assert "global batch is 7, but 8" in refusal(fit, Accelerator(run_dir=folder, config=config), mlp(), other_batch)


def test_the_default_config_is_the_command_without_its_folder(monkeypatch, tmp_path):
    (tmp_path / "mine.py").touch()
    for name in "first", "moved":
        monkeypatch.setattr(sys, "argv", ["mine.py", "--lr=1", "--out", name])
        fit(Accelerator(run_dir=name), mlp())
        shutil.copytree("first", "moved", dirs_exist_ok=True)
    assert results(tmp_path / "moved")["options"] == {"arguments": ["--lr", "1", "--out"]}


def test_the_run_follows_the_seed_and_no_two_readings_share_random_numbers():
    def samples(seed):
        accelerator, net, seen = Accelerator(run_dir=str(next(folders)), config={}), mlp(), []
        torch.manual_seed(seed)
        first, second = (accelerator.prepare(DataLoader(Noisy(*table(1).tensors))) for _ in range(2))
        seen += [x for loader in (first, second, first) for x, _ in loader]
        fit(accelerator, net, first, loss=lambda model, x, y: seen.append(x) or model(x).mean())
        return [x.sum().item() for x in seen]

    folders = iter(range(1, 9))
    assert samples(1) == samples(1) and len({*samples(1), *samples(2)}) == 12


SCRIPT = """
import random, numpy, torch
from my_core import Accelerator
print("drew", torch.rand(1).item(), numpy.random.rand(), random.random())
accelerator, model = Accelerator(), torch.nn.Linear(1, 1)
loader = torch.utils.data.DataLoader(torch.ones(4, 1), 2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
for epoch in accelerator.epochs(loader, 1):
    for x in loader:
        accelerator.backward(model(x).mean())
        optimizer.step()
"""


def test_a_copy_of_the_core_stands_alone_seeds_a_script_that_does_not_and_misses_end_training(tmp_path):
    shutil.copytree(ROOT / "common/accelerator", "my_core")
    (tmp_path / "mine.py").write_text("import sys; sys.modules['common'] = None" + SCRIPT)
    output = run([sys.executable, "mine.py"], tmp_path / "log", status=1)
    assert f"drew {torch.rand(1, generator=torch.Generator().manual_seed(0)).item()} 0.5488" in output
    assert "end_training() was not called" in output and list(tmp_path.glob("runs/*/checkpoints/step-*"))


def test_no_micro_batch_is_empty_and_every_sample_weighs_one():
    rng = torch.Generator().manual_seed(0)
    for _ in range(500):
        count, batch, processes, limit, mode = (
            int(torch.randint(most, (), generator=rng)) + 1 for most in (20, 20, 14, 5, 3)
        )
        size, bitwise, synced = min(count, batch), mode == 1, mode == 2
        passes, _ = Splitter(processes, limit, batch, bitwise, True, synced).split(size)
        weights = sum(torch.tensor(each.offsets).bincount(minlength=size) * each.weight for each in passes)
        assert weights.tolist() == pytest.approx([1] * size) and min(len(each.offsets) for each in passes) > 1
        assert [offset for each in passes for offset in each.offsets[: each.unique]] == list(range(size))
        if synced:  # padding never shares its statistics with a real pass
            turns = (passes[first : first + processes] for first in range(0, len(passes), processes))
            assert all(len({each.weight > 0 for each in turn}) == 1 for turn in turns)
        if bitwise:
            alone, _ = Splitter(1, limit, batch, True, True).split(size)
            assert [each for each in passes if each.weight] == [each for each in alone if each.weight]


def test_the_template_is_short_and_loads_only_the_core():
    assert len((ROOT / "scripts/template.py").read_text().splitlines()) < 60
    code = "import sys, template; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT / "scripts").split()
    assert {name.split(".")[1] for name in loaded if name.startswith("common.")} == {"accelerator"}


def test_a_run_on_several_processes_imports_no_readers_library(tmp_path):
    run_in_groups("core/light_start", tmp_path, [2])
    assert (tmp_path / "imported.txt").read_text() == ""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_scripts_import_only_documented_names():
    manual = (ROOT / "docs/architecture.md").read_text()
    for script in (ROOT / "scripts").glob("*.py"):
        for name in (name for name in imports(script) if name.startswith("common")):
            assert f"`{name.split('.')[-1]}" in manual, (script.name, name)


def test_the_accelerator_stands_alone_and_is_used_through_its_exports():
    for file in (ROOT / "common").rglob("*.py"):
        ours = [name for name in imports(file) if name.startswith("common.")]
        if file.is_relative_to(ROOT / "common/accelerator"):
            assert not ours, file
        elif file != ROOT / "common/__init__.py":
            assert all(name.count(".") <= 2 for name in ours if name.startswith("common.accelerator")), file


def test_seed_keys_give_the_numbers_that_stored_runs_go_on_from():
    assert [hashed(key) for key in ((1, 2, 3), (2**64 - 1, 0), (0,))] == [
        529344067295497451,
        4358481687155754187,
        -8753497827991233192,
    ]
