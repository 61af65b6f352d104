"""What test_process_counts.py launches: many short runs in one process group, since a launch is slow."""

import itertools
import json
import os
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import PartialState
from helpers import AUGMENTED, parse, refused, rewind, train

from common import Accelerator
from common.augment import preprocess
from common.data import Split, load_images
from common.metrics import ClassificationMetrics, RegressionMetrics, SegmentationMetrics
from common.optim import build_scheduler
from common.training import accelerator_arguments, evaluation_loader, loaders, run_length

SAVED = "--data synthetic --checkpoint-every-steps 1 --keep-checkpoints 99 --log-every 2 --limit-eval 13"
# 65 = 2 × 32 + 1: a batch that three processes cannot divide, then one sample for all of them.
ANY_SIZE = {
    "fashion_mnist": f"{SAVED} {AUGMENTED} --limit-train 65 --global-batch-size 32 --epochs 3 --lr 0.05 "
    "--class-balance 1",
    "regression": f"{SAVED} --limit-train 65 --global-batch-size 32 --epochs 3 --lr 0.05 --schedule linear",
    "segmentation": f"{SAVED} {AUGMENTED} --limit-train 17 --global-batch-size 8 --epochs 2 --image-size 24",
}
RESUMED = {name: f"{flags} --batch-size 3" for name, flags in ANY_SIZE.items()} | {
    "cifar100": f"{SAVED} {AUGMENTED} --recipe fast --image-size 16 --limit-train 25 --global-batch-size 12 "
    "--batch-size 3 --epochs 2 --checkpoint-every-steps 4"
}
RESUME_STEP = 4  # inside the second epoch
# Six passes a step, then a short step of four samples, in which some processes only stand in.
BATCHNORM = (
    "--data synthetic --model compact --image-size 16 --limit-train 76 --limit-eval 50 --epochs 1 "
    "--global-batch-size 24 --batch-size 4 --optimizer sgd --lr 0"
)
METRIC_SAMPLES = (101, 2)


def metric_case(samples):
    rng = np.random.default_rng(samples)
    masks = rng.integers(-1, 4, (samples, 5, 6)).astype(np.int16)
    return {
        "classes": (rng.normal(size=(samples, 7)).astype(np.float32), rng.integers(0, 7, samples)),
        "masks": (
            rng.normal(size=(samples, 5, 5, 6)).astype(np.float32) - 9 * np.eye(5, dtype=np.float32)[4, :, None, None],
            masks,
        ),
        "values": tuple(rng.normal(size=(2, samples)).astype(np.float32)),
    }


def start(name, folder, flags):
    args = parse(name, "--output-dir", folder, flags)
    return Accelerator(**accelerator_arguments(args)), args


def split_of(name, inputs, targets, **more):
    return Split(name, {"inputs": inputs, "targets": targets, **more}, np.arange(len(targets)))


def sharded_metrics(folder):
    """The inputs are the model's outputs, so the expected scores are known."""
    accelerator, _ = start("regression", folder, "--global-batch-size 8")
    spec, scores = {"classes": list("abcde"), "target": {"std": 3.0}}, {}
    kinds = {"classes": ClassificationMetrics, "masks": SegmentationMetrics, "values": RegressionMetrics}
    for samples, task in itertools.product(METRIC_SAMPLES, kinds):
        split = split_of("test", *metric_case(samples)[task])
        metrics = kinds[task](spec | {"classes": list("abcdefg")} if task == "classes" else spec)
        with mock.patch.object(Split, "cheap_batch", 1):  # several batches per process
            loader = accelerator.prepare(evaluation_loader(accelerator, split, None, 8))
        for outputs, targets, keys in loader:
            if task == "masks":
                per_image = metrics.measure(outputs, targets, outputs, split.full_masks(keys), outputs[:, 0])
                metrics.add_measured(*accelerator.gather_for_metrics(per_image))
            else:
                outputs, targets = accelerator.gather_for_metrics((outputs, targets))
                metrics.add(outputs, targets, *[outputs] * (task == "classes"))
        scores[f"{task}-{samples}"] = metrics.result()
    return scores


