"""What a data set's mask ids mean: which are classes, under which names, and which are ignored."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np

from common.data import folders
from common.data.masks.ids import VOID, Colours, Labelling, read_classes
from common.data.masks.layouts import Layout
from common.data.text import open_text
from common.errors import UserError, a_few

TABLES_OF_IDS = {"_classes.csv": ",", "objectinfo150.txt": "\t"}  # Roboflow's and ADE20K's: id first, name last
VOID_NAMES = ("void", "unl", "unk", "ignore", "background", "_", "none", "other", "bg")
DISPLAY_GAP = 16  # ids this far apart were chosen to be seen


def listed(top: Path, encoding: str | None) -> tuple[list[str], Colours, dict[int, str]]:
    """The names and colours of a classes.txt, or else the names by id of a download's own table."""
    near = folders.children(top if top.is_dir() else top.parent)
    near += [file for folder in folders.subfolders(top) for file in folder.glob("_classes.csv")] if top.is_dir() else []
    for file in sorted(near, key=lambda file: file.name.lower() != "classes.txt"):
        if file.name.lower() == "classes.txt":
            return *read_classes(file, encoding), {}
        if delimiter := TABLES_OF_IDS.get(file.name.lower()):
            with open_text(file, encoding) as text:
                rows = [row for row in csv.reader(text, delimiter=delimiter) if row and row[0].strip().isdecimal()]
            repeats = Counter(row[-1].strip() for row in rows)
            return [], {}, {int(i): n.strip() if repeats[n.strip()] == 1 else f"{n.strip()} {i}" for i, *_, n in rows}
    return [], {}, {}


def choose(
    pixels: Counter[int],
    id_sets: set[frozenset[int]],
    names: list[str],
    by_id: dict[int, str],
    layout: Layout | None,
    ignore_index: int | None,
    keep_255: bool,
) -> tuple[Labelling, str | None]:
    """`pixels` counts each id. Also returns a doubt, if there is one, which only the user can settle."""
    ignored = [] if ignore_index is None else [ignore_index]
    ids = sorted(pixels.keys() - set(ignored))
    if not (names or by_id) and layout and layout.classes and set(layout.telling_ids) <= pixels.keys():
        by_id = {value: name for value, name in layout.classes.items() if value in pixels}
        ignored += [value for value in ids if value not in by_id]
    if by_id and ids != [0, VOID]:
        return from_table_of_ids(by_id, ignored), None
    if names and (labelling := from_shifted_list(names, ids, ignored)):
        return labelling, None
    if keep_255 and VOID in ids:
        return with_255_as_a_class(names, ids, ignored), None
    labelling = Labelling.choose(id_sets, names, ignore_index)
    if names and ignore_index == 0 and not names[0].lower().startswith(VOID_NAMES) and len(names) not in pixels:
        return labelling, (
            f"--ignore-index 0 drops the first name in classes.txt, '{names[0]}'. If the list starts at id 1, "
            "add a first line 'unlabelled'. If that class is to be ignored, rename it 'ignored'."
        )
    return labelling, doubt_about(pixels, ids, len(names))


def from_table_of_ids(by_id: dict[int, str], ignored: list[int]) -> Labelling:
    kept = [value for value in by_id if value not in ignored]
    unlisted = [value for value in (0, VOID) if value not in by_id]
    return Labelling([by_id[value] for value in kept], kept, ignored + unlisted)


def from_shifted_list(names: list[str], ids: list[int], ignored: list[int]) -> Labelling | None:
    """Where the names are not those of the ids 0, 1, 2 and so on."""
    if are_for_display(ids) and len(ids) == len(names):
        return Labelling(names, ids, ignored)
    proper = [value for value in ids if value != VOID]
    if proper and proper[0] > 0 and proper[-1] == len(names):  # the list counts from 1
        return Labelling(names, list(range(1, len(names) + 1)), [*ignored, VOID])
    return None


def with_255_as_a_class(names: list[str], ids: list[int], ignored: list[int]) -> Labelling:
    if names and len(names) != len(ids):
        raise UserError(f"with --keep-255 the masks hold {len(ids)} ids, but classes.txt lists {len(names)} names.")
    return Labelling(names or [str(value) for value in ids], ids, ignored)


def are_for_display(ids: list[int]) -> bool:
    return len(ids) > 1 and np.diff(ids).min() >= DISPLAY_GAP


def doubt_about(pixels: Counter[int], ids: list[int], names: int) -> str | None:
    between = [value for value in ids if 0 < value < ids[-1]]
    all_listed = names > 2 and all(value <= names for value in ids if value != VOID)
    if not between or all_listed:
        return None
    count = sum(pixels[value] for value in between)
    strays = f"{len(between):,} other values ({a_few(between, 5)}) in {count:,} pixels"
    if ids[-1] == VOID and are_for_display(ids) and count > pixels[VOID] / 1000:
        return (
            f"the masks hold {a_few(ids)}. Say what 255 means: --keep-255 if it is a class, "
            "or --ignore-index 255 if it is unlabelled."
        )
    hidden_foreground = ids[-1] == VOID and (between[-1] >= 200 or count < pixels[VOID] / 100)
    if hidden_foreground or (len(between) > 50 and ids[-1] < VOID and pixels[ids[-1]] > count):
        return (
            f"the masks hold 0 and {ids[-1]}, and {strays}. If they are binary, with soft edges or stray pixels, pass "
            f"--mask-threshold {(ids[-1] + 1) // 2}. If those values are classes, list them in classes.txt, "
            "or pass --ignore-index 255."
        )
    return None


def of_scored_model(
    own: Labelling, named: bool, classes: list[str], mask_ids: list[int], ignore: int | None
) -> Labelling:
    """By name where both the data and the model have names, and otherwise by the model's ids."""
    if named and not all(name.isdecimal() for name in classes):
        if unknown := [name for name in own.classes if name not in classes]:
            raise UserError(f"the model has no class {a_few(unknown)}. It knows: {a_few(classes)}.")
        return Labelling(own.classes, own.mask_ids, own.ignored, [classes.index(name) for name in own.classes])
    if len(classes) == 2 and ignore != VOID and {*map(tuple, (own.mask_ids, mask_ids))} <= {(0, 1), (0, VOID)}:
        return Labelling(classes, own.mask_ids, own.ignored)
    ignored = [value for value in (ignore, VOID) if value is not None and value not in mask_ids]
    return Labelling(classes, mask_ids, ignored + [value for value in own.ignored if value not in mask_ids])
