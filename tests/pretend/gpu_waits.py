"""On simulated GPUs: how often the host waits in a step, and what it fetches between epochs."""

import importlib
import json
from unittest import mock

import torch
from gpu_cases import fit, prepared
from helpers import words
from pretend_devices import copied, waits
from torch import nn

from common.accelerator import observer
from common.accelerator.record.metrics_log import UNTIMED_STEPS

SHIPPED = "--data synthetic --limit-train 64 --limit-eval 4 --global-batch-size 8 --batch-size 2 --epochs 1"
IMAGES = f"{SHIPPED} --image-size 8 --flip --jitter 0.1 --class-balance 0.5 --clip-grad 1"
SCRIPTS = {
    "cifar100": f"{IMAGES} --model compact --flip-in-turn",
    "fashion_mnist": IMAGES,
    "segmentation": f"{IMAGES} --dice 1",
    "regression": f"{SHIPPED} --model ensemble",
}


def in_a_step(work):
    """The fewest from one update to the next, which leaves out the syncs that come every few seconds."""
    totals = []
    observer.observers.append(lambda event, **_: event == "update" and totals.append(waits.total()))
    try:
        work()
    finally:
        observer.observers.pop()
    return min(later - earlier for earlier, later in zip(totals, totals[1:]))


def in_all_steps(work):
    """By the line that waits, in one epoch. The ranks sync after each of the first steps, and then go by the clock."""
    counts = []
    observer.observers.append(lambda event, **_: event == "update" and counts.append(waits.copy()))
    try:
        with mock.patch("common.accelerator.processes.rank_sync.SECONDS_APART", 1e9):
            work()
    finally:
        observer.observers.pop()
    first, *_, last = counts[UNTIMED_STEPS:]
    return last - first


def count(folder):
    def script(name):
        module = importlib.import_module(f"common.scripts.{name}")
        return lambda: module.main(module.parse_args(words(SCRIPTS[name], "--output-dir", folder / name)))

    def gathering():
        accelerator, *rest = prepared(folder / "gather")
        fit(accelerator, *rest, after_backward=lambda x: accelerator.gather_for_metrics((x, {"sums": x.sum(1)})))

    normalised = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    works = {f"{name}.py": script(name) for name in SCRIPTS} | {
        "backward(count=)": lambda: fit(*prepared(folder / "count"), counted=True),
        "bitwise, with BatchNorm": lambda: fit(*prepared(folder / "bitwise", normalised, bitwise=True, micro_batch=3)),
        "one gather_for_metrics": gathering,
    }
    return {name: in_a_step(work) for name, work in works.items()}


def fetched_between_epochs(folder):
    """As a share of the data on the GPU. The model is tiny, and its checkpoint counts too."""

    def most_between_steps(work):
        totals = []
        observer.observers.append(lambda event, **_: event == "update" and totals.append(copied["host"]))
        try:
            work()
        finally:
            observer.observers.pop()
        return max(later - earlier for earlier, later in zip(totals, totals[1:]))

    def own_script():
        accelerator, net, *rest = prepared(folder / "own")
        net.features = torch.ones(10**6, device=accelerator.device)
        fit(accelerator, net, *rest)

    module = importlib.import_module("common.scripts.regression")
    flags = "--limit-train 8000 --limit-eval 4 --global-batch-size 500 --epochs 2 --output-dir"
    shipped = most_between_steps(lambda: module.main(module.parse_args(words(flags, folder / "shipped"))))
    return {
        "regression.py's split": shipped / (8000 * 21 * 4),
        "a tensor of one's own": most_between_steps(own_script) / 4e6,
    }


def main(root):
    from accelerate import PartialState
    from pretend_cuda import pretend

    pretend()
    counts = {"waits": count(root / "waits"), "fetched": fetched_between_epochs(root / "fetched")}
    if PartialState().is_main_process:
        (root / "waits.json").write_text(json.dumps(counts))
