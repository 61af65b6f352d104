"""Runs the examples of docs/own-script.md, as they stand there."""

import itertools
import math
import os
import re
from collections import OrderedDict
from unittest import mock

import torch
import torch.nn.functional as F
from habits import a_launch, mlp, table
from helpers import ROOT
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader

from common import Accelerator

SAMPLES, BATCH_SIZE = 49, 8  # seven batches, and the last has fewer samples than there are processes
STAGE_SAMPLES = 200  # seven batches
ACCUMULATION = {"mean": 1, "steps": 3}


def parts():
    model = mlp()
    return model, SGD(model.parameters(), 0.1), DataLoader(table(SAMPLES), BATCH_SIZE)


def main(root):
    *examples, two_stages = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-script.md").read_text(), re.DOTALL)
    for name, example in zip(ACCUMULATION, examples, strict=True):
        folder = root / f"{name}-{os.environ.get('WORLD_SIZE', 1)}"
        accelerator = Accelerator(run_dir=folder, config={}, gradient_accumulation_steps=ACCUMULATION[name])
        prepared = dict(zip(["model", "optimizer", "loader"], accelerator.prepare(*parts())))
        exec(example, {"accelerator": accelerator, "F": F, "math": math} | prepared)
        accelerator.end_training()

    os.chdir(root)
    for name, dies_at in ("whole", None), ("resumed", 30), ("resumed", None), ("resumed", None):
        text = two_stages.replace("runs/mine", f"{name}-{os.environ.get('WORLD_SIZE', 1)}")
        with a_launch(), mock.patch.object(F, "cross_entropy", dying(dies_at)):
            exec(text, {"Accelerator": Accelerator, "DataLoader": DataLoader, "F": F, "torch": torch} | stage_parts())


def stage_parts():
    body, tanh, head = mlp()
    model = nn.Sequential(OrderedDict(body=body, tanh=tanh, head=head))
    return {"model": model, "dataset": table(STAGE_SAMPLES)}


def dying(call):
    calls, cross_entropy = itertools.count(1), F.cross_entropy

    def loss(*arguments):
        if next(calls) == call:
            raise InterruptedError
        return cross_entropy(*arguments)

    return loss
