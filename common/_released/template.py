"""The template for `Run`, which `common.scripts.template` still names. New projects copy scripts/template.py."""

import sys
from argparse import Namespace

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import Dataset

from common import launch, options
from common.data import Data
from common.metrics import Means
from common.run import Run

RECIPES: options.Recipes = {"reference": dict(lr=0.01, global_batch_size=64, epochs=5)}


class NoisyWaves(Dataset):
    def __init__(self, count: int, noise: float, seed: int) -> None:
        frequency, phase = torch.rand(2, count, 1, 1, generator=torch.Generator().manual_seed(seed))
        self.waves = torch.sin((0.1 + 0.3 * frequency) * torch.arange(64) + 6.3 * phase)
        self.noise = noise

    def __len__(self) -> int:
        return len(self.waves)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        clean = self.waves[index]  # the run seeds torch, NumPy and `random` for each sample and epoch
        return {"clean": clean, "noisy": clean + self.noise * torch.randn_like(clean)}


def build_model() -> nn.Module:
    hidden = [layer for inputs in (1, 16) for layer in (nn.Conv1d(inputs, 16, 9, padding=4), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Conv1d(16, 1, 9, padding=4))


def losses(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """One value per sample."""
    restored = model(batch["noisy"])
    return (restored - batch["clean"]).square().mean((1, 2)), 0.1 * restored.diff(2).square().mean((1, 2))


def parse_args(argv: list[str]) -> Namespace:
    parser = options.Parser(__file__, __doc__, RECIPES)
    parser.add_argument("--noise", type=float, default=0.5, help="its deviation")
    return parser.resolve(argv)


def main(args: Namespace) -> None:
    """Keep the lines marked KEEP: each carries a guarantee."""
    accelerator = Accelerator(**launch.settings(args))  # KEEP: one real group of processes
    launch.start(accelerator, args)  # KEEP: checks the launch, and sets the seed
    train = NoisyWaves(4096, args.noise, seed=0)
    validation = NoisyWaves(512, args.noise, seed=1)
    data = Data.from_datasets(args, train=train, validation=validation)

    with Run(accelerator, args, data) as run:
        model = build_model()
        optimizer = torch.optim.AdamW(model.parameters(), args.lr)
        scheduler = OneCycleLR(optimizer, args.lr, total_steps=run.schedule_steps)
        ema = AveragedModel(model, accelerator.device, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        # KEEP: only what is prepared or registered survives a kill.
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, run.train_loader(), scheduler)
        accelerator.register_for_checkpointing(ema)

        for _epoch in run.epochs(model, optimizer, weights=ema):  # KEEP: resumes
            for batch, share in run.batches(loader):  # KEEP: the same steps on any number of processes
                with accelerator.accumulate(model):
                    fit, roughness = (each.sum() * share for each in losses(model, batch))  # KEEP: a sum, times share
                    accelerator.backward(fit + roughness)
                    if accelerator.sync_gradients:  # the update's last forward pass
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    ema.update_parameters(model)
                run.end_batch(fit + roughness, fit=fit)  # KEEP: logs, saves and stops
            for split in run.splits_to_score():
                metrics = Means(lowest="fit")
                with run.evaluating(split, metrics) as (network, batches):  # KEEP: each sample counts once
                    for batch in batches:
                        fit, roughness = losses(network, batch)
                        metrics.add(loss=fit + roughness, fit=fit)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
