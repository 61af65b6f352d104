"""A user's script that draws from every random stream. Its stored runs must go on, so do not edit its code."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

from common import Accelerator


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.1 * torch.randn(4), target


def main():
    accelerator = Accelerator(bitwise=True, micro_batch=2, save_every=2, best="min:error")
    torch.manual_seed(3)
    rows = torch.randn(37, 4)
    samples = Noisy(rows, rows.sum(1, keepdim=True))
    train, validation = DataLoader(samples, 8, shuffle=True), DataLoader(samples, 16, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    average = AveragedModel(model, use_buffers=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=15)
    model, optimizer, train, validation, scheduler = accelerator.prepare(model, optimizer, train, validation, scheduler)
    for _ in accelerator.epochs(train, 3, weights=average):
        model.train()
        scale = 1 + 0.1 * torch.rand(()).item()
        for inputs, targets in train:
            accelerator.backward(scale * F.mse_loss(model(inputs), targets), count=(inputs[:, 0] > -9).sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.update_parameters(model)
        model.eval()
        with torch.no_grad():
            errors = [accelerator.gather_for_metrics((model(x) - y).square()) for x, y in validation]
        accelerator.log({"error": torch.cat(errors).mean().item()})
    accelerator.end_training()


if __name__ == "__main__":
    main()
