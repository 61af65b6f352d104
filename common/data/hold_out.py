"""Which training samples are held out for validation, so that nothing of them is seen in training."""

import json
import re
from functools import partial
from typing import Any

import numpy as np
import torch

from common.data.images import copies, families, splitter
from common.data.read_options import ReadOptions
from common.data.spread import spread_classes
from common.errors import UserError

SPLIT_SEED = 42  # not --seed, so that runs with different seeds are scored on the same samples
DEFAULT_SHARE = 0.2
MOST_SHARED = 0.1  # of the different images. If several subjects have more, their names tell exposures or the like.

Arrays = dict[str, np.ndarray]


def is_needed(splits: list[str], options: ReadOptions) -> bool:
    is_asked = options.fold or options.order_by or options.group_by not in (None, "none")
    if is_asked and "validation" in splits and not options.is_scoring:
        raise UserError(
            f"{options.data} has a validation split, so --fold, --group-by and --order-by have nothing to do."
        )
    if options.val_fraction == 0 and not options.fold:
        return False
    return "validation" not in splits and bool(is_asked or options.val_fraction or "test" not in splits)


def draw(arrays: Arrays, options: ReadOptions) -> tuple[np.ndarray, np.ndarray, str]:
    """The rows to train on and to hold out, each shuffled, and how they were drawn."""
    count = len(arrays["targets"])
    if count < 2:
        raise UserError(f"{options.data} has one sample: too few to train on some and evaluate on others.")
    share = max(options.val_fraction or DEFAULT_SHARE, min(DEFAULT_SHARE, options.least_held_out / count))
    order = shuffled(np.arange(count))
    files = file_names(arrays)
    groups = arrays.get("trait_group")
    if groups is None and options.group_by not in (None, "none"):
        groups = groups_by_name(files, options.group_by or "")

    if groups is not None:
        distinct, groups = np.unique(groups, return_inverse=True)
        if has_images(arrays):
            units = with_copies(groups, arrays)
            held = by_units(groups if units is None else units, [], arrays, share, options.fold)
        else:
            held = by_key(shuffled(np.arange(len(distinct)))[groups], share, options.fold)
        how = f"whole groups by {options.group_by}"
    elif "trait_order" in arrays:
        held = by_key(arrays["trait_order"], share, options.fold)
        how = "a stretch of time" if options.fold else "the latest rows"
    elif files and options.group_by != "none":
        held = by_units(*units_by_name(files, arrays), arrays, share, options.fold)
        how = "subjects or stretches of names"
    else:
        kept_rows, held_rows = at_random(arrays, share, not options.fold, options.fold)
        if "trait_published" in arrays:
            return kept_rows, held_rows, "at random"
        held = join_equal(np.isin(np.arange(count), held_rows), arrays)
        how = "at random"
    kept = ~held
    if groups is not None and has_copies(arrays):  # an image that most groups share has not joined them
        kept &= ~np.isin(arrays["trait_equal"], arrays["trait_equal"][held])
    if not (held.any() and kept.any()):
        raise UserError(f"{options.data} has too few samples or groups to hold out {how}. See --group-by and --fold.")
    return order[kept[order]], order[held[order]], how + (", fold {}/{}".format(*options.fold) if options.fold else "")


def at_random(arrays: Arrays, share: float, spreads: bool, fold: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """With `spreads`, both sides get every class that they can."""
    order = shuffled(np.arange(len(arrays["targets"])))
    held = by_key(np.argsort(order), share, fold)
    kept_rows = order[~held[order]]
    held_rows = order[held[order]]
    if spreads and arrays["targets"].dtype.kind == "i":
        spread_classes(arrays["targets"], kept_rows, held_rows)
    return kept_rows, held_rows


def shuffled(rows: np.ndarray) -> np.ndarray:
    """In the order of `torch.utils.data.random_split`."""
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(SPLIT_SEED)).numpy()]


def has_images(arrays: Arrays) -> bool:
    return "inputs" in arrays and arrays["inputs"].ndim == 4


