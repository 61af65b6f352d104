"""What test_pretended_gpus.py runs in each process group. A job's failure is noted, and the next one runs."""

import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import gpu_waits
import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from gpu_cases import CASES
from helpers import parse, predict, results, rewind, script, train, weight_gap
from pretend_cuda import pretend

from common import Accelerator

sys.path.append(str(Path(__file__).parents[1] / "generated"))
import loop  # noqa: E402

TINY = "--data synthetic --limit-train 13 --limit-eval 5 --global-batch-size 6 --batch-size 2 --epochs 2"
TINY += " --checkpoint-every-steps 1 --keep-checkpoints 9"
SMALLER = {
    "cifar100": "--image-size 32 --pretrained none --model resnet18",
    "cifar100 fast": "--image-size 16",
    "cifar100 speedrun": "--image-size 24",
    "cifar100 transfer": "--image-size 32 --pretrained none --model convnext_atto",
    "segmentation": "--image-size 64 --pretrained none --model resnet18",
    "segmentation reference": "--image-size 16",
    "segmentation transfer": "--image-size 32 --pretrained none --model test_vit",
}
COMPACT = f"{TINY} --model compact --image-size 16 --flip"


def the_pretence_itself(root):
    """Plain PyTorch and Accelerate, with nothing of ours."""
    import accelerate

    pretend()
    accelerator = accelerate.Accelerator()
    net = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    accelerator.backward(model(torch.ones(3, 2, device=accelerator.device)).sum())
    optimizer.step()
    assert net.weight.is_cuda and accelerator.gather(net.bias.detach()).is_cuda
    try:
        net.weight + torch.ones(2)
    except RuntimeError:
        return
    raise AssertionError("mixing devices no longer raises")


def on_gpus(name, folder, flags):
    outcome = train(name, folder, flags)
    assert (outcome["device"], outcome["world_size"]) == ("cuda", PartialState().num_processes)
    return outcome


def recipe_job(name, recipe):
    flags = f"--recipe {recipe} {TINY} {SMALLER.get(f'{name} {recipe}', SMALLER.get(name, ''))}"
    flags += " --limit-train 24 --global-batch-size 4 --epochs 1 --checkpoint-every-steps 9"

    def job(folder):
        assert not (waits := gpu_waits.in_all_steps(lambda: on_gpus(name, folder, flags))), waits

    return job


def resuming(folder, flags=COMPACT):
    on_gpus("cifar100", folder / "whole", flags)
    if PartialState().is_main_process:
        rewind(folder / "whole", folder / "resumed", 4)
    PartialState().wait_for_everyone()
    assert on_gpus("cifar100", folder / "resumed", flags)["resumed_from_step"] == 4
    assert weight_gap(folder / "whole", folder / "resumed") == 0


def in_precision(precision):
    def job(folder):
        with mock.patch.dict(os.environ, ACCELERATE_MIXED_PRECISION=precision):
            resuming(folder, f"{TINY} --model compact --image-size 8 --clip-grad 1")
        assert results(folder / "whole")["mixed_precision"] == precision

    return job


def template(folder):
    sys.path.append(str(Path(__file__).parents[2] / "scripts"))
    assert on_gpus(__import__("template"), folder, "--epochs 1 --global-batch-size 512")["scores"]["error"] < 0.5


def tools(folder):
    photos = folder.parents[1] / "photos"
    outcome = on_gpus("fashion_mnist", folder / "run", f"--epochs 2 --image-size 8 --data {photos}")
    flags = folder / "run", "--data", photos, "--split validation --output", folder / "scores"
    script("score").main(parse("score", *flags))
    if PartialState().is_main_process:
        assert json.loads((folder / "scores/scores.json").read_text()) == outcome["validation"]
        assert script("predict").DEVICE.type == "cuda"
        predict(folder / "run", photos, folder / "labels.csv")
        assert len((folder / "labels.csv").read_text().splitlines()) == 1 + 12


def exporting(folder):
    on_gpus("regression", folder / "run", TINY)
    if PartialState().is_main_process:
        script("export").main(parse("export", folder / "run", "--output", folder / "model.onnx"))


def generated_loop(seed):
    def job(folder):
        features = loop.Features.drawn(seed)
        held = loop.train(features, Accelerator(run_dir=folder, config={}, **features.arguments()))
        expected = loop.train(features, loop.Plain(features.accumulation))
        torch.testing.assert_close(held, expected, rtol=1e-4, atol=2e-5, check_device=False)

    return job


def counting_waits(folder):
    counts = gpu_waits.count(folder)
    assert counts == dict.fromkeys(counts, 0) | {"one gather_for_metrics": PartialState().num_processes - 1}, counts


def counting_bytes(folder):
    shares = gpu_waits.fetched_between_epochs(folder)
    assert max(shares.values()) < 0.25, shares  # a checkpoint passes about 80 kB, whatever the data


RECIPES = {
    "cifar100": "reference fast speedrun finetune transfer accurate",
    "fashion_mnist": "reference fast",
    "segmentation": "reference fast accurate transfer",
    "regression": "reference small-table table",
}
QUICK = CASES | {"waits": counting_waits, "bytes": counting_bytes, "generated loop": generated_loop(0)}
SLOW = {f"{name} {each}": recipe_job(name, each) for name, recipes in RECIPES.items() for each in recipes.split()}
SLOW |= {f"generated loop {seed}": generated_loop(seed) for seed in range(1, 6)}
SLOW |= {"template": template, "resuming": resuming, "predict and score": tools, "export": exporting}
SLOW |= {"fp16": in_precision("fp16"), "bf16": in_precision("bf16")}
SLOW |= {"sync-batchnorm": lambda folder: resuming(folder, f"{COMPACT} --sync-batchnorm")}
SLOW |= {"bitwise": lambda folder: resuming(folder, f"{COMPACT} --bitwise")}


def run_all(root, jobs):
    pretend()
    rank = Accelerator(config={}).process_index
    here = root / str(PartialState().num_processes)
    here.mkdir(exist_ok=True)
    for name, job in jobs.items():
        try:
            with mock.patch("common.accelerator.display.report.draw_report", return_value=b""):
                job(here / name.replace(" ", "-"))
            outcome = "ok"
        except BaseException:
            outcome = traceback.format_exc()
        (here / f"{name}-{rank}.txt").write_text(outcome)
        AcceleratorState._reset_state()  # the next job may want another precision
        torch.use_deterministic_algorithms(False)


def quick(root):
    run_all(root, QUICK)


def slow(root):
    run_all(root, SLOW)
