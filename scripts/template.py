"""The start of a project of your own. Only the three marked lines differ from an ordinary Accelerate script."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from common import Accelerator  # CHANGED


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--global-batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def noisy_waves(count: int) -> TensorDataset:
    frequency, phase = torch.rand(2, count, 1, 1)
    clean = torch.sin((0.1 + 0.3 * frequency) * torch.arange(64) + 6.3 * phase)
    return TensorDataset(clean + 0.5 * torch.randn_like(clean), clean)


def main(args: argparse.Namespace) -> None:
    accelerator = Accelerator(run_dir=args.output_dir, config=vars(args), best="min:error")  # CHANGED
    torch.manual_seed(args.seed)
    train = DataLoader(noisy_waves(4096), args.global_batch_size, shuffle=True)
    validation = DataLoader(noisy_waves(512), args.global_batch_size)
    model = nn.Sequential(nn.Conv1d(1, 16, 9, padding=4), nn.ReLU(), nn.Conv1d(16, 1, 9, padding=4))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.epochs * len(train))
    model, optimizer, train, validation, scheduler = accelerator.prepare(model, optimizer, train, validation, scheduler)

    for _epoch in accelerator.epochs(train, args.epochs):  # CHANGED: it resumes
        model.train()
        for noisy, clean in train:
            accelerator.backward(F.mse_loss(model(noisy), clean))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        model.eval()
        errors = []
        with torch.no_grad():
            for noisy, clean in validation:
                errors.append(accelerator.gather_for_metrics((model(noisy) - clean).square().mean((1, 2))))
        accelerator.log({"error": torch.cat(errors).mean().item()})
    accelerator.end_training()


if __name__ == "__main__":
    main(parse_args())
