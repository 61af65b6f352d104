"""Classify colour images: CIFAR-100, or your own.

accelerate launch scripts/cifar100.py
accelerate launch scripts/cifar100.py --recipe speedrun
accelerate launch scripts/cifar100.py --data photos/ --pretrained timm/resnet18.a1_in1k --image-size 224
"""

import sys
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from common import options

# A line each for the data, the model, the optimizer, the loss with the augmentation, and the batches.
# fmt: off
CIFAR = dict(data="uoft-cs/cifar100", image_size=[32, 32])
TUNED = dict(CIFAR, val_fraction=0.05, flip=True, mean=[0.5071, 0.4865, 0.4409], std=[0.2673, 0.2564, 0.2762])
RECIPES: options.Recipes = {
    "reference": dict(
        CIFAR, val_fraction=0.2,
        model="resnet50",
        optimizer="adam", lr=1e-3,
        batch_size=100, epochs=5,
    ),
    "fast": dict(
        TUNED,
        model="compact",
        optimizer="muon", lr=0.01, weight_decay=0.05, schedule="linear", warmup=0.1,
        label_smoothing=0.2, shift=0.06,
        global_batch_size=256, batch_size=128, epochs=5,
    ),
    "speedrun": dict(
        TUNED, val_fraction=0.02,
        model="speedrun",
        optimizer="muon-sgd", lr=1.38, momentum=0.9, weight_decay=5e-4, schedule="linear", warmup=0.25,
        label_smoothing=0.25, shift=0.07, flip=False, flip_in_turn=True, start_small=True,
        global_batch_size=1024, batch_size=256, epochs=11,
    ),
    "finetune": dict(
        TUNED, image_size=[64, 64],
        pretrained="timm/resnet50.a1_in1k",
        optimizer="adamw", lr=2e-3, weight_decay=0.05, schedule="linear", warmup=0.1,
        label_smoothing=0.1,
        global_batch_size=128, batch_size=64, epochs=2,
    ),
    "accurate": dict(
        TUNED,
        model="resnet50", small_stem=True,
        optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=5e-4, schedule="cosine", warmup=0.025,
        label_smoothing=0.1, shift=0.125, erase=0.25,
        global_batch_size=128, epochs=200, checkpoint_period=5,
    ),
}
# fmt: on
RESNETS = ["resnet50", "resnet34", "resnet18"]
MODELS = [*RESNETS, "compact", "speedrun"]  # any other name is timm's


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = options.Parser(__file__, __doc__, RECIPES, scores=["accuracy", "top5_accuracy", "macro_f1", "loss"])
    parser.clipping_flag()
    parser.image_flags()
    parser.classifier_flags()
    parser.resnet_flags(MODELS)
    add = partial(parser.flag, topic="model")
    add("--model", "resnet50", f"{', '.join(MODELS)}, or any of timm's; follows --pretrained", metavar="NAME")
    add("--small-stem", False, "a 3×3 first convolution and no pooling, for small images", action="store_true")
    add = partial(parser.flag, topic="augmentation", keeps_folders=True, action=BooleanOptionalAction)
    add("--flip-in-turn", False, "mirror each image in every other epoch")
    add("--start-small", False, "shrink the images during the first half of the steps")
    return parser.resolve(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn

from common import Accelerator, pretrained
from common.augment import flip_in_turn, preprocess, start_small
from common.data import Split, load_images
from common.metrics import ClassificationMetrics
from common.optim import build_optimizer, learning_rate
from common.small_maps import use_matmul_convolutions
from common.training import Plan, accelerator_arguments


def build_model(args: Namespace, spec: dict[str, Any]) -> nn.Module:
    classes = len(spec["classes"])
    if args.model in RESNETS:
        model = resnet(args.model, classes, args.small_stem)
    elif args.model == "compact":
        model = compact(classes)
    elif args.model == "speedrun":
        model = Speedrun(classes)
    else:
        model = pretrained.timm_model(args.model, classes, spec["image_size"])
    return use_matmul_convolutions(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def main(args: Namespace) -> None:
    accelerator = Accelerator(**accelerator_arguments(args, all_parameters_used=True))
    set_seed(args.seed)
    weights, implied = pretrained.read(args, timm=True)
    vars(args).update(implied)  # the model and the normalisation that go with the weights
    options.warn_of_idle(args, small_stem=None if args.model in RESNETS else "a ResNet")
    data = load_images(args, channels=3, synthetic_classes=100)
    balance = data.train.class_weights(len(data.spec["classes"]), args.class_balance).to(accelerator.device)

    model = build_model(args, data.spec)
    if weights:
        pretrained.load_into(model, weights)
    elif isinstance(model, Speedrun):
        model.whiten(preprocess(data.train.some_inputs(2**22), args))
    if args.sync_batchnorm:
        model = pretrained.with_sync_batchnorm(model)
    optimizer = build_optimizer(model, args)
    plan = Plan(accelerator, args, data)
    model, optimizer, loader = accelerator.prepare(model, optimizer, plan.loader)

    for epoch in accelerator.epochs(loader, plan.epochs):  # goes on from a checkpoint, if there is one
        model.train()
        for images, labels, keys in loader:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(args, accelerator.updates, plan.schedule_steps)
            images = preprocess(images, args, keys)
            if args.flip_in_turn:
                images = flip_in_turn(images, keys, len(data.train))
            if args.start_small:
                images = start_small(images, accelerator.updates / plan.schedule_steps)
            losses = F.cross_entropy(model(images), labels, label_smoothing=args.label_smoothing, reduction="none")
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


def resnet(name: str, classes: int, small_stem: bool) -> nn.Module:
    from torchvision.models import get_model  # slow to import

    model = get_model(name, num_classes=classes)
    if small_stem:
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


def compact(classes: int) -> nn.Module:
    return nn.Sequential(
        convolution(3, 32, pool=True),
        convolution(32, 64),
        convolution(64, 128, pool=True),
        Residual(convolution(128, 128)),
        convolution(128, 256, pool=True),
        Residual(convolution(256, 256)),
        convolution(256, 512, pool=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, classes),
    )


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def convolution(inputs: int, outputs: int, pool: bool = False) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),  # first, so the next two see a quarter as much
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Speedrun(nn.Module):
    """After Keller Jordan's airbench, and the futurebiohackers and NAVIER-STOKED entries to the CIFAR-100 speedrun."""

    def __init__(self, classes: int) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int, size: int, pool: bool = False) -> nn.Module:
            layer = nn.Conv2d(inputs, outputs, size, padding=(size - 1) // 2, bias=False)
            nn.init.dirac_(layer.weight[:inputs])  # begins by passing its input on
            return nn.Sequential(layer, nn.MaxPool2d(2) if pool else nn.Identity(), nn.BatchNorm2d(outputs), nn.SiLU())

        self.stem = nn.Conv2d(3, 24, 2)
        self.stem.weight.requires_grad = False
        self.body = nn.Sequential(
            *(unit(24, 64, 3, pool=True), Residual(unit(64, 64, 1), unit(64, 64, 1))),
            *(unit(64, 256, 3, pool=True), Residual(unit(256, 192, 3), unit(192, 256, 1))),
            *(unit(256, 768, 2, pool=True), Residual(unit(768, 512, 3), unit(512, 768, 3))),
        )
        self.head = nn.Linear(768, classes, bias=False)

    def whiten(self, images: Tensor) -> None:
        """Sets the stem to the principal directions of 2×2 patches, at equal variance, and to their negatives."""
        variances, directions = torch.linalg.eigh(F.unfold(images, 2).transpose(0, 1).flatten(1).double().cov())
        filters = (directions * (variances + 5e-4).rsqrt()).T.reshape(12, 3, 2, 2)
        self.stem.load_state_dict({"weight": torch.cat([filters, -filters]), "bias": torch.zeros(24)})

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(F.silu(self.stem(images))).flatten(2)
        return self.head(features.max(2).values + features.mean(2)) * 0.14


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
