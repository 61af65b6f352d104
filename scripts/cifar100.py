"""Classify colour images: CIFAR-100, or your own.

accelerate launch scripts/cifar100.py
accelerate launch scripts/cifar100.py --recipe speedrun
accelerate launch scripts/cifar100.py --data photos/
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
        global_batch_size=200, batch_size=100, epochs=5,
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
    "transfer": dict(
        TUNED, image_size=None, val_fraction=0.04,
        pretrained="timm/convnext_tiny.fb_in22k",
        optimizer="adamw", lr=3e-4, weight_decay=0.05, schedule="linear", warmup=0.1,
        label_smoothing=0.1,
        global_batch_size=128, batch_size=64, epochs=1, min_steps=30, checkpoint_period=10,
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
    scores = ["accuracy", "top5_accuracy", "macro_f1", "loss"]
    parser = options.Parser(__file__, __doc__, RECIPES, scores, for_own_data=["transfer"])
    parser.clipping_flag()
    parser.min_steps_flag()
    parser.image_flags()
    parser.classifier_flags()
    parser.resnet_flags(MODELS)
    add = partial(parser.flag, topic="model")
    add("--model", "resnet50", f"{', '.join(MODELS)}, or any of timm's; follows --pretrained", metavar="NAME")
    add("--small-stem", False, "a 3×3 first convolution and no pooling, for small images", action="store_true")
    heads = ["fresh", "first", "only"]
    add("--head", "fresh", "fit the last layer to frozen features first, or only; few photos decide", choices=heads)
    add("--head-lr-scale", 1.0, "the last layer's learning rate, as a multiple of --lr", type=options.AMOUNT)
    add = partial(parser.flag, topic="augmentation", action=BooleanOptionalAction)
    add("--flip-in-turn", False, "mirror each image in every other epoch")
    add("--start-small", False, "shrink the images during the first half of the steps")
    return parser.resolve(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import Accelerator, pretrained, training
from common.augment import flip_in_turn, preprocess, start_small
from common.data import Data, load_images
from common.errors import warn
from common.metrics import ClassificationMetrics
from common.optim import build_optimizer, build_scheduler
from common.small_maps import use_faster_linears, use_matmul_convolutions
from common.tools import as_saved


def build_model(args: Namespace, spec: dict[str, Any]) -> nn.Module:
    classes = len(spec["classes"])
    if args.model in RESNETS:
        model = resnet(args.model, classes, args.small_stem)
    elif args.model == "compact":
        model = compact(classes)
    elif args.model == "speedrun":
        model = Speedrun(classes)
    else:
        model = use_faster_linears(pretrained.timm_model(args.model, classes, spec["image_size"]))
    is_tuned = args.model in RESNETS and not args.bitwise  # other runs keep a release's bytes
    model = use_matmul_convolutions(model, is_tuned)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def resnet(name: str, classes: int, small_stem: bool) -> nn.Module:
    from torchvision.models import get_model  # slow to import

    model = get_model(name, num_classes=classes)
    if small_stem:
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    return model


def criterion(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """One loss for each sample, in training and in evaluation."""
    return F.cross_entropy(logits, labels, label_smoothing=label_smoothing, reduction="none")


def main(args: Namespace) -> None:
    accelerator = Accelerator(**training.accelerator_arguments(args, all_parameters_used=True, best="max:accuracy"))
    set_seed(args.seed)
    weights = pretrained.fetch(args, timm=True)  # also sets the model and the normalisation that go with them
    warn_of_idle_flags(args)

    data = load_images(args, channels=3, synthetic_classes=100)
    spec = data.spec  # the classes and the image size
    adapt_recipe(args, data)
    # Images are augmented on the device, where each one's key fixes its random numbers.
    train_loader, eval_loaders = training.loaders(accelerator, args, data, with_keys=True)
    class_weights = data.train.class_weights(len(spec["classes"]), args.class_balance).to(accelerator.device)

    model = build_model(args, spec)
    set_first_weights(model, weights, data, args)
    head_fit = plan_head(model, weights, data, class_weights, args)
    if args.sync_batchnorm:
        model = pretrained.with_sync_batchnorm(model)
    optimizer = build_optimizer(model, args, lr_scales=head_scales(model, args))
    epochs, schedule_steps = training.run_length(args, train_loader, args.min_steps)
    scheduler = build_scheduler(optimizer, args, schedule_steps)
    training.describe_run(accelerator, args, schedule_steps, data)

    model, optimizer, scheduler, train_loader = accelerator.prepare(model, optimizer, scheduler, train_loader)
    eval_loaders = {split: accelerator.prepare(loader) for split, loader in eval_loaders.items()}
    scoring = training.Scoring(eval_loaders, args.score_period)

    remaining_epochs = accelerator.epochs(train_loader, epochs, max_updates=step_budget(args))  # resumes
    start_from_head(accelerator, model, head_fit, data, class_weights, eval_loaders, args)
    for epoch in remaining_epochs:
        model.train(args.head != "only")
        for images, labels, keys in train_loader:
            images = augment(images, keys, args, len(data.train), accelerator.updates / schedule_steps)
            losses = criterion(model(images), labels, args.label_smoothing)
            accelerator.backward((losses * class_weights[labels]).mean())
            if args.clip_grad:
                accelerator.clip_grad_norm_(model.parameters(), args.clip_grad)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        for split, loader in scoring.after_epoch(epoch):
            accelerator.log(evaluate(accelerator, model, loader, args, spec), split=split)

    for split, loader in scoring.at_end():
        accelerator.log(evaluate(accelerator, model, loader, args, spec), split=split)
    accelerator.end_training()


def evaluate(
    accelerator: Accelerator, model: nn.Module, loader: DataLoader, args: Namespace, spec: dict[str, Any]
) -> dict[str, Any]:
    metrics = ClassificationMetrics(spec)
    model = accelerator.unwrap_model(model, keep_torch_compile=False)
    with as_saved([model]):  # in evaluation mode and float32, without gradients
        for images, labels, _ in loader:
            logits = model(preprocess(images, args))
            per_sample = metrics.measure(logits, labels, images, losses=criterion(logits.double(), labels))
            metrics.add_measured(*accelerator.gather_for_metrics(per_sample))
    return metrics.result()


def augment(images: Tensor, keys: Tensor, args: Namespace, samples: int, progress: float) -> Tensor:
    images = preprocess(images, args, keys)
    if args.flip_in_turn:
        images = flip_in_turn(images, keys, samples)
    if args.start_small:
        images = start_small(images, progress)
    return images


def warn_of_idle_flags(args: Namespace) -> None:
    options.warn_of_idle(args, small_stem=None if args.model in RESNETS else "a ResNet")


# The rest is for pretrained weights and the other recipes. First their rules.

# fmt: off
# What `transfer` changes for fewer than FEW_PHOTOS: more and smaller steps, in which a fresh head must catch up.
FEW_PHOTOS = 10_000
SMALL_TRANSFER = dict(global_batch_size=32, lr=1e-4, head_lr_scale=20.0, epochs=3, class_balance=1.0)
VERY_FEW_PHOTOS = 1000  # for these a head on frozen features may be enough
FINE_TUNING_FLAGS = {  # whoever gives one of these expects more than a fitted head
    "epochs", "max_steps", "min_steps",
    "optimizer", "lr", "head_lr_scale", "schedule", "warmup", "momentum", "weight_decay", "clip_grad",
    "label_smoothing", "flip", "flip_in_turn", "rotate", "shift", "zoom", "crop", "jitter", "erase", "start_small",
}
# fmt: on


def adapt_recipe(args: Namespace, data: Data) -> None:
    if args.recipe == "transfer" and len(data.train) < FEW_PHOTOS:
        options.adapt(args, SMALL_TRANSFER)


def set_first_weights(model: nn.Module, weights: pretrained.Weights | None, data: Data, args: Namespace) -> None:
    if isinstance(weights, pretrained.Run):
        weights.load_into(model, data.spec, partial(build_model, args))
    elif weights:
        pretrained.load_into(model, weights)
    elif isinstance(model, Speedrun):
        model.whiten(preprocess(data.train.some_inputs(2**22), args))


def plan_head(
    model: nn.Module, weights: pretrained.Weights | None, data: Data, class_weights: Tensor, args: Namespace
) -> pretrained.Fit | None:
    """Settles --head, and freezes what it leaves untrained. Returns the fit that has decided, if one has."""
    fit = None
    has_backbone = weights and not isinstance(weights, pretrained.Run) and pretrained.linear_head(model)
    is_tiny_transfer = args.recipe == "transfer" and 1 < len(data.train) < VERY_FEW_PHOTOS
    if has_backbone and is_tiny_transfer and options.is_open(args, "head"):
        fit = pretrained.fit_head(model, data.train, class_weights, args)
        options.adapt(args, {"head": head_for(fit, args)})
    if args.head != "fresh":
        options.adapt(args, {"head_lr_scale": 1.0})
    if args.head == "only":
        pretrained.freeze_all_but_head(model)
    return fit


def head_for(fit: pretrained.Fit, args: Namespace) -> str:
    """Fine-tuning pays where the frozen features hardly tell the images apart, and there a fresh head ends better."""
    if fit.accuracy < 0.92 and fit.spread < 0.75:
        return "fresh"
    return "only" if FINE_TUNING_FLAGS.isdisjoint(args.given) else "first"


def head_scales(model: nn.Module, args: Namespace) -> dict[str, float]:
    names = [name for name in ("head", "fc", "classifier") if hasattr(model, name)]
    if "head_lr_scale" in args.given and not names:
        warn(f"--head-lr-scale has no effect on {args.model}, which has no part called head, fc or classifier.")
    return dict.fromkeys(names, args.head_lr_scale)


def step_budget(args: Namespace) -> int | None:
    """A fitted head needs no step, and one is the fewest that make a run."""
    is_done = args.head == "only" and "epochs" not in args.given
    return args.max_steps or (1 if is_done else None)


def start_from_head(
    accelerator: Accelerator,
    model: nn.Module,
    fit: pretrained.Fit | None,
    data: Data,
    class_weights: Tensor,
    eval_loaders: dict[str, DataLoader],
    args: Namespace,
) -> None:
    """After `epochs`, since a resumed run has its head already."""
    if args.head == "fresh" or accelerator.updates:
        return
    network = accelerator.unwrap_model(model, keep_torch_compile=False)
    pretrained.load_head(network, fit or pretrained.fit_head(network, data.train, class_weights, args))
    if args.head == "first" and "validation" in eval_loaders:  # to show what the fine-tuning gains
        accelerator.log(evaluate(accelerator, model, eval_loaders["validation"], args, data.spec), split="validation")


# The other recipes' models.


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
            unit(24, 64, 3, pool=True),
            Residual(unit(64, 64, 1), unit(64, 64, 1)),
            unit(64, 256, 3, pool=True),
            Residual(unit(256, 192, 3), unit(192, 256, 1)),
            unit(256, 768, 2, pool=True),
            Residual(unit(768, 512, 3), unit(512, 768, 3)),
        )
        self.head = nn.Linear(768, classes, bias=False)

    def whiten(self, images: Tensor) -> None:
        """Sets the stem to the principal directions of 2×2 patches, at equal variance, and to their negatives."""
        patches = F.unfold(images, 2).transpose(0, 1).flatten(1)
        variances, directions = torch.linalg.eigh(patches.double().cov())
        filters = (directions * (variances + 5e-4).rsqrt()).T.reshape(12, 3, 2, 2)
        self.stem.load_state_dict({"weight": torch.cat([filters, -filters]), "bias": torch.zeros(24)})

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(F.silu(self.stem(images))).flatten(2)
        return self.head(features.max(2).values + features.mean(2)) * 0.14


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
