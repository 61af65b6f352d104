"""Each script trains on two processes through `accelerate launch`, on a little generated data."""

import pytest
import torchvision
from helpers import ACCELERATE, CONFIGS, checkpoint_steps, logged, results, run, script_file, words
from PIL import Image
from safetensors.torch import load_file

SMOKE = {
    "cifar100": "--limit-train 9 --limit-eval 7 --batch-size 4 --epochs 1",
    "fashion_mnist": "--limit-train 640 --limit-eval 7 --epochs 2 --lr 0.1",
    "segmentation": "--limit-train 64 --limit-eval 7 --epochs 2 --image-size 32",
    "regression": "--model linear --limit-train 16 --limit-eval 7 --batch_size 32 --total_epochs 2",
}


def launch_command(name, *flags):
    return [*ACCELERATE, *words("launch --config_file", CONFIGS / "cpu.yaml", script_file(name), *flags)]


@pytest.mark.parametrize("name", SMOKE)
def test_each_script_trains_on_two_processes(name, tmp_path):
    folder = tmp_path / "run"
    command = launch_command(name, "--data synthetic --output-dir", folder, SMOKE[name])
    output = run(command, tmp_path / "log")
    assert "rank 0 of 2 on cpu" in output and "rank 1 of 2 on cpu" in output
    assert output.count("global batch") == 1 and "\r" not in output
    assert output.count("Warning") == output.count("have no training samples")  # nine samples cannot hold every class
    outcome, weights = results(folder), load_file(folder / "model.safetensors")
    assert (outcome["world_size"], outcome["data"], outcome["test"]["samples"]) == (2, "synthetic", 7)
    assert outcome["train_seconds"] > 0 and outcome["train_samples_per_second"] > 0 and outcome["versions"]["torch"]
    assert checkpoint_steps(folder)[-1] == outcome["steps"] == logged(folder)[-1]["step"]
    assert not any("module." in key for key in weights)
    assert Image.open(folder / "report.png").size == (1400, 1000)
    losses = [row["loss"] for row in logged(folder) if "split" not in row]
    if name == "cifar100":
        torchvision.models.resnet50(num_classes=100).load_state_dict(weights, strict=True)
        assert (outcome["steps"], outcome["validation"]["samples"]) == (2, 7)
    else:
        assert 0 < losses[-1] < losses[0]
    assert (
        outcome["global_batch_size"] == {"cifar100": 8, "fashion_mnist": 64, "segmentation": 16, "regression": 64}[name]
    )


def test_the_template_trains_on_two_processes(tmp_path):
    run(launch_command("template", "--epochs 2 --output-dir", tmp_path / "run"), tmp_path / "log")
    first, last = (row["error"] for row in logged(tmp_path / "run") if "error" in row)
    assert results(tmp_path / "run")["world_size"] == 2 and last < first
