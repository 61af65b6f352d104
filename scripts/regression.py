"""Predict a number from a table: generated rows, or your CSV, TSV or Parquet file.

accelerate launch scripts/regression.py
accelerate launch scripts/regression.py --data houses.csv --target price --drop id
"""

import math
import sys
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from common import options

# fmt: off
RECIPES: options.Recipes = {
    "reference": dict(
        model="mlp",
        optimizer="sgd", lr=1e-3,
        global_batch_size=16, batch_size=8, epochs=5,
    ),
    "small-table": dict(
        model="linear",
        optimizer="adamw", lr=0.03, weight_decay=0.01, schedule="cosine",
        global_batch_size=32, epochs=100, checkpoint_period=20,
    ),
    "table": dict(
        model="ensemble", hidden=64, log_scale=True,
        optimizer="adamw", lr=0.01, weight_decay=0.5, schedule="linear", warmup=0.1,
        global_batch_size=256, epochs=30, score_period=5, checkpoint_period=100,
    ),
}
# fmt: on


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = options.Parser(__file__, __doc__, RECIPES, ["rmse", "mae", "r2", "loss"], for_own_data=["table"])
    parser.clipping_flag()
    parser.flag("--model", "mlp", "one hidden layer, none, or 8 networks", choices=["mlp", "linear", "ensemble"])
    parser.flag("--hidden", 5, "units in a hidden layer", type=options.COUNT)
    parser.flag("--gate-penalty", 20.0, "how hard the ensemble shuts columns out", type=options.AMOUNT)
    parser.flag("--pretrained", None, "a run of this script to train further", metavar="RUN")
    parser.flag("--log-scale", False, "learn a skewed target's logarithm", action=BooleanOptionalAction)
    parser.table_flags()
    return parser.resolve(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import Accelerator, pretrained, training
from common.data import Data, load_table, on_line
from common.metrics import RegressionMetrics, as_learnt
from common.optim import build_optimizer, build_scheduler
from common.tools import as_saved


def build_model(args: Namespace, spec: dict[str, Any]) -> nn.Module:
    model: nn.Module
    if args.model == "mlp":
        model = nn.Sequential(nn.Linear(spec["features"], args.hidden), nn.ReLU(), nn.Linear(args.hidden, 1))
    elif args.model == "linear":
        model = nn.Linear(spec["features"], 1)
    else:
        model = Ensemble(spec["features"], args.hidden)
    model = on_line(model, spec)  # for rows in the order of time
    if "log" in spec["target"]:
        model = LogScale(model, **spec["target"]["log"], adds_up="adds_up" in spec["target"])
    return model


def criterion(predictions: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """In training and in evaluation. An ensemble gives several predictions for each row."""
    return F.mse_loss(predictions, targets[:, None].expand_as(predictions), reduction=reduction)


def main(args: Namespace) -> None:
    warn_of_idle_flags(args)
    accelerator = Accelerator(**training.accelerator_arguments(args, all_parameters_used=True, best="min:rmse"))
    set_seed(args.seed)
    weights = pretrained.fetch(args)  # also sets the model and the columns that go with them

    data = load_table(args)
    spec = data.spec  # the columns, and how they and the target are scaled
    adapt_recipe(args, data)
    train_loader, eval_loaders = training.loaders(accelerator, args, data)
    trained_rows = training.evaluation_loader(accelerator, data.train, args.batch_size, args.global_batch_size)

    model = build_model(args, spec)
    ensemble = ensemble_in(model)
    fit_to_rows(model, data)
    if isinstance(weights, pretrained.Run):
        weights.load_into(model, spec, partial(build_model, args))
    optimizer = build_optimizer(model, args)
    epochs, schedule_steps = training.run_length(args, train_loader)
    scheduler = build_scheduler(optimizer, args, schedule_steps)
    training.describe_run(accelerator, args, schedule_steps, data)

    model, optimizer, scheduler, train_loader = accelerator.prepare(model, optimizer, scheduler, train_loader)
    eval_loaders = {split: accelerator.prepare(loader) for split, loader in eval_loaders.items()}
    trained_rows = accelerator.prepare(trained_rows)
    scoring = training.Scoring(eval_loaders, args.score_period)

    for epoch in accelerator.epochs(train_loader, epochs, max_updates=args.max_steps):  # resumes from a checkpoint
        model.train()
        for features, targets in train_loader:
            loss = criterion(model(features), as_learnt(targets, spec))
            if ensemble:
                loss = loss + args.gate_penalty * ensemble.openness() / len(data.train)
            accelerator.backward(loss)
            if args.clip_grad:
                accelerator.clip_grad_norm_(model.parameters(), args.clip_grad)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        for split, loader in scoring.after_epoch(epoch):
            match_total(accelerator, model, trained_rows, spec)
            accelerator.log(evaluate(accelerator, model, loader, spec), split=split)

    match_total(accelerator, model, trained_rows, spec)
    for split, loader in scoring.at_end():
        accelerator.log(evaluate(accelerator, model, loader, spec), split=split)
    training.explain(accelerator, model, args, data)  # which columns matter
    accelerator.end_training()


def evaluate(accelerator: Accelerator, model: nn.Module, loader: DataLoader, spec: dict[str, Any]) -> dict[str, Any]:
    metrics = RegressionMetrics(spec)
    model = accelerator.unwrap_model(model, keep_torch_compile=False)
    with as_saved([model]):  # in evaluation mode and float32, without gradients
        for features, targets in loader:
            predictions, targets = accelerator.gather_for_metrics((model(features), targets))
            losses = criterion(
                as_learnt(predictions.double(), spec), as_learnt(targets.double(), spec), reduction="none"
            )
            metrics.add(predictions.squeeze(1), targets, losses.squeeze(1))
    return metrics.result()


def warn_of_idle_flags(args: Namespace) -> None:
    options.warn_of_idle(
        args,
        hidden="a hidden layer" if args.model == "linear" else None,
        gate_penalty=None if args.model == "ensemble" else "--model ensemble",
    )


# The rest is for tables of your own: the rules of the table recipe, and its model.

FEW_ROWS = 500


def adapt_recipe(args: Namespace, data: Data) -> None:
    if args.recipe == "table" and "epochs" not in args.given:
        options.adapt(args, {"epochs": epochs_for(len(data.train), data.spec["features"], args.epochs)})
        options.adapt(args, {"score_period": max(args.score_period, args.epochs // 6)})
    if args.model == "ensemble" and len(data.train) < FEW_ROWS and "order" not in data.spec:  # or it learns the noise
        unexplained = data.line.spread.item() ** 2
        options.adapt(args, {"gate_penalty": round(20 * max(1, 6 * unexplained))})


def epochs_for(rows: int, features: int, usual: int) -> int:
    """Enough for 240 steps of 256 rows, and if possible no more than 4,000, or fewer with many features."""
    steps_per_epoch = math.ceil(rows / 256)
    most_steps = 4000 * 40 // max(40, features)
    return max(math.ceil(240 / steps_per_epoch), min(usual, most_steps // steps_per_epoch))


def fit_to_rows(model: nn.Module, data: Data) -> None:
    """The parts that no step trains."""
    rows = data.train.some_inputs(2**18)
    if "order" in data.spec:
        model.weights, model.offset, model.spread = data.line
        rows = model.for_network(rows)  # type: ignore[operator]
    if ensemble := ensemble_in(model):
        ensemble.place_pieces(rows, len(data.train))


def ensemble_in(model: nn.Module) -> "Ensemble | None":
    return next((each for each in model.modules() if isinstance(each, Ensemble)), None)


def match_total(accelerator: Accelerator, model: nn.Module, loader: DataLoader, spec: dict[str, Any]) -> None:
    """The mean of a logarithm gives too little. One factor makes the training rows' predictions add up."""
    if "adds_up" not in spec["target"]:
        return
    model = accelerator.unwrap_model(model, keep_torch_compile=False)
    factor = model.get_buffer("factor").fill_(1)
    with as_saved([model]):
        pairs = [accelerator.gather_for_metrics((targets, model(features)[:, 0])) for features, targets, _ in loader]
    true, predicted = (torch.cat(each).double().sum() for each in zip(*pairs))
    factor.copy_(true / predicted)


class LogScale(nn.Module):
    """For a skewed target: it gives the standardised logarithm in training, and otherwise the scaled target."""

    def __init__(self, model: nn.Module, mean: float, std: float, adds_up: bool) -> None:
        super().__init__()
        self.model = model
        self.mean = mean
        self.std = std
        self.factor = nn.Buffer(torch.ones(()), persistent=adds_up)

    def forward(self, rows: Tensor) -> Tensor:
        answers = self.model(rows)
        return answers if self.training else self.factor * (answers.clamp(-8, 8) * self.std + self.mean).exp()


class Ensemble(nn.Module):
    """Networks that share most of their weights, on piecewise-linear embeddings (Gorishniy and others: TabM, 2025)."""

    def __init__(self, features: int, hidden: int, members: int = 8, pieces: int = 48, width: int = 4) -> None:
        super().__init__()
        self.starts = nn.Buffer(torch.zeros(features, pieces))
        self.slopes = nn.Buffer(torch.zeros(features, pieces))
        self.centres = nn.Buffer(torch.zeros(features, pieces))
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

    def openness(self) -> Tensor:
        """A penalty on it closes the gates of columns that tell nothing."""
        return self.gates.abs().sum()

    def forward(self, rows: Tensor) -> Tensor:
        """Each member's answer in training, and otherwise their mean."""
        tamed = rows * (1 + (rows / 3) ** 2).rsqrt()  # no outlier lies beyond 3
        embedded = 0.6 * torch.einsum("nfp,fpw->nfw", self.pieces(rows), self.curves) + tamed[..., None] * self.lines
        gated = (10 * self.gates[:, None] * embedded).flatten(1)
        hidden = gated[:, None] * self.views.view(len(self.heads), -1)  # one view for each member
        for index, layer in enumerate(self.layers):
            hidden = F.relu(layer(hidden) + self.biases[index])
        answers = (hidden * self.heads).sum(2) + self.offsets
        return answers if self.training else answers.mean(1, keepdim=True)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
