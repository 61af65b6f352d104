"""python flawed.py FAULT: an ordinary script with one flaw, for verify.py to find."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from common import Accelerator

fault = sys.argv[1]


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.points = torch.randn(64, 6)
        self.generator = np.random.default_rng(0) if fault == "generator" else np.random

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index], self.points[index] + torch.tensor(self.generator.normal(size=6)).float()


bitwise = fault in ("none", "early_draw")
accelerator = Accelerator(run_dir="real-run", **{"bitwise": True, "micro_batch": 4} if bitwise else {})
model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3 * (bitwise or fault == "dropout")), nn.Linear(16, 6))
loader = torch.utils.data.DataLoader(Pairs(), 16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
count = 0
for _ in accelerator.epochs(loader, 3):
    for x, y in loader:
        count += 1
        if fault == "early_draw" and accelerator.is_main_process:
            torch.randint(64, (8,))
        if fault == "contrastive":
            loss = F.cross_entropy(model(x) @ y.T, torch.arange(len(x)))
        else:
            loss = F.mse_loss(model(x), y, reduction="sum" if fault == "sum" else "mean")
        accelerator.backward(loss + (count / 9 * model(x).square().mean() if fault == "counter" else 0))
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
