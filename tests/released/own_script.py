"""A script of one's own with everything awkward in it: ragged dict batches, three kinds of randomness, tied, unused
and sometimes used parameters, BatchNorm, dropout, two rates, two schedulers, an EMA, and code around the batch loop."""

import random
import sys

import numpy as np
import torch
from accelerate import Accelerator
from common.run import Run
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import AveragedModel

from common import launch, options
from common.data import Data
from common.metrics import Means

RECIPES = {
    "reference": dict(global_batch_size=12, epochs=3, log_every=1, keep_checkpoints=99, checkpoint_every_steps=1)
}
seen = []  # one entry for each time that the loop body ran in this process


class Words(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        noise = torch.rand(()).item() + np.random.rand() + random.random()
        return {"tokens": (torch.arange(2 + index % 4) + index) % 9 + 1, "noise": noise, "label": index % 9 + 1}


def pad(samples):
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        "tokens": pad_sequence(columns["tokens"], batch_first=True),
        "noise": torch.tensor(columns["noise"]),
        "label": torch.tensor(columns["label"]),
        "names": [f"word {label}" for label in columns["label"]],
    }


class Model(nn.Module):
    def __init__(self, per_batch):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.head.weight = self.embedding.weight
        self.body = nn.Sequential(nn.Linear(8, 8, bias=False), *([nn.BatchNorm1d(8), nn.Dropout(0.2)] * per_batch))
        self.unused, self.rare = nn.Linear(2, 2), nn.Parameter(torch.ones(8))

    def forward(self, batch):
        features = (self.embedding(batch["tokens"]) * (batch["tokens"] > 0)[..., None]).sum(1) + batch["noise"][:, None]
        if (batch["label"] == 1).any():
            features = features + self.rare * (batch["label"] == 1)[:, None]
        logits = self.head(self.body(features))
        return nn.functional.cross_entropy(logits, batch["label"], reduction="none"), 0.01 * logits.square().mean(1)


class Tally:
    def __init__(self):
        self.counts = {"opened": 0, "updates": 0, "closed": np.float64(0), "draws": 0.0}

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


def parse_args(argv):
    parser = options.Parser(__file__, __doc__, RECIPES)
    parser.add_argument("--per-batch", action="store_true", help="BatchNorm and dropout")
    parser.add_argument("--drawn", action="store_true", help="a loader of its own, with a weighted sampler")
    return parser.resolve(argv)


def main(args):
    accelerator = Accelerator(**launch.settings(args))
    launch.start(accelerator, args)
    data = Data.from_datasets(args, train=Words(38), validation=Words(7), collate_fn=pad)

    with Run(accelerator, args, data) as run:
        model, tally = Model(args.per_batch), Tally()
        rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("body")]
        optimizer = torch.optim.AdamW([{"params": model.body.parameters()}, {"params": rest}], weight_decay=0.1)
        scheduler = OneCycleLR(optimizer, [3e-4, 3e-2], total_steps=run.schedule_steps)
        ema = AveragedModel(model, accelerator.device)
        loader = run.train_loader()
        if args.drawn:
            sampler = torch.utils.data.WeightedRandomSampler(torch.arange(1.0, 39), 38)
            loader = torch.utils.data.DataLoader(Words(38), 12, sampler=sampler, collate_fn=pad)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        accelerator.register_for_checkpointing(ema, tally)

        for _epoch in run.epochs(model, optimizer, weights=ema):
            tally.counts["opened"] += 1
            for batch, share in run.batches(loader):
                seen.append([len(batch["label"]), *(group["lr"] for group in optimizer.param_groups)])
                with accelerator.accumulate(model):
                    fit, penalty = (losses.sum() * share for losses in model(batch))
                    accelerator.backward(fit + penalty)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                run.end_batch(fit + penalty, penalty=penalty)
                if accelerator.sync_gradients:
                    ema.update_parameters(model)
                    tally.counts["updates"] += 1
            tally.counts["closed"] += 1
            tally.counts["draws"] += random.random()
            for split in run.splits_to_score():
                metrics = Means()
                with run.evaluating(split, metrics) as (network, batches):
                    for batch in batches:
                        fit, penalty = network(batch)
                        tallied = {name: torch.full_like(fit, count) for name, count in tally.counts.items()}
                        metrics.add(loss=fit + penalty, fit=fit, **tallied)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