def observed_batches(folder):
    """Each sample that is fed: its step, learning rate, key, and a checksum of its augmented pixels."""
    accelerator, args = start("fashion_mnist", folder, ANY_SIZE["fashion_mnist"] + " --batch-size 5")
    loader, _ = loaders(accelerator, args, load_images(args, 1, 10), preprocess, with_keys=True)
    epochs, schedule_steps = run_length(args, loader)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), args.lr)
    scheduler = build_scheduler(optimizer, args, schedule_steps)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    seen = []
    for _ in accelerator.epochs(loader, epochs):
        for images, _, keys in loader:
            checksums = (images.flatten(1).double() * torch.arange(784)).sum(1)
            rate = optimizer.param_groups[0]["lr"]
            samples = zip(*(each.tolist() for each in accelerator.gather_for_metrics((keys, checksums))))
            seen += [[accelerator.updates, rate, *sample] for sample in samples if accelerator.is_main_process]
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
            scheduler.step()
    accelerator.end_training()
    return seen


def collectives_outside_ddp(folder):
    calls, originals = (
        [],
        {
            name: getattr(torch.distributed, name)
            for name in ("all_reduce", "broadcast", "all_gather", "all_gather_object", "broadcast_object_list")
        },
    )
    for name, original in originals.items():
        setattr(torch.distributed, name, lambda *a, original=original, **k: calls.append(1) or original(*a, **k))
    train("regression", folder, "--max-steps 600 --global-batch-size 6")
    vars(torch.distributed).update(originals)
    return len(calls)


def stop_during_evaluation(folder):
    """The last process alone gets a signal, in the second epoch's evaluation."""
    create, state = RegressionMetrics.__init__, PartialState()

    def create_and_signal(self, spec):
        create(self, spec)
        if state.is_last_process and (folder / "checkpoints/step-00000005").exists():
            os.kill(os.getpid(), signal.SIGUSR1)

    with mock.patch.object(RegressionMetrics, "__init__", create_and_signal), pytest.raises(SystemExit) as stop:
        train("regression", folder, RESUMED["regression"])
    return stop.value.code


def main(root):
    accelerator, _ = start("regression", root, "")
    size, rank = accelerator.num_processes, accelerator.process_index
    here = root / str(size)

    def rewound(source, name, step=RESUME_STEP):
        if rank == 0:
            rewind(source, here / name, step)
        accelerator.wait_for_everyone()
        return here / name

    for name, flags in ANY_SIZE.items():
        train(name, here / name, flags)
    for name, flags in RESUMED.items():
        train(name, here / f"{name}-accumulated", flags)
        train(name, rewound(here / f"{name}-accumulated", f"{name}-resumed"), flags)
    for name in ("fashion_mnist", "regression"):  # a relay: 2 → 3 → 1 processes, each from the last one's checkpoint
        flags = ANY_SIZE[name].replace("--global-batch-size 32", "--batch-size 16")
        source, step = {2: (None, 0), 3: (root / "2", 4), 1: (root / "3", 7)}[size]
        train(
            name, rewound(source / f"{name}-relay", f"{name}-relay", step) if source else here / f"{name}-relay", flags
        )
    # One step of SGD at rate 1 moves the weights by exactly the gradient.
    one_step = "--optimizer sgd --lr 1 --max-steps 1 --global-batch-size 3"
    train("segmentation", here / "gradient", "--data", root / "mostly-ignored", "--ignore-index 255", one_step)
    train("cifar100", here / "statistics", BATCHNORM)
    train(
        "cifar100",
        here / "batchnorm",
        "--data synthetic --model compact --image-size 16 --limit-eval 13",
        one_step,
        "--global-batch-size 24 --batch-size 4",
    )

    report = {
        "metrics": sharded_metrics(here / "metrics"),
        "seen": observed_batches(here / "seen"),
        "collectives": collectives_outside_ddp(here / "collectives"),
        "stop_status": stop_during_evaluation(here / "stopped"),
        "nan": refused("regression", here / "nan", "--lr 1000"),
        "truncated": refused("cifar100", here / "truncated", "--data", root / "truncated"),
        "options": refused("regression", here / "options", "--max-steps 1 --seed", rank),
    }
    train("regression", here / "stopped", RESUMED["regression"])
    (here / f"report-{rank}.json").write_text(json.dumps(report))
