"""A classifier's last layer, fitted to the frozen features by ridge regression (LP-FT: Kumar and others, 2022)."""

from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn

from common.accelerator import Progress, as_saved, on_main, say
from common.augment import preprocess
from common.data import Split, ridge
from common.errors import UserError

# The same on any number of processes, so that they round alike. More would fault their memory in at each pass.
IMAGES_AT_ONCE = 4
FOLDS = 5
PENALTIES = torch.logspace(-3, 2, 11, dtype=torch.float64)  # per sample, of the features' mean variance
SHARPNESSES = torch.logspace(0, 3, 61, dtype=torch.float64)


class Fit(NamedTuple):
    state: dict[str, Tensor]  # of the head
    accuracy: float  # in cross-validation, by the classes' weights
    spread: float  # the share of the features' energy by which the images differ


def linear_head(model: Any) -> nn.Linear | None:
    head = model.get_classifier() if hasattr(model, "get_classifier") else getattr(model, "fc", None)
    return head if isinstance(head, nn.Linear) and head.bias is not None else None


def required_head(model: nn.Module) -> nn.Linear:
    if not (head := linear_head(model)):
        raise UserError(f"--head needs a model whose classifier is one linear layer, unlike {type(model).__name__}'s.")
    return head


def freeze_all_but_head(model: nn.Module) -> None:
    model.requires_grad_(False)
    required_head(model).requires_grad_(True)


def fit_head(model: nn.Module, train: Split, class_weights: Tensor, args: Namespace) -> Fit:
    """The model keeps its own head until `load_head`."""
    head = required_head(model)
    features = frozen_features(model, head, train, args)
    labels = torch.from_numpy(train.arrays["targets"][train.rows])
    weights = class_weights.cpu().double()[labels]
    fit = on_main(lambda: solve(features, labels, weights, folds_of(train), head.out_features))
    if PartialState().is_main_process:
        say(f"head    frozen features give {fit.accuracy:.1%} in cross-validation; their spread is {fit.spread:.2f}")
    return fit


def load_head(model: nn.Module, fit: Fit) -> None:
    required_head(model).load_state_dict(fit.state)


def frozen_features(model: nn.Module, head: nn.Module, split: Split, args: Namespace) -> Tensor:
    state = PartialState()
    model.to(state.device)
    features: list[Tensor] = []
    own: list[Tensor] = []
    progress = Progress(len(split), unit="image", visible=state.is_main_process)
    with head.register_forward_pre_hook(lambda _, inputs: own.append(inputs[0].cpu())), as_saved([model]):
        while progress.done < len(split):
            start = progress.done + state.process_index * IMAGES_AT_ONCE
            if len(rows := split.rows[start : start + IMAGES_AT_ONCE]):
                model(preprocess(torch.from_numpy(split.arrays["inputs"][rows]).to(state.device), args))
            gathered = gather_object(own)
            features += gathered
            progress.advance(sum(map(len, gathered)))
            progress.status("frozen features")
            own.clear()
    progress.close()
    return torch.cat(features).double()


def folds_of(split: Split) -> Tensor:
    """Each class in stretches of its stored order, since frames and copies lie side by side."""
    labels = split.arrays["targets"][split.rows]
    order = np.lexsort([split.rows, labels])
    sizes = np.bincount(labels)
    places = np.argsort(order) - (np.cumsum(sizes) - sizes)[labels]
    return torch.from_numpy((places * FOLDS // sizes[labels] + labels) % FOLDS)


def solve(features: Tensor, labels: Tensor, weights: Tensor, folds: Tensor, classes: int) -> Fit:
    """Cross-validation picks the penalty, and then the factor that makes logits of the answers."""
    targets = F.one_hot(labels, classes).double()
    answers = torch.zeros(len(PENALTIES), *targets.shape)
    for is_held in folds == folds.unique()[:, None]:
        slopes, offsets = fit_ridge(features[~is_held], targets[~is_held], weights[~is_held], PENALTIES)
        answers[:, is_held] = (features[is_held] @ slopes + offsets).float()
    best = torch.stack([(each - targets).square().sum(1) @ weights for each in answers]).argmin()
    doubt = 1 / (len(labels) + 1)  # or answers that are all right would be made ever sharper
    losses = [
        F.cross_entropy(factor * answers[best].double(), labels, label_smoothing=doubt, reduction="none") @ weights
        for factor in SHARPNESSES
    ]
    sharpness = SHARPNESSES[torch.stack(losses).argmin()]
    (slopes,), (offsets,) = fit_ridge(features, targets, weights, PENALTIES[best, None])
    accuracy = weights[answers[best].argmax(1) == labels].sum() / weights.sum()
    spread = features.var(0).sum() / features.square().mean(0).sum()
    return Fit({"weight": sharpness * slopes.T, "bias": sharpness * offsets[0]}, accuracy.item(), spread.item())


def fit_ridge(features: Tensor, targets: Tensor, weights: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes and the offsets for each penalty."""
    shares = (weights / weights.sum())[:, None]
    variance = (shares * (features - shares.T @ features).square()).sum(0).mean()
    return ridge.solve(lambda: [(features, targets, shares)], (penalties * variance + 1e-12).tolist())
