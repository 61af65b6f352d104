"""Classify grey images with an MLP: FashionMNIST, or your own.

accelerate launch scripts/fashion_mnist.py
accelerate launch scripts/fashion_mnist.py --recipe fast --data ./data
"""

import sys
from argparse import SUPPRESS, Namespace
from collections.abc import Sequence
from typing import Any

from common import options

# fmt: off
FASHION = dict(data="zalando-datasets/fashion_mnist", image_size=[28, 28])
RECIPES: options.Recipes = {
    "reference": dict(
        FASHION,
        optimizer="sgd", lr=1e-3,
        global_batch_size=64, epochs=5,
    ),
    "fast": dict(
        FASHION, mean=[0.286], std=[0.353],
        optimizer="adamw", lr=2e-3, weight_decay=0.1, schedule="linear", warmup=0.15, label_smoothing=0.1,
        global_batch_size=512, epochs=15,
    ),
}
# fmt: on


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = options.Parser(__file__, __doc__, RECIPES, scores=["accuracy", "top5_accuracy", "macro_f1", "loss"])
    parser.clipping_flag()
    parser.image_flags()
    parser.classifier_flags()
    parser.flag("--crop", 1.0, SUPPRESS, type=float)
    args = parser.resolve(argv)
    if args.crop != 1:
        parser.error("--crop changes the input's size, which an MLP cannot take; try --shift or --zoom")
    return args


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import nn

from common import Accelerator
from common.augment import preprocess
from common.data import Split, load_images
from common.metrics import ClassificationMetrics
from common.optim import build_optimizer, learning_rate
from common.training import Plan, accelerator_arguments


def build_model(args: Namespace, spec: dict[str, Any]) -> nn.Module:
    width, height = spec["image_size"]
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(width * height, 512),
        nn.ReLU(),
        nn.Linear(512, 512),
        nn.ReLU(),
        nn.Linear(512, len(spec["classes"])),
    )


def main(args: Namespace) -> None:
    options.warn_of_idle(args)
    accelerator = Accelerator(**accelerator_arguments(args, all_parameters_used=True))
    set_seed(args.seed)
    data = load_images(args, channels=1, synthetic_classes=10)
    balance = data.train.class_weights(len(data.spec["classes"]), args.class_balance).to(accelerator.device)

    model = build_model(args, data.spec)
    optimizer = build_optimizer(model, args)
    plan = Plan(accelerator, args, data)
    model, optimizer, loader = accelerator.prepare(model, optimizer, plan.loader)

    for epoch in accelerator.epochs(loader, plan.epochs):  # goes on from a checkpoint, if there is one
        model.train()
        for images, labels, keys in loader:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(args, accelerator.updates, plan.schedule_steps)
            logits = model(preprocess(images, args, keys))
            losses = F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing, reduction="none")
            accelerator.backward((losses * balance[labels]).mean())
            if args.clip_grad:
                accelerator.clip_grad_norm_(model.parameters(), args.clip_grad)
            optimizer.step()
            optimizer.zero_grad()

        for split in plan.splits_to_score(epoch):
            evaluate(plan, split)
    accelerator.end_training()


def evaluate(run: Plan, split: Split) -> None:
    metrics = ClassificationMetrics(run.data.spec)
    with run.evaluating(split, metrics) as (model, batches):
        for images, labels, _ in batches:
            metrics.add(model(preprocess(images, run.args)), labels, images)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
