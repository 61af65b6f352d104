"""A user's script whose variables shape its training. Its stored runs must go on, so do not edit its code."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from common import Accelerator

PASSWORD = "made-up"  # format 4 took its digest of the code with this hidden


def main():
    accelerator = Accelerator(save_every=3)
    torch.manual_seed(5)
    rows = torch.randn(37, 4)
    loader = DataLoader(TensorDataset(rows, rows.sum(1, keepdim=True)), 8, shuffle=True)
    model = nn.Linear(4, 1)
    average = copy.deepcopy(model)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05), loader)
    generator = np.random.default_rng(1)
    history = {"losses": [], "note": ""}
    for epoch in accelerator.epochs(loader, 3):
        for inputs, targets in loader:
            loss = F.mse_loss(model(inputs), targets) * (1 + generator.random()) / (1 + len(history["losses"]))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            history["losses"].append(loss.item())
            average.weight.data.lerp_(model.weight.data, 0.5)
        history["note"] += f"epoch {epoch} "
        accelerator.log({"average": average.weight.sum().item(), "note": history["note"]})
    accelerator.end_training()


if __name__ == "__main__":
    main()
