"""Exact metrics: sums over every sample, divided once at the end."""

import copy
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.accelerator import Scores
from common.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

IGNORE = -1  # the label of pixels that count for nothing
_FEW_SAMPLES = 1000  # below this, a score comes with its 95% interval
_Z = 1.96
_MOST_IN_MATRIX = 100  # classes


class Metrics:
    """A subclass passes each batch's sums to `add_sums`, and works out `scores` from `self.sums`."""

    headline: str = "loss"  # the score that the report shows first
    most_examples: int = 0

    def __init__(self, spec: dict[str, Any] | None = None) -> None:
        self.spec = spec or {}
        self.sums: dict[str, Any] = {}
        self.examples: list[tuple[Any, ...]] = []

    def add_sums(self, **amounts: Any) -> None:
        """Takes anything that has `+`: numbers, tensors, arrays, Counters, lists."""
        for name, amount in amounts.items():
            if isinstance(amount, Tensor):
                amount = amount.detach().to("cpu", torch.float64 if amount.is_floating_point() else torch.int64)
            if name not in self.sums:
                self.sums[name] = copy.copy(amount)
            elif isinstance(amount, Counter):
                self.sums[name].update(amount)  # `+` would copy all that came before
            else:
                self.sums[name] = self.sums[name] + amount

    def state_dict(self) -> dict[str, Any]:
        """So that a resume restores the sums of a training epoch."""
        return {"sums": self.sums, "examples": self.examples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _remember(self, *columns: Tensor) -> None:
        if room := self.most_examples - len(self.examples):
            self.examples += zip(*(column[:room].cpu().numpy().copy() for column in columns))

    def result(self) -> Scores:
        """For `accelerator.log`, once all that was gathered has been added: the scores, intervals and panel."""
        self.examples = self._choose_examples(self.examples)
        scores = json.loads(json.dumps(self.scores(), default=lambda value: value.tolist()))
        if not math.isfinite(loss := scores.get("loss") or 0):
            raise UserError(f"the model's loss in evaluation is {loss}: NaN or infinite. Look for NaN in the data.")
        return Scores(scores, self._interval(), self.draw if self._draws else None)

    @property
    def _draws(self) -> bool:
        return type(self).draw is not Metrics.draw

    def drawing(self, split: str) -> Callable[[Any], None] | None:
        return (lambda figure: self.draw(figure, split)) if self._draws else None

    def _choose_examples(self, examples: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        return examples[: self.most_examples]

    def scores(self) -> dict[str, Any]:
        raise NotImplementedError

    def _interval(self) -> dict[str, list[float]]:
        return {}

    def draw(self, figure: "SubFigure", split: str) -> None:
        """Override this to add a panel of your own to the report."""


class Means(Metrics):
    """The mean of each named value."""

    def add(self, **values: Any) -> None:
        for name, value in values.items():
            each = torch.as_tensor(value).detach().double()
            if each.ndim == 0 or each.numel() != len(each):
                raise UserError(
                    f"Means.add takes one value per sample, but {name} has the shape {tuple(each.shape)}. "
                    "A batch's mean would make the score depend on the batches: use reduction='none'."
                )
            self.add_sums(**{name: np.array([each.sum().item(), len(each)])})

    def scores(self) -> dict[str, Any]:
        means = {name: float(total / count) for name, (total, count) in self.sums.items() if count}
        return {"samples": int(max((count for _, count in self.sums.values()), default=0)), **means}


class ClassificationMetrics(Metrics):
    headline = "accuracy"
    most_examples = 12

    def add(self, logits: Tensor, labels: Tensor, images: Tensor, losses: Tensor | None = None) -> None:
        self.add_measured(*self.measure(logits, labels, images, losses))

    def measure(
        self, logits: Tensor, labels: Tensor, images: Tensor, losses: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Four numbers for each sample, which are far cheaper to gather than images and logits.

        `images` are for the report. `losses` has one value per sample, and is cross-entropy by default.
        """
        if losses is None:
            losses = F.cross_entropy(logits.double(), labels, reduction="none")
        predicted = logits.argmax(1)
        in_top5 = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1)
        # A few candidates for the report from each class, of the right and of the wrong ones.
        if len(self.examples) < 20 * self.most_examples:
            kept = Counter((label, label == guess) for _, label, guess in self.examples)
            wanted = math.ceil(self.most_examples / logits.shape[1])
            for index, (label, guess) in enumerate(zip(labels.tolist(), predicted.tolist())):
                if kept[label, label == guess] < wanted:
                    kept[label, label == guess] += 1
                    self.examples.append((_as_picture(images[index]), label, guess))
        return losses, labels, predicted, in_top5

    def add_measured(self, losses: Tensor, labels: Tensor, predicted: Tensor, in_top5: Tensor) -> None:
        self.add_sums(
            samples=len(labels),
            loss=losses.double().sum().item(),
            top5=in_top5.sum().item(),
            pairs=Counter(zip(labels.tolist(), predicted.tolist())),  # a confusion matrix without its zeros
        )

    def _choose_examples(self, examples: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """Half of them mistakes, if there are that many: those from the worst classes, the rest from the best."""
        true, _, hits = self._class_counts()
        worst_first = sorted(true, key=lambda label: hits[label] / true[label])
        wrong = _class_by_class([each for each in examples if each[1] != each[2]], worst_first)
        right = _class_by_class([each for each in examples if each[1] == each[2]], worst_first[::-1])
        mistakes = max(self.most_examples // 2, self.most_examples - len(right))
        return (wrong[:mistakes] + right)[: self.most_examples]

    def _interval(self) -> dict[str, list[float]]:
        """Wilson's, which holds for few samples and near 100% too."""
        if not 0 < (samples := self.sums.get("samples", 0)) < _FEW_SAMPLES or "pairs" not in self.sums:
            return {}
        hits = self._class_counts()[2].total()
        centre = (hits + _Z**2 / 2) / (samples + _Z**2)
        margin = _Z * math.sqrt(hits * (samples - hits) / samples + _Z**2 / 4) / (samples + _Z**2)
        return {"accuracy": [round(centre - margin, 4), round(centre + margin, 4)]}

    def _class_counts(self) -> tuple[Counter[int], Counter[int], Counter[int]]:
        true = Counter[int]()
        predicted = Counter[int]()
        right = Counter[int]()
        for (label, guess), count in self.sums.get("pairs", {}).items():
            true[label] += count
            predicted[guess] += count
            right[label] += count * (label == guess)
        return true, predicted, right

    def _confusion(self) -> list[list[int]] | None:
        """A row for each true class, and a column for each predicted one."""
        labels = range(len(self.spec.get("classes", [])))
        if not 0 < len(labels) <= _MOST_IN_MATRIX:
            return None
        return [[self.sums["pairs"][label, guess] for guess in labels] for label in labels]

    def scores(self) -> dict[str, Any]:
        samples = self.sums["samples"]
        true, predicted, right = self._class_counts()
        # A class that is neither present nor predicted stays out of the mean.
        f1 = {label: 2 * right[label] / (true[label] + predicted[label]) for label in sorted(true | predicted)}
        names = list(enumerate(self.spec.get("classes", [])))
        return {
            "samples": samples,
            "loss": self.sums["loss"] / samples,
            "accuracy": right.total() / samples,
            "top5_accuracy": None if 0 < len(names) <= 5 else self.sums["top5"] / samples,
            "macro_f1": sum(f1.values()) / len(f1),
            "class_recall": {name: right[label] / true[label] if true[label] else None for label, name in names},
            "class_precision": {name: right[n] / predicted[n] if predicted[n] else None for n, name in names},
            "class_f1": {name: f1.get(label) for label, name in names},
            "confusion": self._confusion(),
            "never_predicted": [name for label, name in names if true[label] and not predicted[label]],
        }

    def draw(self, figure: "SubFigure", split: str) -> None:
        from common.metrics import panels  # matplotlib is slow to import

        panels.classification(figure, self, split)


class SegmentationMetrics(Metrics):
    """The loss is taken at the training size, the other scores on the masks at their own size."""

    headline = "miou"
    most_examples = 3

    def measure(
        self, logits: Tensor, masks: Tensor, images: Tensor, full_masks: Sequence[Tensor], losses: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's summed loss, labelled pixels and pixel counts, which are far cheaper to gather than logits."""
        if len(self.examples) < self.most_examples:  # one per batch: neighbours are often frames of one scene
            self._remember(images[:1], masks[:1], logits[:1].argmax(1))
        counts = [
            _pixel_counts(class_map(scores, *truth.shape), truth.to(logits.device), len(scores))
            for scores, truth in zip(logits, full_masks)
        ]
        return losses.double().flatten(1).sum(1), (masks != IGNORE).flatten(1).sum(1), torch.stack(counts)

    def add(self, logits: Tensor, masks: Tensor, images: Tensor, full_masks: Sequence[Tensor]) -> None:
        losses = F.cross_entropy(logits, masks.long(), ignore_index=IGNORE, reduction="none")
        self.add_measured(*self.measure(logits, masks, images, full_masks, losses))

    def add_measured(self, losses: Tensor, pixels: Tensor, counts: Tensor) -> None:
        self.add_sums(samples=len(losses), loss=losses.sum().item(), loss_pixels=pixels.sum().item())
        for of_image in counts.cpu().numpy():
            true, predicted, both = of_image
            is_few = len(self.sums.get("by_image", [])) < _FEW_SAMPLES
            self.add_sums(true=true, predicted=predicted, both=both, by_image=[of_image] if is_few else [])

    def scores(self) -> dict[str, Any]:
        both = self.sums["both"]
        true = self.sums["true"]
        union = true + self.sums["predicted"] - both
        # A class that is neither present nor predicted has no IoU, and stays out of the mean.
        iou = [float(shared / either) if either else None for shared, either in zip(both, union)]
        defined = [value for value in iou if value is not None]
        dice = [value and 2 * value / (1 + value) for value in iou]
        return {
            "samples": self.sums["samples"],
            "loss": self.sums["loss"] / max(1, self.sums["loss_pixels"]),
            "miou": sum(defined) / max(1, len(defined)),
            **({"foreground_iou": iou[int(true[1] <= true[0])]} if len(iou) == 2 else {}),
            "pixel_accuracy": float(both.sum() / max(1, true.sum())),
            "dice": sum(filter(None, dice)) / max(1, len(defined)),
            "class_iou": dict(zip(self.spec["classes"], iou)),
            "class_dice": dict(zip(self.spec["classes"], dice)),
            "never_predicted": np.array(self.spec["classes"], object)[
                (true > 0) & (self.sums["predicted"] == 0)
            ].tolist(),
        }

    def _interval(self) -> dict[str, list[float]]:
        if not 2 < len(self.sums.get("by_image", [])) < _FEW_SAMPLES:
            return {}
        by_image = np.stack(self.sums["by_image"])
        true, predicted, both = (by_image.sum(0) - by_image).transpose(1, 0, 2)
        union = true + predicted - both
        without_each = (both / union.clip(min=1)).sum(1) / (union > 0).sum(1).clip(min=1)
        return {"miou": _jackknife(self.scores()["miou"], without_each, lowest=0)}

    def draw(self, figure: "SubFigure", split: str) -> None:
        from common.metrics import panels  # matplotlib is slow to import

        panels.segmentation(figure, self, split)


class RegressionMetrics(Metrics):
    """Takes scaled values, as the model sees them. Only the loss stays in those units."""

    headline = "r2"
    most_examples = 2000

    def add(self, predictions: Tensor, targets: Tensor, losses: Tensor | None = None) -> None:
        """`losses` has one value per sample, and is the squared error by default."""
        if predictions.numel() != targets.numel() or targets.numel() != len(targets):
            raise UserError(
                f"expected one prediction for each target, not {tuple(predictions.shape)} for {tuple(targets.shape)}."
            )
        predictions = predictions.flatten()
        targets = targets.flatten()
        errors = predictions.double() - targets
        values = targets.double()
        if losses is None:
            losses = (as_learnt(predictions.double(), self.spec) - as_learnt(values, self.spec)).square()
        self.add_sums(loss=losses.double().sum().item())
        self.add_sums(samples=len(targets), squared=errors.square().sum().item(), absolute=errors.abs().sum().item())
        self.add_sums(target=values.sum().item(), target_squared=values.square().sum().item())
        self._remember(targets, predictions)

    def scores(self) -> dict[str, Any]:
        samples = self.sums["samples"]
        unit = self.spec["target"]["std"]
        spread = self.sums["target_squared"] - self.sums["target"] ** 2 / samples
        varies = spread > 1e-12 * self.sums["target_squared"]
        return {
            "samples": samples,
            "loss": self.sums.get("loss", self.sums["squared"]) / samples,
            "rmse": unit * (self.sums["squared"] / samples) ** 0.5,
            "mae": unit * self.sums["absolute"] / samples,
            "r2": 1 - self.sums["squared"] / spread if varies else None,
        }

    def _interval(self) -> dict[str, list[float]]:
        samples = len(self.examples)
        r2 = self.scores().get("r2")
        if not 3 < samples < _FEW_SAMPLES or r2 is None:
            return {}
        targets, predictions = np.array(self.examples, dtype=float).T
        errors = (predictions - targets) ** 2
        deviations = (targets - targets.mean()) ** 2
        spreads = (deviations.sum() - deviations * samples / (samples - 1)).clip(min=1e-12)
        return {"r2": _jackknife(r2, 1 - (errors.sum() - errors) / spreads, lowest=-math.inf)}

    def draw(self, figure: "SubFigure", split: str) -> None:
        from common.metrics import panels  # matplotlib is slow to import

        panels.regression(figure, self, split)


def as_learnt(values: Tensor, spec: dict[str, Any]) -> Tensor:
    """Scaled targets, on the log scale if the target is learnt on one."""
    if not (log := spec["target"].get("log")):
        return values
    return (values.clamp(min=1e-30).log() - log["mean"]) / log["std"]


def _as_picture(image: Tensor) -> np.ndarray:
    """Pixels (H, W, C) as they are, or a model's input (C, H, W) stretched from black to white."""
    if image.is_floating_point() and image.ndim == 3 and len(image) in (1, 3):
        image = image - image.min()
        image = (255 * image / image.max().clamp(min=1e-12)).permute(1, 2, 0).to(torch.uint8)
    return image.cpu().numpy().copy()


def _jackknife(score: float, without_each: np.ndarray, lowest: float) -> list[float]:
    """From the score as it would be without each sample in turn."""
    margin = _Z * math.sqrt((len(without_each) - 1) * without_each.var())
    return [round(max(lowest, score - margin), 4), round(min(1.0, score + margin), 4)]


def _class_by_class(examples: list[tuple[Any, ...]], labels: list[int]) -> list[tuple[Any, ...]]:
    """The first example of each class, then the second of each, and so on."""
    by_class: dict[int, list[tuple[Any, ...]]] = {label: [] for label in labels}
    for example in examples:
        by_class[example[1]].append(example)
    return [each for turn in itertools.zip_longest(*by_class.values()) for each in turn if each is not None]


def _pixel_counts(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """The labelled pixels of each class: true, predicted, and both. In pieces, since a photo has many."""
    counts = torch.zeros(3, classes, dtype=torch.long, device=truth.device)
    for guesses, labels in zip(predicted.flatten().split(2**20), truth.flatten().split(2**20)):
        guesses = guesses[labels != IGNORE]
        labels = labels[labels != IGNORE]
        counts += torch.stack([ids.bincount(minlength=classes) for ids in (labels, guesses, labels[labels == guesses])])
    return counts


def class_map(logits: Tensor, height: int, width: int) -> Tensor:
    """The winning class at each pixel, with the logits (C, h, w) resized to the given size."""
    if logits.shape[1:] == (height, width):
        return logits.max(0).indices
    best = logits.new_full((height, width), -torch.inf)
    winners = torch.zeros_like(best, dtype=torch.long)
    for index, plane in enumerate(logits):  # one at a time: all classes at a photo's size may not fit
        scores = F.interpolate(plane[None, None], (height, width), mode="bilinear")[0, 0]
        winners.masked_fill_(scores > best, index)
        torch.maximum(best, scores, out=best)
    return winners
