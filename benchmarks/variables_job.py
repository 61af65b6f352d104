"""What an epoch and its checkpoint cost beside a large variable. Started by cost.py: FOLDER."""

import json
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from common import Accelerator
from common.data import Split

EPOCHS = 8
SIZES = 1, 10
KINDS = {  # at size 1
    "paths": "100,000 paths",
    "mapped": "a mapped Dataset of 100 MB",
    "split": "a split of 100 MB on the device",
    "history": "a history that grows by 2,000 rows an epoch",
}


class Samples(TensorDataset):
    beside: Any = None


def large_variable(kind: str, size: int, folder: Path, device: torch.device) -> Any:
    rows = np.zeros((25_000 * size, 1000), np.float32)
    if kind == "paths":
        return [Path(f"images/{number}.png") for number in range(100_000 * size)]
    if kind == "mapped":
        datasets.Dataset.from_dict({"x": rows}).save_to_disk(folder / "mapped")
        return datasets.load_from_disk(folder / "mapped")
    if kind == "split":
        split = Split("train", {"inputs": rows, "targets": rows[:, 0]}, np.arange(len(rows)))
        split.loader([[0]], device)  # copies it to a GPU
        return split
    return None


def epoch_seconds(kind: str, size: int, folder: Path) -> tuple[float, float]:
    """The median epoch, and what of it a plain pickle of the history would take."""
    accelerator = Accelerator(run_dir=folder / "run", config={})
    samples = Samples(torch.ones(16, 2))
    samples.beside = large_variable(kind, size, folder, accelerator.device)
    net = torch.nn.Linear(2, 1)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), DataLoader(samples, 4))
    history: list[dict[str, Any]] = []
    seconds: list[float] = accelerator.ignore([])
    writing: list[float] = accelerator.ignore([])
    for _ in accelerator.epochs(loader, EPOCHS):
        seconds.append(time.perf_counter())
        for (inputs,) in loader:
            accelerator.backward(model(inputs).mean())
            optimizer.step()
        if kind == "history":
            history += [{"step": step, "loss": step / 7, "split": "train"} for step in range(2000 * size)]
        started = time.perf_counter()
        (folder / "history.pickle").write_bytes(pickle.dumps(history))
        writing.append(time.perf_counter() - started)
    accelerator.end_training()
    return statistics.median(np.diff(seconds) - writing[:-1]), statistics.median(writing[:-1])


def main(root: Path) -> None:
    datasets.disable_progress_bars()
    figures = {}
    (root / "alone").mkdir(parents=True)
    figures["an epoch of 4 tiny steps and its checkpoint, s"] = alone = epoch_seconds("", 1, root / "alone")[0]
    for kind, description in KINDS.items():
        for size in SIZES:
            (folder := root / f"{kind}-{size}").mkdir()
            seconds, writing = epoch_seconds(kind, size, folder)
            figures[f"more beside {size} × {description}, s"] = seconds - alone
            if kind == "history":
                figures[f"pickling {size} × that history, s"] = writing
    (root / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
