"""Which training samples are held out for validation, so that nothing of them is seen in training."""

import json
import os
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from common.data.images import copies
from common.data.read_options import ReadOptions
from common.data.spread import spread_classes
from common.errors import UserError

SPLIT_SEED = 42  # not --seed, so that runs with different seeds are scored on the same samples
DEFAULT_SHARE = 0.2
STRETCHES = 5
FEWEST_SUBJECTS = 10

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
        groups = with_copies(np.unique(groups, return_inverse=True)[1], arrays)
        distinct, numbers = np.unique(groups, return_inverse=True)
        held = by_key(shuffled(np.arange(len(distinct)))[numbers], share, options.fold)
        how = f"whole groups by {options.group_by}"
    elif "trait_order" in arrays:
        held = by_key(arrays["trait_order"], share, options.fold)
        how = "a stretch of time" if options.fold else "the latest rows"
    elif files and options.group_by != "none":
        held = join_equal(by_name(files, arrays, share, options.fold), arrays)
        how = "stretches of names"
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


def join_equal(held: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Each sample goes where one of its equals is: any, since the first may always be of the same exposure."""
    if "trait_hash" not in arrays:
        return held
    _, kind = np.unique(arrays.get("trait_equal", arrays["trait_hash"]), return_inverse=True)
    order = np.arange(len(held))
    if has_images(arrays):
        np.random.RandomState(SPLIT_SEED).shuffle(order)  # not `shuffled`, whose first ones are all trained on
    first = order[np.unique(kind[order], return_index=True)[1]]
    joined = held[first][kind]
    if len(first) > 1 and not 0 < joined.sum() < len(joined):
        return kind == kind[held.argmax()]
    return joined if len(first) > 1 else held


def by_name(files: list[str], arrays: Arrays, share: float, fold: Any) -> np.ndarray:
    """Stretches of names, spread through each class. Frames, slices and augmented copies have names side by side."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), file) for file in files]
    rows = sorted(range(len(files)), key=padded.__getitem__)
    labels = arrays["targets"].tolist() if arrays["targets"].ndim == 1 else [0] * len(files)
    levels = [list(map(os.path.dirname, files)), list(map(family_of, files))]
    start, end = ((fold[0] - 1) / fold[1], fold[0] / fold[1]) if fold else (1 - share, 1)
    held = np.zeros(len(files), bool)
    for units in (each for of_class in grouped(rows, labels).values() for each in series(of_class, levels)):
        shares = np.array([len(unit) for unit in units]) / sum(map(len, units))
        stretches = 1 if is_video(units, arrays["inputs"]) else min(STRETCHES, max(1, len(units) // 5))
        places = (np.cumsum(shares) - shares / 2) * stretches % 1
        is_chosen = (start <= places) & (places < end)
        if not fold and len(units) > 1 and not 0 < shares[is_chosen].sum() <= 2 * share:  # a few uneven units
            is_chosen = np.arange(len(units)) == np.abs(shares - share).argmin()
        held[[row for unit, chosen in zip(units, is_chosen) if chosen for row in unit]] = True
    return held


def grouped(rows: list[int], keys: list[Any]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for row in rows:
        groups[keys[row]].append(row)
    return groups


def series(rows: list[int], levels: list[list[str]]) -> list[list[list[int]]]:
    """Each series gives its share, and is made of units that stay whole. `levels` are the folders, then the families.

    Many of them, or numbered ones, are subjects. A few that have only words are kinds, such as crack and dent.
    """
    if not levels:
        return [[[row] for row in rows]]
    groups = grouped(rows, levels[0])
    are_numbered = len(groups) > 2 and all(re.search(r"\d", os.path.basename(name)) for name in groups)
    if are_numbered or len(groups) >= FEWEST_SUBJECTS:
        return [list(groups.values())]
    return [each for group in groups.values() for each in series(group, levels[1:])]


def family_of(file: str) -> str:
    """All before its last number, as patient3_slice is of patient3_slice12.png, or before Roboflow's hash."""
    source, is_copy, _ = file.partition(".rf.")
    return source if is_copy else re.sub(r"\d+\D*$|[^/\d]+$", "", os.path.splitext(file)[0])


def is_video(units: list[list[int]], images: np.ndarray) -> bool:
    """Whether neighbours look more alike than strangers do. Each end of a stretch then leaks, so there is only one."""
    if len(units) < 10:
        return False
    places = np.unique(np.linspace(0, len(units) - 2, 100, dtype=int))
    own, neighbours, strangers = (
        copies.thumbnails(images[[units[place][0] for place in (places + step) % len(units)]]).float()
        for step in (0, 1, len(units) // 2)
    )
    return bool(((own * neighbours).sum((1, 2)) > (own * strangers).sum((1, 2))).float().mean() > 0.85)


def with_copies(groups: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Groups that share an image become one, unless that leaves hardly any."""
    if not has_copies(arrays):
        return groups
    joined = copies.components(len(groups), np.column_stack([groups, groups[arrays["trait_equal"]]]))[groups]
    return joined if 2 * np.bincount(joined).max() <= len(groups) else groups
