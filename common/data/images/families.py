"""What the files' names say of which images belong together."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.data.images import copies

STRETCHES = 5
FEWEST_SUBJECTS = 10


class Series(NamedTuple):
    """Frames, slices and augmented copies have names side by side, so these are held out in stretches."""

    rows: list[int]  # in the order of their names
    stretches: int


def read_names(
    files: list[str], labels: np.ndarray, images: np.ndarray, has_subjects: bool = True
) -> tuple[np.ndarray, list[Series]]:
    """For each image the first of its subject, in whichever class, or else itself. And the series."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), file) for file in files]
    classes = grouped(sorted(range(len(files)), key=padded.__getitem__), labels.tolist()).values()
    levels = [list(map(os.path.dirname, files)), list(map(family_of, files))]
    namesakes = defaultdict(list)
    subject_names = set()
    pairs = []
    series = []
    for rows in classes:
        own_words = [without_shared_words({level[row] for row in rows}) for level in levels]
        for row in rows:
            for depth, level in enumerate(levels):
                namesakes[depth, own_words[depth][level[row]]].append(row)
        for depth, units in kinds(rows, levels, has_subjects):
            are_subjects = depth < len(levels)
            if are_subjects:
                pairs += [(row, unit[0]) for unit in units for row in unit]
                subject_names |= {(depth, own_words[depth][levels[depth][unit[0]]]) for unit in units}
            is_filmed = is_video([unit[0] for unit in units], images)
            members = [row for unit in units for row in unit]
            if not are_subjects or FEWEST_SUBJECTS * max(map(len, units)) <= len(members):  # or too coarse for that
                series.append(Series(members, 1 if is_filmed else min(STRETCHES, max(1, len(units) // 5))))
    pairs += [(row, namesakes[name][0]) for name in subject_names if name[1] for row in namesakes[name]]
    return copies.components(len(files), np.array(pairs, int).reshape(-1, 2)), series


def grouped(rows: list[int], keys: Sequence[Any]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for row in rows:
        groups[keys[row]].append(row)
    return groups


def without_shared_words(names: set[str]) -> dict[str, str]:
    """What is left of each name of a class is the same in another class, as patient3 is of tumour/patient3_slice."""
    words = {name: Counter(re.split(r"[/_. -]", name)) for name in names}
    shared = next(iter(words.values())).copy()
    for each in words.values():
        shared &= each
    return {name: " ".join((each - shared).elements()) for name, each in words.items()}


def kinds(
    rows: list[int], levels: list[list[str]], has_subjects: bool, depth: int = 0
) -> Iterator[tuple[int, list[list[int]]]]:
    """The units of each kind, and which of the `levels` has formed them: folders, families, or neither.

    Many of them, or numbered ones, are subjects. A few that have only words are kinds, such as crack and dent.
    """
    if depth == len(levels):
        yield depth, [[row] for row in rows]
        return
    groups = grouped(rows, levels[depth])
    are_numbered = len(groups) > 2 and all(
        re.search(r"\d", each) for each in without_shared_words(set(groups)).values()
    )
    if has_subjects and (are_numbered or len(groups) >= FEWEST_SUBJECTS):
        yield depth, list(groups.values())
        return
    for group in groups.values():
        yield from kinds(group, levels, has_subjects, depth + 1)


def family_of(file: str) -> str:
    """All before its last number, as patient3_slice is of patient3_slice12.png, or before Roboflow's hash."""
    source, is_copy, _ = file.partition(".rf.")
    return source if is_copy else re.sub(r"\d+\D*$|[^/\d]+$", "", os.path.splitext(file)[0])


def is_video(rows: list[int], images: np.ndarray) -> bool:
    """Whether neighbours look more alike than strangers do. Each end of a stretch then leaks, so there is only one."""
    if len(rows) < 10:
        return False
    places = np.unique(np.linspace(0, len(rows) - 2, 100, dtype=int))
    own, neighbours, strangers = (
        copies.thumbnails(images[np.take(rows, places + step, mode="wrap")]).float() for step in (0, 1, len(rows) // 2)
    )
    return bool(((own * neighbours).sum((1, 2)) > (own * strangers).sum((1, 2))).float().mean() > 0.85)
