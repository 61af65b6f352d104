"""The scores of always answering the commonest class, or the training mean, and those of ridge regression."""

from typing import Any

import numpy as np
import torch

from common.data import linear
from common.data.splits import Data, Split
from common.data.summary import Counts
from common.metrics import IGNORE, ClassificationMetrics, RegressionMetrics, SegmentationMetrics

SHOWN = ("samples", "accuracy", "macro_f1", "miou", "foreground_iou", "pixel_accuracy", "dice", "rmse", "mae", "r2")


def trivial_answer(data: Data, counts: Counts) -> float:
    if data.task == "regression":
        return float(data.train.arrays["targets"][data.train.rows].mean(dtype=np.float64))
    return int(counts["train"][1:].argmax())


def by_split(data: Data, answer: Any) -> dict[str, Any]:
    """The last split is the one that a result is quoted for, so its scores also stand at the top."""
    found = {split.name: scores(data.task, data.spec, split, answer) for split in data.evaluation}
    return found and found[data.evaluation[-1].name] | found


def scores(task: str | None, spec: dict[str, Any], split: Split, answer: Any) -> dict[str, Any]:
    metrics: Any
    if task == "segmentation":
        metrics = SegmentationMetrics(spec)
        masks = split.full_masks(torch.arange(len(split)))
        true = sum(mask[mask != IGNORE].bincount(minlength=len(spec["classes"])) for mask in masks)
        is_answer = torch.arange(len(spec["classes"])) == answer
        counts = torch.stack([true, is_answer * true.sum(), is_answer * true])  # type: ignore[list-item, union-attr]
        metrics.add_measured(torch.zeros(len(split)), torch.zeros(1), counts[None])
    elif isinstance(answer, linear.Line):
        metrics = RegressionMetrics(spec)
        for rows, targets in linear.pieces(split):
            metrics.add((rows * answer.weights).sum(1) + answer.offset, targets)
    else:
        targets = torch.from_numpy(split.arrays["targets"][split.rows])
        answers = torch.full_like(targets, answer)
        if task == "regression":
            (metrics := RegressionMetrics(spec)).add(answers, targets)
        else:
            (metrics := ClassificationMetrics(spec)).add_measured(torch.zeros(1), targets, answers, torch.zeros(1))
    return {name: value for name, value in metrics.scores().items() if name in SHOWN}
