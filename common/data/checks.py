"""Checks on the decoded splits, whatever they were read from. Each is a function in CHECKS."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from common.data import folders
from common.data.images.listings import ONE_CLASS
from common.data.read_options import ReadOptions
from common.data.splits import Data, Split
from common.data.summary import Counts
from common.errors import a_few


class Finding(NamedTuple):
    text: str
    fatal: bool = False  # it cannot be right; otherwise it may be
    accept: str = ""  # it stops the run, unless --accept has this name


def examples(split: Split, chosen: np.ndarray) -> str:
    return a_few(Split(split.name, split.arrays, split.rows[chosen]).names(), 3)


def flat_images(data: Data, counts: Counts) -> Iterator[Finding]:
    if "trait_contrast" not in data.train.arrays:
        return
    for split in data.train, *data.evaluation:
        contrast = split.arrays["trait_contrast"][split.rows]
        if (flat := contrast == 0).mean() > 0.02:
            alike = len(np.unique(split.arrays["trait_hash"][split.rows][flat])) == 1
            yield Finding(
                f"{flat.sum():,} of the {len(split):,} {split.name} images decode to one flat colour: "
                f"{examples(split, flat)}. If a band such as infrared is marked as alpha, save the images without it.",
                fatal=alike and flat.mean() > 0.9 and split is data.train,
            )
        elif np.median(contrast) < 8:
            yield Finding(
                f"most {split.name} images span fewer than 8 of the 256 grey levels. See them with --check-data."
            )


def classes_in_common(data: Data, counts: Counts) -> Iterator[Finding]:
    if data.task == "regression":
        return
    names = data.spec["classes"]
    trained = counts["train"][1:] > 0
    if data.task == "segmentation" and trained.sum() < 2:
        yield Finding("the training masks hold fewer than two classes.", fatal=True)
    for split in data.evaluation:
        present = counts[split.name][1:] > 0
        untrained = a_few([name for name, lacking in zip(names, present & ~trained) if lacking])
        if not (present & trained).any():
            yield Finding(
                f"the {split.name} split ({untrained or 'all unlabelled'}) shares no class with the training split. "
                "Give its classes the same names, or move it away.",
                fatal=split.arrays is not data.train.arrays,
            )
        elif untrained:
            yield Finding(f"these classes of the {split.name} split have no training samples: {untrained}.")


def several_labels(data: Data, counts: Counts) -> Iterator[Finding]:
    """Names such as "pine tree" have several words too, but tags recur: there are fewer of them than combinations."""
    if data.task != "classification":
        return
    names = data.spec["classes"]
    tags = {name: frozenset(re.findall(r"[^\s|;,+]+", name)) for name in names}
    combined = [name for name in names if len(tags[name]) > 1]
    all_tags = frozenset().union(*tags.values())
    of_other_names = sum(tags[name] <= set(names) for name in combined)  # among many, a ski mask is no sign
    recombined = len(all_tags) < len(names) or of_other_names > len(names) / 20
    if combined and (recombined or any(re.search("[|;]", name) for name in combined)):
        yield Finding(
            f"the images seem to have several labels each, as in '{combined[0]}': {len(all_tags):,} labels make "
            f"{len(names):,} combinations, and each is taken for a class of its own. {ONE_CLASS}",
            accept="several-labels",
        )


def names_that_differ_in_case(data: Data, counts: Counts) -> Iterator[Finding]:
    """Single letters may well be meant, as in handwriting."""
    spellings: dict[str, str] = {}
    names = data.spec["classes"] if data.task == "classification" else []
    for name in names:
        other = spellings.setdefault(name.lower(), name)
        if other != name and len(name) > 1:
            yield Finding(f"the classes {other} and {name} differ only in case. Spell them alike.", accept="label-case")


def classes_named_as_gaps(data: Data, counts: Counts) -> Iterator[Finding]:
    if data.task == "classification" and (names := {"NA", "N/A", "nan", "NaN", "NULL"} & set(data.spec["classes"])):
        yield Finding(
            f"{a_few(sorted(names))} is taken for a class. If it means 'no label', leave those cells empty.",
            accept="gap-labels",
        )


def splits_inside_training(data: Data, counts: Counts) -> Iterator[Finding]:
    if data.task == "regression" or "names" not in data.train.arrays:
        return
    some = Split("train", data.train.arrays, data.train.rows[:: 1 + len(data.train) // 5000])
    parts = {part for name in some.names() for part in PurePath(name).parts[:-1]} - set(data.spec["classes"])
    if len(inside := folders.name_splits(parts)) > 1:
        yield Finding(
            f"the training split includes folders named {a_few(list(inside))}, so it would train on what is meant for "
            "scoring. Put the splits above the classes, use {split} in --images and --masks, or rename the folders.",
            fatal=True,
        )


def ignored_share(data: Data, counts: Counts) -> Iterator[Finding]:
    if data.task == "segmentation" and (share := counts["train"][0] / counts["train"].sum()) > 0.3:
        text = f"{share:.0%} of the training pixels are ignored. If 255 is a class, pass --keep-255. "
        yield Finding(text + "If it is unlabelled, pass --ignore-index 255.", accept="ignored-pixels")


def uneven_classes(data: Data, counts: Counts) -> Iterator[Finding]:
    sizes = [count for count in counts["train"].tolist() if count] if data.task == "classification" else []
    if sizes and max(sizes) >= 10 * min(sizes):
        yield Finding(
            f"the classes are far from even, from {max(sizes):,} training images down to {min(sizes):,}, so accuracy "
            "mostly measures the large ones. Look at macro_f1 and the baseline, and see --class-balance."
        )


def repeated_samples(data: Data, counts: Counts) -> Iterator[Finding]:
    for split in data.evaluation:
        are_other_subjects = "trait_group" in split.arrays
        if not are_other_subjects and (seen := np.isin(split.hashes, data.train.hashes)).any():
            yield Finding(
                f"{seen.sum():,} of the {len(split):,} {split.name} samples are also in the training split, which "
                f"flatters the scores: {'rows ' if data.task == 'regression' else ''}{examples(split, seen)}."
            )


CHECKS = (
    names_that_differ_in_case,
    flat_images,
    classes_in_common,
    several_labels,
    classes_named_as_gaps,
    splits_inside_training,
    ignored_share,
    uneven_classes,
    repeated_samples,
)


def findings(data: Data, counts: Counts, options: ReadOptions) -> Iterator[Finding]:
    for check in CHECKS:
        if check is not ignored_share or options.ignore_index is None:
            yield from check(data, counts)
