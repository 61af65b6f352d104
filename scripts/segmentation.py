"""Label every pixel: generated shapes, or your images and masks.

accelerate launch scripts/segmentation.py
accelerate launch scripts/segmentation.py --data camvid/ --ignore-index 11
"""

import sys
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from common import options

# A line each for the model, the optimizer, the loss with the augmentation, and the batches.
# fmt: off
RECIPES: options.Recipes = {
    "reference": dict(
        model="unet",
        optimizer="adam", lr=1e-3,
        global_batch_size=16, batch_size=8, epochs=10,
    ),
    "fast": dict(
        pretrained="timm/resnet18.a1_in1k", longest_side=480,
        optimizer="adamw", lr=3e-3, weight_decay=0.05, schedule="linear", warmup=0.1,
        class_balance=0.25, flip=True, zoom=0.4, crop=0.5, jitter=0.3,
        global_batch_size=16, batch_size=8, epochs=35,
    ),
    "accurate": dict(
        pretrained="timm/resnet18.a1_in1k", longest_side=480, fine=True,
        optimizer="muon", lr=0.012, weight_decay=0.05, schedule="linear", warmup=0.1,
        dice=1.0, flip=True, zoom=0.4, crop=0.4, jitter=0.3,
        global_batch_size=16, batch_size=8, epochs=130, score_period=20, checkpoint_period=5,
    ),
    "transfer": dict(
        pretrained="timm/vit_small_patch14_reg4_dinov2.lvd142m", longest_side=480, magnify=1.5,
        optimizer="adamw", lr=2e-3, backbone_lr_scale=0.0125, weight_decay=0.05, schedule="linear", warmup=0.1,
        class_balance=0.25, dice=1.0, flip=True, zoom=0.4, crop=0.45, jitter=0.3,
        global_batch_size=4, batch_size=4, epochs=12, min_steps=360, score_period=3, checkpoint_period=10,
    ),
}
# fmt: on
RESNETS = ["resnet18", "resnet34", "resnet50"]


