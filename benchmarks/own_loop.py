"""A loop of one's own with what a resume can get wrong: a weighted sampler, workers, dropout, BatchNorm, an EMA, a
scheduler, and evaluation by steps. Started by faults.py."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from common import Accelerator

EPOCHS = 8


def main(args: argparse.Namespace) -> None:
    accelerator = Accelerator(run_dir=args.output_dir, micro_batch=20, bitwise=args.bitwise, save_every=10)
    torch.manual_seed(0)
    rows = torch.randn(4001, 8)
    samples = TensorDataset(rows, rows.sum(1, keepdim=True).sin())
    sampler = WeightedRandomSampler(rows[:, 0].abs().tolist(), len(rows), generator=torch.Generator().manual_seed(1))
    train, validation = DataLoader(samples, 64, sampler=sampler, num_workers=1), DataLoader(samples, 1000)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
    average = AveragedModel(model, use_buffers=True).eval()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * len(train))
    model, optimizer, train, validation, scheduler = accelerator.prepare(model, optimizer, train, validation, scheduler)
    accelerator.register_for_checkpointing(average)

    for _epoch in accelerator.epochs(train, EPOCHS, weights=average):
        for inputs, targets in train:
            accelerator.backward(F.mse_loss(model(inputs), targets))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.update_parameters(model)
            if accelerator.sync_gradients and accelerator.updates % 25 == 0:
                with torch.no_grad():
                    errors = [accelerator.gather_for_metrics((average(x) - y).square()) for x, y in validation]
                accelerator.log({"error": torch.cat(errors).mean().item()})
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir")
    parser.add_argument("--bitwise", action="store_true")
    main(parser.parse_args())
