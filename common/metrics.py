"""Exact metrics: each process adds up its own shard, and the sums are combined once.

`gather_for_metrics` is exact only for per-sample tensors, and deadlocks on uneven shards.
"""

import functools
import operator
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from torch import Tensor

IGNORE = -1  # the label of pixels that count for nothing


class Metrics:
    """Sums of anything that has `+`, and a few examples for the report."""

    headline: str
    most_examples: int

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.sums: dict[str, Any] = {}
        self.examples: list[tuple[Any, ...]] = []

    def _add(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            self.sums[name] = self.sums[name] + amount if name in self.sums else amount

    def _remember(self, *columns: Tensor) -> None:
        if room := self.most_examples - len(self.examples):
            self.examples += zip(*(column[:room].cpu().numpy().copy() for column in columns))

    def combine_processes(self) -> None:
        shards = gather_object([(self.sums, self.examples)])
        self.sums = {}
        for sums, _ in shards:
            self._add(**sums)
        self.examples = functools.reduce(operator.add, (examples for _, examples in shards))[: self.most_examples]

    def scores(self) -> dict[str, Any]:
        raise NotImplementedError

    def merit(self) -> float:
        """Higher is better."""
        return self.scores()[self.headline]


class ClassificationMetrics(Metrics):
    headline, most_examples = "accuracy", 12

    def add(self, logits: Tensor, labels: Tensor, images: Tensor) -> None:
        predicted = logits.argmax(1)
        top5 = logits.topk(min(5, logits.shape[1])).indices
        self._add(
            samples=len(labels),
            loss=F.cross_entropy(logits.double(), labels, reduction="sum").item(),
            top5=(top5 == labels[:, None]).sum().item(),
            pairs=Counter(zip(labels.tolist(), predicted.tolist())),  # a confusion matrix without its zeros
        )
        self._remember(images, labels, predicted)

    def scores(self) -> dict[str, Any]:
        samples = self.sums["samples"]
        right = sum(count for (label, predicted), count in self.sums["pairs"].items() if label == predicted)
        return {
            "samples": samples,
            "loss": self.sums["loss"] / samples,
            "accuracy": right / samples,
            "top5_accuracy": self.sums["top5"] / samples,
        }


class SegmentationMetrics(Metrics):
    """The loss is taken at the training size, the other scores on the masks at their own size."""

    headline, most_examples = "miou", 3

    def add(self, logits: Tensor, masks: Tensor, images: Tensor, full_masks: list[Tensor]) -> None:
        losses = F.cross_entropy(logits, masks.long(), ignore_index=IGNORE, reduction="none")
        self._add(samples=len(masks), loss=losses.double().sum().item(), loss_pixels=(masks != IGNORE).sum().item())
        for scores, truth in zip(logits, full_masks):
            truth = truth.to(logits.device)
            labelled = truth != IGNORE
            truth, predicted = truth[labelled], class_map(scores, *truth.shape)[labelled]
            for name, ids in ("true", truth), ("predicted", predicted), ("both", truth[truth == predicted]):
                self._add(**{name: torch.bincount(ids, minlength=len(scores)).cpu().numpy()})
        if len(self.examples) < self.most_examples:  # one per batch: neighbours are often frames of one scene
            self._remember(images[:1], masks[:1], logits[:1].argmax(1))

    def scores(self) -> dict[str, Any]:
        both, true = self.sums["both"], self.sums["true"]
        union = true + self.sums["predicted"] - both
        # A class that is neither present nor predicted has no IoU, and stays out of the mean.
        iou = [float(shared / either) if either else None for shared, either in zip(both, union)]
        defined = [value for value in iou if value is not None]
        return {
            "samples": self.sums["samples"],
            "loss": self.sums["loss"] / max(1, self.sums["loss_pixels"]),
            "miou": sum(defined) / max(1, len(defined)),
            "pixel_accuracy": float(both.sum() / max(1, true.sum())),
            "class_iou": dict(zip(self.spec["classes"], iou)),
        }


class RegressionMetrics(Metrics):
    """Takes scaled values, as the model sees them. Only the loss stays in those units."""

    headline, most_examples = "r2", 2000

    def add(self, predictions: Tensor, targets: Tensor) -> None:
        errors, values = predictions.double() - targets, targets.double()
        self._add(samples=len(targets), squared=errors.square().sum().item(), absolute=errors.abs().sum().item())
        self._add(target=values.sum().item(), target_squared=values.square().sum().item())
        self._remember(targets, predictions)

    def scores(self) -> dict[str, Any]:
        samples, unit = self.sums["samples"], self.spec["target"]["std"]
        spread = self.sums["target_squared"] - self.sums["target"] ** 2 / samples
        varies = spread > 1e-12 * self.sums["target_squared"]
        return {
            "samples": samples,
            "loss": self.sums["squared"] / samples,
            "rmse": unit * (self.sums["squared"] / samples) ** 0.5,
            "mae": unit * self.sums["absolute"] / samples,
            "r2": 1 - self.sums["squared"] / spread if varies else None,
        }

    def merit(self) -> float:
        return -self.scores()["rmse"]


def class_map(logits: Tensor, height: int, width: int) -> Tensor:
    """The winning class at each pixel, with the logits (C, h, w) resized to the given size."""
    if logits.shape[1:] == (height, width):
        return logits.max(0).indices
    best = logits.new_full((height, width), -torch.inf)
    winners = torch.zeros_like(best, dtype=torch.long)
    for index, plane in enumerate(logits):  # one at a time: all classes at a photo's size may not fit
        scores = F.interpolate(plane[None, None], (height, width), mode="bilinear")[0, 0]
        winners.masked_fill_(scores > best, index)
        best = torch.maximum(best, scores)
    return winners
