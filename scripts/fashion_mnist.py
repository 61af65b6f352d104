"""Classify grey images with an MLP: FashionMNIST, or your own.

accelerate launch scripts/fashion_mnist.py
accelerate launch scripts/fashion_mnist.py --recipe fast --data ./data
"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from common import options

# fmt: off
FASHION = dict(data="zalando-datasets/fashion_mnist", image_size=[28, 28])
RECIPES: options.Recipes = {
    "reference": dict(FASHION, optimizer="sgd", lr=1e-3, global_batch_size=64, epochs=5),
    "fast": dict(FASHION, optimizer="adamw", lr=2e-3, weight_decay=0.1, schedule="linear", warmup=0.15,
                 label_smoothing=0.1, mean=[0.286], std=[0.353], global_batch_size=512, epochs=15),
}
# fmt: on


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = options.Parser(__file__, __doc__, RECIPES)
    parser.flag("--clip-grad", None, "the largest gradient norm", type=options.AMOUNT, topic="optimisation", later=True)
    parser.image_flags()
    parser.classifier_flags()
    args = parser.resolve(argv)
    if args.crop < 1:
        parser.error("--crop changes the input's size, which an MLP cannot take; try --shift or --zoom")
    return args


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

from common import launch
from common.augment import preprocess
from common.data import Split, load_images
from common.metrics import ClassificationMetrics
from common.optim import build_optimizer
from common.run import Run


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


def evaluate(run: Run, split: Split) -> None:
    metrics = ClassificationMetrics(run.data.spec)
    with run.evaluating(split, metrics) as (model, batches):
        for images, labels, _ in batches:
            metrics.add(model(preprocess(images, run.args)), labels, images)


def main(args: Namespace) -> None:
    accelerator = Accelerator(**launch.settings(args, all_parameters_used=True))
    launch.start(accelerator, args)
    data = load_images(args, channels=1, synthetic_classes=10)
    balance = data.train.class_weights(len(data.spec["classes"]), args.class_balance).to(accelerator.device)

    with Run(accelerator, args, data) as run:  # continues from a checkpoint, if there is one
        model = build_model(args, data.spec)
        optimizer = build_optimizer(model, args)
        model, optimizer, train_loader = accelerator.prepare(model, optimizer, run.train_loader())

        for _epoch in run.epochs(model, optimizer):
            for (images, labels, keys), share in run.batches(train_loader):
                with accelerator.accumulate(model):
                    logits = model(preprocess(images, args, keys))
                    losses = F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing, reduction="none")
                    loss = (losses * balance[labels]).sum() * share  # this batch's part of the update's mean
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
