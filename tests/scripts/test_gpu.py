"""Skipped without a GPU, but for `make gpu-check`, whose steps are run on the CPU."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
import torchvision
from helpers import ACCELERATE, CONFIGS, ROOT, results, rewind, run, script_file, train, weight_gap, words
from safetensors.torch import load_file

MLP = "--data synthetic --limit-train 129 --epochs 3 --flip --shift 0.1 --lr 0.05"


def with_gpus():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["GPUS_FOR_TESTS"]}
    return {name: value for name, value in environment.items() if (name, value) != ("CUDA_VISIBLE_DEVICES", "all")}


@functools.cache
def gpu_count():
    if not shutil.which("nvidia-smi"):
        return 0
    return int(
        subprocess.check_output(
            [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"], env=with_gpus()
        )
    )


def on_gpus(count, launcher, name, folder, flags):
    if gpu_count() < count:
        pytest.skip(f"needs {count} GPUs")
    config = CONFIGS / ("multi_gpu.yaml" if count > 1 else "single_gpu.yaml")
    command = words("launch --config_file", config, launcher, script_file(name), flags, "--output-dir", folder)
    run([*ACCELERATE, *command], folder.with_suffix(".log"), env=with_gpus())
    assert (results(folder)["device"], results(folder)["world_size"]) == ("cuda", count)
    return results(folder)


@pytest.mark.parametrize("count", [1, 2])
def test_gpus_give_the_cpus_weights_and_resume_its_checkpoint(tmp_path, count):
    on_gpus(count, "", "fashion_mnist", tmp_path / "gpu", MLP)
    train("fashion_mnist", tmp_path / "cpu", MLP)
    on_gpus(count, "", "fashion_mnist", rewind(tmp_path / "cpu", tmp_path / "moved", 3), MLP)
    assert (
        weight_gap(tmp_path / "gpu", tmp_path / "cpu") < 1e-3
        and weight_gap(tmp_path / "moved", tmp_path / "cpu") < 1e-3
    )


@pytest.mark.parametrize(
    "launcher",
    ["--mixed_precision fp16", "--mixed_precision bf16 --dynamo_backend inductor --dynamo_mode reduce-overhead"],
)
def test_mixed_precision_and_cuda_graphs_learn(tmp_path, launcher):
    flags = "--data synthetic --recipe fast --global-batch-size 256 --batch-size 128"  # two passes per update
    assert on_gpus(1, launcher, "cifar100", tmp_path / "run", flags)["test"]["accuracy"] > 0.9


def test_bitwise_gives_the_same_file_on_one_gpu_and_two(tmp_path):
    flags = "--data synthetic --recipe fast --bitwise --global-batch-size 50 --batch-size 20 --max-steps 9"
    for count in 2, 1:
        on_gpus(count, "", "cifar100", tmp_path / str(count), flags)
    assert weight_gap(tmp_path / "1", tmp_path / "2") == 0


def test_segmentation_learns(tmp_path):
    assert on_gpus(1, "--mixed_precision bf16", "segmentation", tmp_path / "run", "")["test"]["miou"] > 0.85


def test_sync_batchnorm_saves_torchvisions_names(tmp_path):
    on_gpus(
        2,
        "--mixed_precision bf16",
        "cifar100",
        tmp_path / "run",
        "--data synthetic --sync-batchnorm --limit-train 201 --epochs 1",
    )
    outcome = torchvision.models.resnet50(num_classes=100).load_state_dict(
        load_file(tmp_path / "run/model.safetensors")
    )
    assert not outcome.missing_keys


@pytest.mark.slow
def test_gpu_check_runs_its_steps_on_the_cpu_without_datasets(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['datasets'] = None")
    output = run(["make", "-C", ROOT, "gpu-check"], tmp_path / "log", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert output.count("  ok  ") == 7 and "NO GPU" in output