def has_copies(arrays: Arrays) -> bool:
    return has_images(arrays) and "trait_equal" in arrays


def file_names(arrays: Arrays) -> list[str]:
    if "trait_files" not in arrays:
        return []
    return json.loads(b"[" + b",".join(arrays["names"].tobytes().splitlines()) + b"]")


def groups_by_name(files: list[str], expression: str) -> np.ndarray:
    try:
        matches = [re.search(expression, file) for file in files]
    except re.error as error:
        raise UserError(f"--group-by {expression} is no column, and no regular expression: {error}.") from None
    if not (files and all(matches)):
        unmatched = files[matches.index(None)] if files else "samples that have no file names"
        raise UserError(
            f"--group-by {expression} is no column, and as a regular expression it does not match {unmatched}."
        )
    return np.array([repr(match.groups() or match[0]) for match in matches if match])


def by_key(keys: np.ndarray, share: float, which_fold: Any = None) -> np.ndarray:
    """Those with the largest keys, or a fold's. Samples with the same key stay together."""
    _, ranks, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    before = np.cumsum(sizes) - sizes
    if which_fold:
        fold, folds = which_fold
        return ((before + sizes / 2) * folds // len(keys) == fold - 1)[ranks]
    wanted = len(keys) - max(1, round(len(keys) * share))
    return ranks >= max(1, int(np.abs(before - wanted).argmin()))


def leaders(arrays: Arrays) -> np.ndarray:
    """For each sample, one of its equals: any, since the first may always be of the same exposure."""
    _, kind = np.unique(arrays.get("trait_equal", arrays["trait_hash"]), return_inverse=True)
    order = np.arange(len(kind))
    if has_images(arrays):
        np.random.RandomState(SPLIT_SEED).shuffle(order)  # not `shuffled`, whose first ones are all trained on
    firsts = order[np.unique(kind[order], return_index=True)[1]]
    return firsts[kind] if len(firsts) > 1 else np.arange(len(kind))  # where all are equal, the checks say why


def join_equal(held: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Each sample goes where its leader is."""
    if "trait_hash" not in arrays:
        return held
    followed = leaders(arrays)
    joined = held[followed]
    return joined if 0 < joined.sum() < len(joined) else followed == followed[held.argmax()]


def labels_of(arrays: Arrays) -> np.ndarray:
    """Masks count as one class."""
    return arrays["targets"] if arrays["targets"].ndim == 1 else np.zeros(len(arrays["targets"]), int)


def units_by_name(files: list[str], arrays: Arrays) -> tuple[np.ndarray, list[families.Series]]:
    read_names = partial(families.read_names, files, labels_of(arrays), arrays["inputs"])
    subjects, series = read_names()
    if (units := with_copies(subjects, arrays)) is not None:
        return units, series
    followed = leaders(arrays)
    shared = np.unique(followed[subjects != subjects[followed]])
    if len(shared) > MOST_SHARED * len(np.unique(followed)):
        subjects, series = read_names(has_subjects=False)
    return subjects[followed], series


def with_copies(groups: np.ndarray, arrays: Arrays) -> np.ndarray | None:
    """Groups that share an image become one. None if that leaves hardly any."""
    joined = copies.components(len(groups), np.column_stack([groups, groups[leaders(arrays)]]))[groups]
    return joined if 2 * np.bincount(joined).max() <= len(groups) else None


def by_units(units: np.ndarray, series: list[families.Series], arrays: Arrays, share: float, fold: Any) -> np.ndarray:
    shares = np.full(fold[1], 1 / fold[1]) if fold else np.array([1 - share, share])
    labels = labels_of(arrays)
    if arrays["targets"].ndim > 1:  # masks have no class, but each kind gives its share
        for number, each in enumerate(series, 1):
            labels[each.rows] = number
    sides = splitter.split(units, labels, series, shares)
    return sides == (fold[0] - 1 if fold else 1)
