"""Predict a number from a table: generated rows, or your CSV, TSV or Parquet file.

accelerate launch scripts/regression.py
accelerate launch scripts/regression.py --recipe table --data houses.csv --target price --drop id
"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from common import options

# fmt: off
RECIPES: options.Recipes = {
    "reference": dict(
        model="mlp",
        optimizer="sgd", lr=1e-3,
        batch_size=8, epochs=5,
    ),
    "small-table": dict(
        model="linear",
        optimizer="adamw", lr=0.03, weight_decay=0.01, schedule="cosine",
        global_batch_size=32, epochs=100, checkpoint_period=20,
    ),
    "table": dict(
        model="ensemble", hidden=64, dates=True,
        optimizer="adamw", lr=0.01, weight_decay=0.5, schedule="linear", warmup=0.1,
        global_batch_size=256, epochs=30, score_period=5, checkpoint_period=100,
    ),
}
# fmt: on


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = options.Parser(__file__, __doc__, RECIPES, scores=["rmse", "mae", "r2", "loss"])
    parser.clipping_flag()
    parser.flag("--model", "mlp", "one hidden layer, none, or 8 networks", choices=["mlp", "linear", "ensemble"])
    parser.flag("--hidden", 5, "units in a hidden layer", type=options.COUNT)
    parser.table_flags()
    return parser.resolve(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn

from common import Accelerator
from common.data import Split, load_table
from common.metrics import RegressionMetrics
from common.optim import build_optimizer, learning_rate
from common.training import Plan, accelerator_arguments


def build_model(args: Namespace, spec: dict[str, Any]) -> nn.Module:
    if args.model == "mlp":
        return nn.Sequential(nn.Linear(spec["features"], args.hidden), nn.ReLU(), nn.Linear(args.hidden, 1))
    if args.model == "linear":
        return nn.Linear(spec["features"], 1)
    return Ensemble(spec["features"], args.hidden)


def main(args: Namespace) -> None:
    options.warn_of_idle(args, hidden="a hidden layer" if args.model == "linear" else None)
    accelerator = Accelerator(**accelerator_arguments(args, all_parameters_used=True))
    set_seed(args.seed)
    data = load_table(args)
    if args.recipe != "table" and data.source != "synthetic":
        accelerator.print("--recipe table is likely to score better on a table of your own.")
    if args.recipe == "table" and "epochs" not in args.given:
        args.epochs = epochs_for(len(data.train), data.spec["features"], args.epochs)

    model = build_model(args, data.spec)
    ensemble = model if isinstance(model, Ensemble) else None
    if ensemble:
        ensemble.place_pieces(data.train.some_inputs(2**18), len(data.train))
    optimizer = build_optimizer(model, args)
    plan = Plan(accelerator, args, data)
    model, optimizer, loader = accelerator.prepare(model, optimizer, plan.loader)

    for epoch in accelerator.epochs(loader, plan.epochs):  # goes on from a checkpoint, if there is one
        model.train()
        for features, targets, _ in loader:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(args, accelerator.updates, plan.schedule_steps)
            answers = model(features)  # an ensemble gives several
            loss = F.mse_loss(answers, targets[:, None].expand_as(answers))
            if ensemble:
                loss = loss + ensemble.penalty() / len(data.train)
            accelerator.backward(loss)
            if args.clip_grad:
                accelerator.clip_grad_norm_(model.parameters(), args.clip_grad)
            optimizer.step()
            optimizer.zero_grad()

        for split in plan.splits_to_score(epoch):
            evaluate(plan, split)
    accelerator.end_training()


def evaluate(run: Plan, split: Split) -> None:
    metrics = RegressionMetrics(run.data.spec)
    with run.evaluating(split, metrics) as (model, batches):
        for features, targets, _ in batches:
            metrics.add(model(features).squeeze(1), targets)


def epochs_for(rows: int, features: int, usual: int) -> int:
    """Enough for 80 steps of 256 rows, and if possible no more than 4,000, or fewer with many features."""
    steps = -(-rows // 256)
    return max(1, 80 // steps, min(usual, 4000 * 40 // max(40, features) // steps))


class Ensemble(nn.Module):
    """Networks that share most of their weights, on piecewise-linear embeddings (Gorishniy and others: TabM, 2025)."""

    def __init__(self, features: int, hidden: int, members: int = 8, pieces: int = 48, width: int = 4) -> None:
        super().__init__()
        self.starts, self.slopes, self.centres = (nn.Buffer(torch.zeros(features, pieces)) for _ in range(3))
        self.curves = nn.Parameter(torch.zeros(features, pieces, width))
        self.lines = nn.Parameter(torch.randn(features, width))
        # These two are flat, which spares them weight decay.
        self.gates = nn.Parameter(torch.full([features], 0.1))
        self.views = nn.Parameter(torch.randn(members * features).repeat_interleave(width))
        self.layers = nn.ModuleList(nn.Linear(inputs, hidden, bias=False) for inputs in (features * width, hidden))
        self.biases = nn.Parameter(torch.zeros(2, members, hidden))
        self.heads = nn.Parameter((2 * torch.rand(members, hidden) - 1) / hidden**0.5)
        self.offsets = nn.Parameter(torch.zeros(members))

    def place_pieces(self, rows: Tensor, total: int) -> None:
        """Between the quantiles of `rows`. A small table gets few, and the spare ones have no width."""
        used = min(self.starts.shape[1], max(2, round(total**0.5 / 3)))
        levels = (torch.arange(self.starts.shape[1] + 1) / used).clamp(max=1)
        edges = rows.sort(0).values[(levels * (len(rows) - 1)).round().long()].T
        self.starts.copy_(edges[:, :-1])
        self.slopes.copy_(torch.where(edges.diff() > 1e-12, 1 / edges.diff(), 0))
        self.centres.copy_(self.pieces(rows).mean(0))

    def pieces(self, rows: Tensor) -> Tensor:
        return ((rows[..., None] - self.starts) * self.slopes).clamp(0, 1) - self.centres

    def penalty(self) -> Tensor:
        """Closes the gates of columns that tell nothing."""
        return 20 * self.gates.abs().sum()

    def forward(self, rows: Tensor) -> Tensor:
        """Each member's answer in training, and otherwise their mean."""
        tamed = rows * (1 + (rows / 3) ** 2).rsqrt()  # no outlier lies beyond 3
        embedded = 0.6 * torch.einsum("nfp,fpw->nfw", self.pieces(rows), self.curves) + tamed[..., None] * self.lines
        hidden = (10 * self.gates[:, None] * embedded).flatten(1)[:, None] * self.views.view(len(self.heads), -1)
        for index, layer in enumerate(self.layers):
            hidden = F.relu(layer(hidden) + self.biases[index])
        answers = (hidden * self.heads).sum(2) + self.offsets
        return answers if self.training else answers.mean(1, keepdim=True)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