def parse_args(argv: Sequence[str]) -> Namespace:
    scores = ["miou", "foreground_iou", "dice", "pixel_accuracy", "loss"]
    parser = options.Parser(__file__, __doc__, RECIPES, scores, for_own_data=["transfer"])
    parser.clipping_flag()
    parser.min_steps_flag()
    parser.image_flags()
    parser.mask_flags()
    parser.resnet_flags(["unet", *RESNETS])
    add = partial(parser.flag, topic="model")
    add("--model", "unet", f"unet, {', '.join(RESNETS)}, or any of timm's; follows --pretrained", metavar="NAME")
    add("--fine", False, "trade a ResNet's last stage for detail", action=BooleanOptionalAction)
    add("--magnify", 1.0, "a timm backbone sees images X times as large", type=options.number(float, 0.1, 8))
    add(
        "--backbone-lr-scale",
        1.0,
        "the backbone's learning rate, as a share of --lr; 0 freezes it",
        type=options.AMOUNT,
    )
    parser.flag("--longest-side", 256, "without --image-size, larger images shrink to this", type=options.COUNT)
    parser.flag("--ignore-index", None, "the mask id of unlabelled pixels", type=options.number(int, 0, 65535))
    parser.flag("--class-balance", 0.0, "weigh each class by its frequency to the power -X", type=options.FRACTION)
    parser.flag("--dice", 0.0, "weight of a Dice loss, which favours small classes", type=options.AMOUNT)
    return parser.resolve(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import Accelerator, pretrained, training
from common.augment import move_masks, preprocess
from common.data import Data, Split, load_segmentation
from common.metrics import IGNORE, SegmentationMetrics
from common.optim import build_optimizer, build_scheduler
from common.small_maps import resize, use_matmul_convolutions
from common.tools import as_saved


def build_model(args: Namespace, spec: dict[str, Any]) -> Any:
    classes = len(spec["classes"])
    model: nn.Module
    if args.model == "unet":
        model = UNet(classes, is_tuned=not args.bitwise)  # a release's bytes stay as they are
    elif args.model in RESNETS:
        model = ResNetPyramid(classes, args.model, fine=args.fine)
    else:
        crop = [max(1, round(side * args.crop)) for side in spec["image_size"]]
        model = BackboneNet(classes, args.model, crop, args.magnify)
    return use_matmul_convolutions(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class UNet(nn.Module):
    def __init__(self, classes: int, widths: Sequence[int] = (16, 32, 64, 128), is_tuned: bool = False) -> None:
        super().__init__()
        self.is_tuned = is_tuned
        self.resize = resize if is_tuned else partial(F.interpolate, mode="bilinear")
        self.down = nn.ModuleList(map(double_convolution, [3, *widths], widths))
        self.up = nn.ModuleList(double_convolution(wide + narrow, narrow) for narrow, wide in zip(widths, widths[1:]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        if not (self.is_tuned and self.training and images.is_cpu) or torch.compiler.is_compiling():
            return self.logits(images)
        # The maps of a few images stay in the processor's cache from one layer to the next.
        at_once = max(1, torch.get_num_threads() * 2**17 // images[0, 0].numel())
        return torch.cat([self.logits(some) for some in images.split(at_once)])

    def logits(self, images: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            inputs = F.max_pool2d(skips[-1], 2, ceil_mode=True) if skips else images
            skips.append(block(inputs))
        features = skips.pop()
        for block, skip in zip(reversed(self.up), reversed(skips)):
            features = block(torch.cat([skip, self.resize(features, skip.shape[2:])], dim=1))
        return self.head(features)


def resize_like(features: Tensor, other: Tensor) -> Tensor:
    return F.interpolate(features, other.shape[2:], mode="bilinear")


def double_convolution(inputs: int, outputs: int) -> nn.Module:
    """With GroupNorm, unlike BatchNorm, a sample's gradient does not depend on its batch."""
    layers: list[nn.Module] = []
    for channels in inputs, outputs:
        layers += [
            nn.Conv2d(channels, outputs, 3, padding=1, bias=False),
            nn.GroupNorm(4, outputs),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


def criterion(logits: Tensor, masks: Tensor, weights: Tensor | None = None, label_smoothing: float = 0.0) -> Tensor:
    """One loss for each pixel, in training and in evaluation. On GPUs torch's own sum would not be deterministic."""
    return F.cross_entropy(
        logits, masks.long(), weights, ignore_index=IGNORE, label_smoothing=label_smoothing, reduction="none"
    )


def main(args: Namespace) -> None:
    accelerator = Accelerator(**training.accelerator_arguments(args, best="max:miou"))
    set_seed(args.seed)
    weights = pretrained.fetch(args, timm=True)  # also sets the model and the normalisation that go with them
    warn_of_idle_flags(args)

    data = load_segmentation(args, adapt=partial(adapt_recipe, args))
    spec = data.spec  # the classes and the image size
    # A sample's key moves its image and its mask alike, and finds the mask at its own size.
    train_loader, eval_loaders = training.loaders(accelerator, args, data, with_keys=True)
    balance = class_balance(data, args, accelerator.device)

    model = build_model(args, spec)
    set_first_weights(model, weights, spec, args)
    if args.sync_batchnorm:
        model = pretrained.with_sync_batchnorm(model)
    optimizer = build_optimizer(model, args, lr_scales={"encoder": args.backbone_lr_scale})
    epochs, schedule_steps = training.run_length(args, train_loader, args.min_steps)
    scheduler = build_scheduler(optimizer, args, schedule_steps)
    training.describe_run(accelerator, args, schedule_steps, data)

    model, optimizer, scheduler, train_loader = accelerator.prepare(model, optimizer, scheduler, train_loader)
    eval_loaders = {split: accelerator.prepare(loader) for split, loader in eval_loaders.items()}
    scoring = training.Scoring(eval_loaders, args.score_period)

    for epoch in accelerator.epochs(train_loader, epochs, max_updates=args.max_steps):  # resumes from a checkpoint
        model.train()
        for images, masks, keys in train_loader:
            pixels = (masks != IGNORE).sum().double() * args.crop**2  # a crop's labelled ones, on average
            logits = model(preprocess(images, args, keys))
            total = total_loss(logits, move_masks(masks, args, keys), balance, args)
            accelerator.backward(total / pixels.float(), count=pixels)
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
    metrics = SegmentationMetrics(spec)
    model = accelerator.unwrap_model(model, keep_torch_compile=False)
    with as_saved([model]):  # in evaluation mode and float32, without gradients
        for images, masks, keys in loader:
            logits = model(preprocess(images, args))
            full_masks = loader.dataset.full_masks(keys)  # type: ignore[attr-defined]
            per_image = metrics.measure(logits, masks, images, full_masks, criterion(logits, masks))
            metrics.add_measured(*accelerator.gather_for_metrics(per_image))
    return metrics.result()


def total_loss(logits: Tensor, masks: Tensor, balance: Tensor | None, args: Namespace) -> Tensor:
    total = criterion(logits, masks, balance, args.label_smoothing).sum()
    if args.dice:
        total = total + args.dice * dice_loss(logits, masks)
    return total


def warn_of_idle_flags(args: Namespace) -> None:
    options.warn_of_idle(
        args,
        fine=None if args.model in RESNETS else "a ResNet",
        magnify="a timm backbone" if args.model in ["unet", *RESNETS] else None,
        backbone_lr_scale="a backbone" if args.model == "unet" else None,
    )


# The rest is for pretrained weights and the other recipes: their rules, models and losses.

# What `transfer` changes for fewer than FEW_IMAGES: only the decoder is trained.
FEW_IMAGES = 2000
DECODER_ONLY = dict(backbone_lr_scale=0.0, magnify=1.25, optimizer="muon", lr=8e-3, epochs=9, score_period=9)
SHORTEST_CROP = 200  # pixels of the longer side. After smaller crops, whole images look foreign to the model.


def adapt_recipe(args: Namespace, data: Data) -> None:
    if args.recipe != "transfer":
        return
    least_crop = round(SHORTEST_CROP / max(data.spec["image_size"]), 2)
    options.adapt(args, {"crop": min(1, max(args.crop, least_crop))})
    chooses_training = not {"model", "pretrained", "backbone_lr_scale", "optimizer", "lr"}.isdisjoint(args.given)
    if not chooses_training and len(data.train) < FEW_IMAGES:
        options.adapt(args, DECODER_ONLY)


def set_first_weights(model: Any, weights: pretrained.Weights | None, spec: dict[str, Any], args: Namespace) -> None:
    """Also freezes a backbone that is not to be trained."""
    if isinstance(weights, pretrained.Run):
        weights.load_into(model, spec, partial(build_model, args))
    elif weights:
        model.load_pretrained(weights)
    if args.backbone_lr_scale == 0 and args.model != "unet":
        model.encoder.requires_grad_(False)  # spares its backward pass


class BackboneNet(nn.Module):
    """The feature maps of any of timm's models, summed at a quarter of the image's size and refined by its pixels."""

    def __init__(self, classes: int, name: str, smallest: list[int], magnify: float, width: int = 48) -> None:
        super().__init__()
        self.encoder = pretrained.timm_backbone(name, smallest, magnify)
        self.lateral = nn.ModuleList()
        for channels, stride in zip(self.encoder.channels, self.encoder.strides):
            # A coarse map's channels also say where in its cell a thing is.
            upscale = min(4, max(1, round(stride / magnify / 4)))
            spread = nn.Conv2d(channels, width * upscale**2, 1)
            self.lateral.append(nn.Sequential(nn.GroupNorm(1, channels), spread, nn.PixelShuffle(upscale)))
        self.stem = double_convolution(3, 16)
        self.coarse = double_convolution(width + 16, width)
        self.narrow = nn.Conv2d(width, 16, 1)
        self.fine = double_convolution(32, 24)
        self.head = nn.Conv2d(24, classes, 1)
        self.coarse_head = nn.Conv2d(width, classes, 1)

    def load_pretrained(self, weights: pretrained.Weights) -> None:
        self.encoder.load_pretrained(weights)

    def forward(self, images: Tensor) -> Tensor:
        half = self.stem(F.avg_pool2d(images, 2, ceil_mode=True))
        quarter = F.max_pool2d(half, 2, ceil_mode=True)
        levels = [resize_like(lateral(each), quarter) for lateral, each in zip(self.lateral, self.encoder(images))]
        coarse = self.coarse(torch.cat([sum(levels[1:], levels[0]), quarter], dim=1))
        fine = self.fine(torch.cat([resize_like(self.narrow(coarse), half), half], dim=1))
        logits = self.head(fine) + resize_like(self.coarse_head(coarse), half)
        return resize_like(logits.contiguous(), images)


def unit(inputs: int, outputs: int, size: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class ResNetPyramid(nn.Module):
    """A ResNet whose stages are summed from coarse to fine. With `fine`, its stem takes the place of the last."""

    def __init__(self, classes: int, resnet: str, width: int = 64, fine: bool = False) -> None:
        super().__init__()
        from torchvision.models import get_model

        self.encoder: Any = get_model(resnet)
        parts = (8, 4, 2) if fine else (8, 4, 2, 1)
        self.lateral = nn.ModuleList(unit(self.encoder.fc.in_features // part, width, 1) for part in parts)
        self.merge = nn.ModuleList(unit(width, width, 3) for _ in parts[1:])
        self.head = nn.Conv2d(width, classes, 1)
        del self.encoder.fc
        self.fine = fine
        if fine:  # corrects the coarse scores, for each of the four pixels under one of the stem's
            self.encoder.layer4 = None
            self.narrow = unit(width, 32, 1)
            self.detail = unit(64, 32, 1)
            self.correct = nn.Sequential(unit(32, 32, 3), nn.Conv2d(32, 4 * classes, 1), nn.PixelShuffle(2))

    def load_pretrained(self, weights: pretrained.Weights) -> None:
        kept = {name: value for name, value in weights.items() if not (self.fine and name.startswith("layer4"))}
        pretrained.load_into(self.encoder, kept)

    def forward(self, images: Tensor) -> Tensor:
        resnet = self.encoder
        levels = []
        stem = resnet.relu(resnet.bn1(resnet.conv1(images)))
        features = resnet.maxpool(stem)
        for stage, lateral in zip([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4], self.lateral):
            features = stage(features)
            levels.append(lateral(features))
        features = levels.pop()
        for merge, level in zip(self.merge, reversed(levels)):
            features = merge(level + resize_like(features, level))
        logits = resize_like(self.head(features).contiguous(), images)
        if not self.fine:
            return logits
        corrections = self.correct(self.detail(stem) + resize_like(self.narrow(features), stem))
        return logits + corrections[:, :, : images.shape[2], : images.shape[3]]


def class_balance(data: Data, args: Namespace, device: torch.device) -> Tensor | None:
    if not args.class_balance:
        return None
    return class_weights(data.train, len(data.spec["classes"]), args.class_balance).to(device)


def class_weights(split: Split, classes: int, power: float) -> Tensor:
    """From up to 1,000 evenly spaced masks, scaled so that the average pixel weighs 1."""
    pixels = torch.zeros(classes)
    for key in range(0, len(split), 1 + len(split) // 1000):
        _, mask, _ = split.__getitems__([key])
        pixels += torch.bincount(mask[mask != IGNORE], minlength=classes).cpu()
    frequency = (pixels / pixels.sum().clamp(min=1)).clamp(min=1e-4)
    return frequency**-power / (frequency ** (1 - power)).sum()


def dice_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Each image's own, times its labelled pixels, so that it adds up as cross-entropy does."""
    labelled = (masks != IGNORE).flatten(1).float()
    labels = masks.clamp(min=0).flatten(1)
    chances = logits.flatten(2).softmax(1)
    hits = chances.gather(1, labels[:, None])[:, 0] * labelled
    true = torch.zeros_like(chances[..., 0]).scatter_add(1, labels, labelled)
    both = torch.zeros_like(true).scatter_add(1, labels, hits)
    either = true + (chances @ labelled[..., None])[..., 0]
    misses = (either - 2 * both) / (either + 0.005 * labels.shape[1])  # a class that is absent costs if predicted
    return misses.sum(1) / (true > 0).sum(1).clamp(min=1) @ labelled.sum(1)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
