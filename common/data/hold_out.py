"""Which training samples are held out for validation, so that nothing of them is seen in training."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from common.data.read_options import ReadOptions
from common.data.spread import spread_classes
from common.errors import UserError

SPLIT_SEED = 42  # not --seed, so that runs with different seeds are scored on the same samples
DEFAULT_SHARE = 0.2
WORD = re.compile(r"\d+|[^\W\d_]+")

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


def draw(arrays: Arrays, options: ReadOptions, is_published: bool = False) -> tuple[np.ndarray, np.ndarray, str]:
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
        distinct, numbers = np.unique(groups, return_inverse=True)
        held = by_key(shuffled(np.arange(len(distinct)))[numbers], share, options.fold)
        how = f"whole groups by {options.group_by}"
    elif "trait_order" in arrays:
        held = by_key(arrays["trait_order"], share, options.fold)
        how = "a stretch of time" if options.fold else "the latest rows"
    elif files and options.group_by != "none":
        held = join_equal(by_name(files, arrays["targets"], share, options), arrays)
        how = "neighbours by name"
    else:
        kept_rows, held_rows = at_random(arrays, share, not options.fold, options.fold)
        if is_published:
            return kept_rows, held_rows, "at random"
        held = join_equal(np.isin(np.arange(count), held_rows), arrays)
        how = "at random"
    if not 0 < held.sum() < count:
        raise UserError(f"{options.data} has too few samples or groups to hold out {how}. See --group-by and --fold.")
    return order[~held[order]], order[held[order]], how + (", fold {}/{}".format(*options.fold) if options.fold else "")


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


def file_names(arrays: Arrays) -> list[str]:
    if "names" not in arrays or arrays["inputs"].ndim < 4 or arrays["names"][:11].tobytes() == b'"train row ':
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
    """Each sample goes where the first of its equals is."""
    if "trait_hash" not in arrays:
        return held
    _, first, kind = np.unique(arrays.get("trait_equal", arrays["trait_hash"]), return_index=True, return_inverse=True)
    joined = held[first][kind]
    if len(first) > 1 and not 0 < joined.sum() < len(joined):
        return kind == kind[held.argmax()]
    return joined if len(first) > 1 else held


def by_name(files: list[str], targets: np.ndarray, share: float, options: ReadOptions) -> np.ndarray:
    """One stretch of each class. Frames, slices and augmented copies have names that begin alike."""
    held = np.zeros(len(files), bool)
    by_class: dict[int, list[int]] = {}
    for row in sorted(
        range(len(files)), key=lambda row: re.sub(r"\d+", lambda digits: digits[0].zfill(20), files[row])
    ):
        by_class.setdefault(int(targets[row]) if targets.ndim == 1 else 0, []).append(row)
    for rows in by_class.values():
        shared = np.array([-1, *words_in_common([files[row] for row in rows]), -1])  # at each place for a cut
        if options.fold:
            fold, folds = options.fold
            start, end = (
                cut_near(shared, number * len(rows) / folds, 0.45 * len(rows) / folds) for number in (fold - 1, fold)
            )
        else:
            start, end = stretch(shared, max(1, round(share * len(rows))))
        held[rows[start:end]] = True
    return held


def words_in_common(names: list[str]) -> Iterator[int]:
    for first, second in itertools.pairwise(map(WORD.findall, names)):
        yield next((number for number, pair in enumerate(zip(first, second)) if pair[0] != pair[1]), len(first))


def cut_near(shared: np.ndarray, place: float, reach: float) -> int:
    distances = np.abs(np.arange(len(shared)) - place)
    near = np.flatnonzero(distances <= max(reach, 0.5))
    return int(near[np.lexsort((distances[near], shared[near]))[0]])


def stretch(shared: np.ndarray, size: int) -> tuple[int, int]:
    """Of about this size, between the names that differ most. The last of those that do equally well."""
    count = len(shared) - 1
    for level in np.unique(shared):
        cuts = np.flatnonzero(shared <= level)
        above = np.searchsorted(cuts, cuts + size).clip(max=len(cuts) - 1)
        starts = np.repeat(cuts, 2)
        ends = cuts[np.column_stack([above - 1, above]).ravel()]
        sizes = ends - starts
        fits = np.flatnonzero((2 * sizes > size) & (sizes <= max(size, min(2.5 * size, count / 2))) & (sizes < count))
        if len(fits):
            best = fits[::-1][np.abs(sizes[fits[::-1]] - size).argmin()]
            return starts[best], ends[best]
    return 0, 0  # a class of one image
