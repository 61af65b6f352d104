"""Classify grey images with an MLP: FashionMNIST, or your own.

accelerate launch scripts/fashion_mnist.py
accelerate launch scripts/fashion_mnist.py --data scans/
"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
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
    scores = ["accuracy", "top5_accuracy", "macro_f1", "loss"]
    parser = options.Parser(__file__, __doc__, RECIPES, scores, for_own_data=["fast"])
    parser.clipping_flag()
    parser.image_flags()
    parser.classifier_flags()
    parser.flag("--pretrained", None, "a run of this script to train further", metavar="RUN")
    args = parser.resolve(argv)
    if args.crop != 1:
        parser.error("--crop changes the input's size, which an MLP cannot take; try --shift or --zoom")
    return args


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import Accelerator, pretrained, training
from common.augment import preprocess
from common.data import load_images
from common.metrics import ClassificationMetrics
from common.optim import build_optimizer, build_scheduler
from common.small_maps import use_faster_linears
from common.tools import as_saved


def build_model(args: Namespace, spec: dict[str, Any]) -> nn.Module:
    width, height = spec["image_size"]
    model = nn.Sequential(
        nn.Flatten(),
        nn.Linear(width * height, 512),
        nn.ReLU(),
        nn.Linear(512, 512),
        nn.ReLU(),
        nn.Linear(512, len(spec["classes"])),
    )
    # The faster library is chosen by the processor, which the same bytes must not depend on.
    return model if args.bitwise else use_faster_linears(model, only_in_training=True)


def criterion(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """One loss for each sample, in training and in evaluation."""
    return F.cross_entropy(logits, labels, label_smoothing=label_smoothing, reduction="none")


def main(args: Namespace) -> None:
    options.warn_of_idle(args)
    accelerator = Accelerator(**training.accelerator_arguments(args, all_parameters_used=True, best="max:accuracy"))
    set_seed(args.seed)
    weights = pretrained.fetch(args)  # also sets the size and the normalisation that go with them

    data = load_images(args, channels=1, synthetic_classes=10)
    spec = data.spec  # the classes and the image size
    train_loader, eval_loaders = training.loaders(accelerator, args, data, transform=preprocess)
    class_weights = data.train.class_weights(len(spec["classes"]), args.class_balance).to(accelerator.device)

    model = build_model(args, spec)
    if isinstance(weights, pretrained.Run):
        weights.load_into(model, spec, partial(build_model, args))
    optimizer = build_optimizer(model, args)
    epochs, schedule_steps = training.run_length(args, train_loader)
    scheduler = build_scheduler(optimizer, args, schedule_steps)
    training.describe_run(accelerator, args, schedule_steps, data)

    model, optimizer, scheduler, train_loader = accelerator.prepare(model, optimizer, scheduler, train_loader)
    eval_loaders = {split: accelerator.prepare(loader) for split, loader in eval_loaders.items()}
    scoring = training.Scoring(eval_loaders, args.score_period)

    for epoch in accelerator.epochs(train_loader, epochs, max_updates=args.max_steps):  # resumes from a checkpoint
        model.train()
        for images, labels in train_loader:
            losses = criterion(model(images), labels, args.label_smoothing)
            accelerator.backward((losses * class_weights[labels]).mean())
            if args.clip_grad:
                accelerator.clip_grad_norm_(model.parameters(), args.clip_grad)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        for split, loader in scoring.after_epoch(epoch):
            accelerator.log(evaluate(accelerator, model, loader, spec), split=split)

    for split, loader in scoring.at_end():
        accelerator.log(evaluate(accelerator, model, loader, spec), split=split)
    accelerator.end_training()


def evaluate(accelerator: Accelerator, model: nn.Module, loader: DataLoader, spec: dict[str, Any]) -> dict[str, Any]:
    metrics = ClassificationMetrics(spec)
    model = accelerator.unwrap_model(model, keep_torch_compile=False)
    with as_saved([model]):  # in evaluation mode and float32, without gradients
        for images, labels in loader:
            logits = model(images)
            per_sample = metrics.measure(logits, labels, images, losses=criterion(logits.double(), labels))
            metrics.add_measured(*accelerator.gather_for_metrics(per_sample))
    return metrics.result()


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
