"""Which of a table's columns a model relies on, and whether a few of them give the target away."""

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn

from common.accelerator import as_saved
from common.data.splits import Data, Split
from common.metrics import as_learnt

WORK_SHARE = 0.125  # of the rows that training has passed forward and back
FREE_VALUES = 2**18  # so many are predicted in no time
ROWS_PER_COLUMN = 256, 8192  # fewest and most; a small split is shuffled several times
ROWS_AT_ONCE = 512
GIVEN_AWAY = 0.999  # R²
MOST_GIVING = 5  # columns
MOST_TRIED = 30  # features


def importance(model: nn.Module, data: Data, rows_trained: int) -> dict[str, float | None]:
    """By how much R² falls on the scored rows when a column is shuffled, largest first. Every process takes part.

    Where the columns are too many for the time, those with the least weight in the line get None.
    """
    spans = data.feature_spans
    work = max(int(WORK_SHARE * rows_trained), FREE_VALUES // data.spec["features"])
    wanted = int(np.clip(work // len(spans), *ROWS_PER_COLUMN))
    features, targets = some_rows(data.evaluation[-1], wanted)
    if not targets.std(correction=0) > 0:
        return {}
    repeats = min(20, wanted // len(targets))
    generator = torch.Generator().manual_seed(0)
    donors = torch.cat([torch.randperm(len(targets), generator=generator) for _ in range(repeats)])
    by_weight = sorted(range(len(spans)), key=lambda column: -data.line.weights[spans[column]].norm())
    state = PartialState()

    def unexplained(rows: Tensor) -> float:
        predictions = torch.cat([model(each.to(state.device)).cpu() for each in rows.split(ROWS_AT_ONCE)])
        return (
            (predictions.double().view(-1, len(targets)) - targets).square().mean() / targets.var(correction=0)
        ).item()

    falls = []
    with as_saved([model]):
        before = unexplained(features)
        for column in by_weight[: max(1, work // len(donors))][state.process_index :: state.num_processes]:
            rows = features.repeat(repeats, 1)
            rows[:, spans[column]] = features[donors, spans[column]]
            falls.append((unexplained(rows) - before, column))
    names = [column["name"] for column in data.spec["columns"]]
    measured = {names[column]: round(fall, 4) for fall, column in sorted(gather_object(falls), reverse=True)}
    return measured | {name: None for name in names if name not in measured}


def some_rows(split: Split, most: int) -> tuple[Tensor, Tensor]:
    rows = split.rows[np.linspace(0, len(split) - 1, min(most, len(split)), dtype=int)]
    return torch.from_numpy(split.arrays["inputs"][rows]), torch.from_numpy(split.arrays["targets"][rows]).double()


def giving_away(data: Data) -> list[str]:
    """The few columns on which a line through training rows predicts the scored rows all but exactly."""
    features, targets = some_rows(data.train, 1000)
    new_features, new_targets = some_rows(data.evaluation[-1], 1000)
    scales = [(targets, new_targets)]
    if "log" in data.spec["target"]:
        scales.append((as_learnt(targets, data.spec), as_learnt(new_targets, data.spec)))
    for known, new in scales:
        chosen = fewest_features(features.double(), known)
        line = torch.linalg.lstsq(with_ones(features[:, chosen]), known[:, None], driver="gelsd").solution
        errors = with_ones(new_features[:, chosen]) @ line[:, 0] - new
        is_given_away = errors.square().mean() < (1 - GIVEN_AWAY) * new.var(correction=0)
        spans = zip(data.spec["columns"], data.feature_spans)
        names = [column["name"] for column, span in spans if any(span.start <= each < span.stop for each in chosen)]
        if is_given_away and len(names) <= MOST_GIVING:
            return names
    return []


def with_ones(features: Tensor) -> Tensor:
    return torch.column_stack([features.double(), torch.ones(len(features))])


def fewest_features(features: Tensor, targets: Tensor) -> list[int]:
    """Forward selection until they give the targets, and then without those that later ones have made idle."""
    features = features - features.mean(0)
    targets = targets - targets.mean()
    enough = (1 - GIVEN_AWAY) * targets.square().sum()
    chosen: list[int] = []
    rest = features.clone()  # what the chosen ones leave of each
    errors = targets.clone()
    for _ in range(min(MOST_TRIED, features.shape[1], len(targets) // 3)):
        sizes = rest.square().sum(0) + 1e-6
        best = int(((errors @ rest).square() / sizes).argmax())
        direction = rest[:, best] / sizes[best].sqrt()
        errors -= direction * (direction @ errors)
        rest.addr_(direction, direction @ rest, alpha=-1)
        chosen.append(best)
        if errors.square().sum() < enough:
            break
    else:
        return []
    for feature in list(chosen):
        if others := [each for each in chosen if each != feature]:
            line = torch.linalg.lstsq(features[:, others], targets[:, None], driver="gelsd").solution
            if (features[:, others] @ line[:, 0] - targets).square().sum() < enough:
                chosen = others
    return chosen
