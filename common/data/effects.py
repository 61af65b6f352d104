"""Target encoding: a column of many categories is one feature, each category's effect on the target."""

from typing import Any

import numpy as np
import torch

from common.data import hold_out
from common.data.splits import Data
from common.metrics import as_learnt

FOLDS = 5
PRIOR_ROWS = 2  # without an effect, which keep a rare category near 0


def effects(codes: np.ndarray, targets: np.ndarray, categories: int) -> np.ndarray:
    """For each category, and last a 0 for the code -1, which stands for a gap or an unseen one."""
    is_known = codes >= 0
    centred = targets - targets.sum() / max(1, len(targets))
    sums = np.bincount(codes[is_known], centred[is_known], categories + 1)
    return sums / (np.bincount(codes[is_known], minlength=categories + 1) + PRIOR_ROWS)


def cross_fit(data: Data, is_fitted_elsewhere: bool) -> None:
    """Gives each row that the effects were fitted to the effects of the other folds, which its own target is not in.

    A group, or a set of equal rows, lies in one fold.
    """
    arrays = data.train.arrays
    if "trait_codes" not in arrays:
        return
    rows = data.train.rows
    if is_fitted_elsewhere:
        rows = rows[np.isin(data.train.hashes, data.seen_before)]
    keys = arrays.get("trait_group", arrays["trait_equal"])[rows]
    _, first, units = np.unique(keys, return_index=True, return_inverse=True)
    folds = hold_out.shuffled(np.arange(len(rows)))[first][units] % FOLDS  # by place: a hash would follow the target
    targets = as_learnt(torch.from_numpy(arrays["targets"][rows]).double(), data.spec).numpy()
    arrays["inputs"] = inputs = arrays["inputs"].copy()
    for (feature, column), codes in zip(encoded_columns(data), arrays["trait_codes"][rows].T):
        for fold in range(FOLDS):
            is_inside = folds == fold
            of_others = effects(codes[~is_inside], targets[~is_inside], len(column["categories"]))
            inputs[rows[is_inside], feature] = of_others[codes[is_inside]]


def encoded_columns(data: Data) -> list[tuple[int, dict[str, Any]]]:
    spans = zip(data.feature_spans, data.spec["columns"])
    return [(span.start, column) for span, column in spans if "effects" in column]
