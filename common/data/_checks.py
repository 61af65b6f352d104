"""Checks on the decoded splits, whatever they were read from. Each is a function in CHECKS."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from common.data import folders
from common.data._summary import class_counts
from common.data.splits import Data, Split
from common.errors import _some

Summary = dict[str, Any]


class Finding(NamedTuple):
    text: str
    fatal: bool = False  # it cannot be right; otherwise it may be


def _examples(split: Split, chosen: np.ndarray) -> str:
    return _some(Split(split.name, split.arrays, split.rows[chosen])._names(), 3)


def flat_images(data: Data, summary: Summary) -> Iterator[Finding]:
    for split in [data.train, *data.evaluation] if "trait_contrast" in data.train.arrays else []:
        contrast = split.arrays["trait_contrast"][split.rows]
        if (flat := contrast == 0).mean() > 0.02:
            alike = len(np.unique(split.arrays["trait_hash"][split.rows][flat])) == 1
            yield Finding(
                f"{flat.sum():,} of the {len(split):,} {split.name} images decode to one flat colour: "
                f"{_examples(split, flat)}. If a band such as infrared is marked as alpha, save the images without it.",
                fatal=alike and flat.mean() > 0.9 and split is data.train,
            )
        elif np.median(contrast) < 8:
            yield Finding(
                f"most {split.name} images span fewer than 8 of the 256 grey levels. See them with --check-data."
            )


def classes_in_common(data: Data, summary: Summary) -> Iterator[Finding]:
    if not (names := data.spec.get("classes")):
        return
    trained = class_counts(data.train, len(names))[1:] > 0
    if "mask_ids" in data.spec and trained.sum() < 2:
        yield Finding("the training masks hold fewer than two classes.", fatal=True)
    for split in data.evaluation:
        present = class_counts(split, len(names))[1:] > 0
        untrained = _some([name for name, lacking in zip(names, present & ~trained) if lacking])
        if not (present & trained).any():
            yield Finding(
                f"the {split.name} split ({untrained or 'all unlabelled'}) shares no class with the training split. "
                "Give its classes the same names, or move it away.",
                fatal=split.arrays is not data.train.arrays,
            )
        elif untrained:
            yield Finding(f"these classes of the {split.name} split have no training samples: {untrained}.")


def splits_inside_training(data: Data, summary: Summary) -> Iterator[Finding]:
    if "classes" not in data.spec or "names" not in data.train.arrays:
        return
    some = Split("train", data.train.arrays, data.train.rows[:: 1 + len(data.train) // 5000])
    parts = {part for name in some._names() for part in PurePath(name).parts[:-1]} - set(data.spec["classes"])
    if len(inside := folders._name_splits(parts)) > 1:
        yield Finding(
            f"the training split includes folders named {_some(list(inside))}, so it would train on what is meant for "
            "scoring. Put the splits above the classes, use {split} in --images and --masks, or rename the folders.",
            fatal=True,
        )


def ignored_share(data: Data, summary: Summary) -> Iterator[Finding]:
    if (share := summary.get("ignored_share", 0)) > 0.3:
        yield Finding(f"{share:.0%} of the training pixels are ignored. If 255 is a class, pass --keep-255.")


def uneven_classes(data: Data, summary: Summary) -> Iterator[Finding]:
    counts = [count for count in summary.get("class_counts", {}).values() if count]
    if counts and max(counts) >= 10 * min(counts):
        yield Finding(
            f"the classes are far from even, from {max(counts):,} training images down to {min(counts):,}, so accuracy "
            "mostly measures the large ones. Look at macro_f1, and consider --class-balance 1."
        )


def repeated_samples(data: Data, summary: Summary) -> Iterator[Finding]:
    for split in data.evaluation if "trait_hash" in data.train.arrays else []:
        trained, scored = (
            np.sort(data.train.arrays["trait_hash"][data.train.rows]),
            split.arrays["trait_hash"][split.rows],
        )
        if (seen := trained[np.searchsorted(trained, scored) % len(trained)] == scored).any():
            yield Finding(
                f"{seen.sum():,} of the {len(split):,} {split.name} samples are also in the training split, which "
                f"flatters the scores: {'rows ' * ('columns' in data.spec)}{_examples(split, seen)}."
            )


CHECKS = (flat_images, classes_in_common, splits_inside_training, ignored_share, uneven_classes, repeated_samples)


def findings(data: Data, summary: Summary) -> Iterator[Finding]:
    for check in CHECKS:
        yield from check(data, summary)
