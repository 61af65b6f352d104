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
    "reference": dict(model="mlp", optimizer="sgd", lr=1e-3, batch_size=8, epochs=5),
    "small-table": dict(model="linear", optimizer="adamw", lr=0.03, weight_decay=0.01, schedule="cosine",
                        global_batch_size=32, epochs=100, checkpoint_period=20),
}
# fmt: on


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = options.Parser(__file__, __doc__, RECIPES)
    parser.flag("--clip-grad", None, "the largest gradient norm", type=options.AMOUNT, topic="optimisation", later=True)
    parser.flag("--model", "mlp", "one hidden layer, none, or 8 networks", choices=["mlp", "linear", "ensemble"])
    parser.flag("--hidden", 5, "units in a hidden layer", type=options.COUNT)
    parser.table_flags()
    return parser.resolve(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

from common import launch
from common.data import Split, load_table
from common.metrics import RegressionMetrics
from common.optim import build_optimizer
from common.run import Run


def build_model(args: Namespace, spec: dict[str, Any]) -> nn.Module:
    if args.model == "linear":
        return nn.Linear(spec["features"], 1)
    return nn.Sequential(nn.Linear(spec["features"], args.hidden), nn.ReLU(), nn.Linear(args.hidden, 1))


def evaluate(run: Run, split: Split) -> None:
    metrics = RegressionMetrics(run.data.spec)
    with run.evaluating(split, metrics) as (model, batches):
        for features, targets, _ in batches:
            metrics.add(model(features).squeeze(1), targets)


def main(args: Namespace) -> None:
    accelerator = Accelerator(**launch.settings(args, all_parameters_used=True))
    launch.start(accelerator, args)
    data = load_table(args)
    if args.recipe == "reference" and data.source != "synthetic" and len(data.train) < 10_000:
        accelerator.print("The reference recipe is made for 20,000 rows. For this table, try --recipe small-table.")

    with Run(accelerator, args, data) as run:  # continues from a checkpoint, if there is one
        model = build_model(args, data.spec)
        optimizer = build_optimizer(model, args)
        model, optimizer, train_loader = accelerator.prepare(model, optimizer, run.train_loader())

        for _epoch in run.epochs(model, optimizer):
            for (features, targets, _), share in run.batches(train_loader):
                with accelerator.accumulate(model):
                    loss = F.mse_loss(model(features).squeeze(1), targets, reduction="sum") * share
                    accelerator.backward(loss)
                    if args.clip_grad and accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), args.clip_grad)
                    optimizer.step()
                    optimizer.zero_grad()
                run.end_batch(loss)  # logs, saves when due, stops if asked to
            for split in run.splits_to_score():
                evaluate(run, split)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
