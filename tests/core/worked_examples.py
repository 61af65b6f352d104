"""Runs the two examples of docs/own-script.md, as they stand there."""

import math
import os
import re

import torch.nn.functional as F
from habits import mlp, table
from helpers import ROOT
from torch.optim import SGD
from torch.utils.data import DataLoader

from common import Accelerator

SAMPLES, BATCH_SIZE = 49, 8  # seven batches, and the last has fewer samples than there are processes
ACCUMULATION = {"mean": 1, "steps": 3}


def parts():
    model = mlp()
    return model, SGD(model.parameters(), 0.1), DataLoader(table(SAMPLES), BATCH_SIZE)


def main(root):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-script.md").read_text(), re.DOTALL)
    for name, example in zip(ACCUMULATION, examples, strict=True):
        folder = root / f"{name}-{os.environ.get('WORLD_SIZE', 1)}"
        accelerator = Accelerator(run_dir=folder, config={}, gradient_accumulation_steps=ACCUMULATION[name])
        prepared = dict(zip(["model", "optimizer", "loader"], accelerator.prepare(*parts())))
        exec(example, {"accelerator": accelerator, "F": F, "math": math} | prepared)
        accelerator.end_training()
