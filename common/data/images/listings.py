"""Which images there are, with which split and label: from class folders, a table of labels, or columns."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.data import folders, hub
from common.data.cache import Writer
from common.data.images.pictures import File
from common.data.read_options import ReadOptions
from common.errors import UserError, a_few, refuse_if_any

Sample = tuple[str, str, File | np.ndarray, int | None]  # split, name, image, label
ONE_CLASS = "The classifiers give an image one class; for several, start from scripts/template.py."
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")


class Listing(NamedTuple):
    samples: Callable[[], Iterator[Sample]]
    total: int
    classes: list[str]
    groups: dict[str, int] | None = None  # by name, where --group-by is a column
    is_published: bool = False  # CIFAR or MNIST
    has_files: bool = True  # or else its samples are rows


def from_arrays(splits: dict[str, tuple[np.ndarray, np.ndarray]], classes: list[str]) -> Listing:
    def samples() -> Iterator[Sample]:
        for split, (images, labels) in splits.items():
            for row, (image, label) in enumerate(zip(images, labels)):
                yield split, f"{split} row {row}", image, int(label)

    return Listing(
        samples, sum(len(labels) for _, labels in splits.values()), classes, is_published=True, has_files=False
    )


def from_columns(splits: dict[str, Any], options: ReadOptions, writer: Writer) -> Listing:
    first = splits.get("train", next(iter(splits.values())))
    image = hub.image_column(first, options.image_column)
    named_labels = [name for name, feature in first.features.items() if hasattr(feature, "names")]
    others = [name for name, feature in first.features.items() if not hub.is_image_column(feature)]
    label = hub.choose_column(first, options.label_column, named_labels or others, LABEL_COLUMNS, "--label-column")
    if label not in others:
        raise UserError(f"--label-column {label} holds images, not labels.")

    if hasattr(first.features[label], "feature"):
        raise UserError(f"the column {label} holds a list of labels for each image. {ONE_CLASS}")

    values: set[Any] = set()
    for split, rows in list(splits.items()):
        present = set(rows.unique(label)) - {None} if label in rows.features else set()
        if split != "train" and present <= {-1}:  # how the Hub marks a test split's hidden labels
            writer.skip(split, f"the {split} split has no labels, so it is left out.")
            del splits[split]
        else:
            values |= present
    # Ids come from all splits together, and go by name, so that no split can shift them.
    classes = first.features[label].names if label in named_labels else [str(value) for value in sorted(values)]
    ids = {name: index for index, name in enumerate(classes)}

    def id_by_value(feature: Any) -> dict[Any, int | None]:
        names = getattr(feature, "names", classes)
        if label not in named_labels:
            return {value: ids[str(value)] for value in values}
        return dict(enumerate(range(len(classes)) if names == classes else map(ids.get, names)))

    def samples() -> Iterator[Sample]:
        for split, rows in splits.items():
            id_of = id_by_value(rows.features[label])
            for row, (picture, value) in enumerate(hub.cells(rows, image, label)):
                yield split, f"{split} row {row}", picture, id_of.get(value)

    groups = groups_in(splits, options.group_by)
    is_cifar = set(first.features) == {"img", "fine_label", "coarse_label"}  # a copy of the Hub's files
    return Listing(samples, sum(map(len, splits.values())), classes, groups, is_cifar, has_files=False)


def groups_in(splits: dict[str, Any], column: str | None) -> dict[str, int]:
    """A number for each row of a data set, if its training split has that column."""
    if column not in splits.get("train", next(iter(splits.values()))).features:
        return {}
    values = {split: rows[column] if column in rows.features else [None] * len(rows) for split, rows in splits.items()}
    return numbered({f"{split} row {row}": value for split in splits for row, value in enumerate(values[split])})


def numbered(groups: dict[str, Any]) -> dict[str, int]:
    numbers: dict[Any, int] = {}
    return {name: numbers.setdefault(value, len(numbers)) for name, value in groups.items()}


def from_folders(root: Path, writer: Writer, known: list[str]) -> Listing:
    """`known` are the classes of a model that is to be scored: a lone folder of such a name is no mere wrapper."""
    if not root.is_dir():
        raise UserError(f"{root} is a file. --data takes a folder of [split/]class/image files, or Parquet.")
    lone_classes = [each.parent for each in folders.wrappers(root) if folders.clean(each.name) in known]
    top = lone_classes[-1] if lone_classes else folders.inside_wrappers(root)
    splits = {split: folders.inside_double(folder) for split, folder in folders.split_folders(top).items()}
    counts: dict[str, dict[Path, int]] = {}
    for split, split_folder in splits.items():
        counts[split] = {}
        writer.origins[split] = str(split_folder)
        for folder in folders.subfolders(split_folder):
            kinds = Counter(file.suffix.lower() for file in folders.walk(folder, above=(root.resolve(),)))
            if count := sum(kinds.pop(suffix, 0) for suffix in folders.IMAGE_SUFFIXES):
                counts[split][folder] = count
            writer.skipped += [f"{folder.relative_to(root)}/*{suffix}" for suffix in kinds]
        if loose := sum(file.suffix.lower() in folders.IMAGE_SUFFIXES for file in folders.children(split_folder)):
            note = f"{loose:,} images lie directly in {split_folder}, in no class folder, and are left out."
            writer.skip(str(split_folder.relative_to(root)), note)

    def names(*of: str) -> set[str]:
        return {folders.clean(folder.name) for split in of for folder in counts.get(split, ())}

    for split in [split for split in counts if split != "train" and "train" in counts]:
        if len(counts[split]) == 1 and not names(split) & names("train"):
            (folder,) = counts.pop(split)
            note = f"{folder} is no class of the training split, so it is taken to be unlabelled and left out."
            writer.skip(str(folder.relative_to(root)), note)
    for child in folders.children(top):
        if child.is_file() and child.suffix.lower() in (".csv", ".tsv"):
            advice = f"{child} is not read. If it holds the labels, pass --labels {child.name}"
            if len(names(*counts)) < 2 and not names(*counts) & set(known):
                raise UserError(f"{root} has no class folders, and {advice}")
            writer.skip(str(child.relative_to(root)), advice)
        elif child.suffix.lower() == ".parquet":
            writer.skip(str(child.relative_to(root)), f"{child} is not read: the images are those in the folders.")
        elif (
            child.is_dir() and top not in splits.values() and not any(f.is_relative_to(child) for f in splits.values())
        ):
            writer.skip(str(child.relative_to(root)), f"{child} is not named as a split, so it is left out.")

    classes = sorted(names(*counts))
    if not known:
        refuse_splits_as_classes(top, classes)
    ids = {name: index for index, name in enumerate(classes)}

    def samples() -> Iterator[Sample]:
        for split, class_folders in counts.items():
            for folder in class_folders:
                for file in folders.walk(folder, folders.IMAGE_SUFFIXES):
                    yield split, str(file.relative_to(root)), file, ids[folders.clean(folder.name)]

    return Listing(samples, sum(sum(each.values()) for each in counts.values()), classes)


def refuse_splits_as_classes(top: Path, classes: list[str]) -> None:
    """A train may be a vehicle, a test tube one class of many, and all classes may be kinds of test."""
    splits = [folders.split_in(name, weak=False) for name in classes]
    if len(set(splits)) > 1 and set(splits) - {"train", None} and 2 * splits.count(None) <= len(classes):
        raise UserError(
            f"the folders {a_few(classes)} in {top} seem to be splits, and not classes. If the class is in each file's "
            "name, pass --label-pattern, such as '^([a-z]+)' for cat.0.jpg. If it is in a table, pass --labels. "
            "If they are classes, rename them."
        )


def from_tables(root: Path, tables: list[Path], options: ReadOptions, writer: Writer) -> Listing:
    """A row names its file by any tail of its path, with or without the suffix."""
    files = [str(file.relative_to(root)) for file in folders.walk(root, folders.IMAGE_SUFFIXES)]
    split_of_folder = folders.name_splits({part for file in files for part in Path(file).parts[:-1]})
    split_of = {file: next(filter(None, map(split_of_folder.get, Path(file).parts)), None) for file in files}
    by_tail = defaultdict(list)
    for file in files:
        parts = path_key(file).split("/")
        for tail in ("/".join(parts[start:]) for start in range(len(parts))):
            by_tail[tail].append(file)
            by_tail[os.path.splitext(tail)[0]].append(file)
    for number in [tail for tail in by_tail if tail.isdecimal()]:  # a spreadsheet makes 1 of 001
        by_tail.setdefault(str(int(number)), by_tail[number])

    labelled: dict[str, tuple[str, str]] = {}
    groups = {}
    problems = []
    absent = []
    for table in tables:
        table_split = folders.split_in(table.stem) or split_of_folder.get(table.parent.name)
        for line, name, label, row_split, group in label_rows(table, by_tail, options):
            found = files_named(name, by_tail)
            if len(found) > 1:  # train/1.jpg and test/1.jpg
                found = [file for file in found if split_of[file] == (row_split or table_split or "train")] or found
            if not found:
                absent.append(f"{name} ({table.name}, line {line})")
            elif len(found) > 1:
                problems.append(f"{table}, line {line}: {name} may be {a_few(found, 3)}")
            elif label:
                entry = row_split or table_split or split_of[found[0]] or "train", label
                if labelled.setdefault(found[0], entry) != entry:
                    problems.append(f"{table}, line {line}: {name} already has another label or split")
                writer.origins[entry[0]] = str(table)
                groups[found[0]] = group
    refuse_if_any(problems, f"these rows do not each name one image in {root}:")
    if absent:
        text = f"{len(absent):,} rows of the labels name a file that is not there, and would be left out"
        writer.doubts.append(("absent-files", f"{text}: {a_few(absent, 5)}."))
        writer.skipped += absent
    listing = of_labelled(root, files, labelled, writer)
    return listing._replace(groups=numbered(groups)) if any(groups.values()) else listing


def from_names(root: Path, pattern: str, writer: Writer) -> Listing:
    files = [str(file.relative_to(root)) for file in folders.walk(root, folders.IMAGE_SUFFIXES)]
    labelled = {}
    for file in files:
        folder, name = os.path.split(file)
        if (match := re.search(pattern, folders.clean(name))) and match[1]:
            split = folders.split_in(folder) or "train"
            labelled[file] = split, match[1]
            writer.origins.setdefault(split, str(root / folder))
    if not labelled:
        raise UserError(f"--label-pattern {pattern} matches no image in {root}. It has: {a_few(files, 3) or 'none'}")
    return of_labelled(root, files, labelled, writer)


def of_labelled(root: Path, files: list[str], labelled: dict[str, tuple[str, str]], writer: Writer) -> Listing:
    """`labelled` has the split and the label of some of the files."""
    if unlabelled := [file for file in files if file not in labelled]:
        writer.skipped += folders.topmost(unlabelled, labelled)
        writer.notes.append(f"{len(unlabelled):,} images have no label, and are left out: {a_few(unlabelled, 3)}.")
    names = {label for _, label in labelled.values()}
    classes = sorted(names, key=int if all(name.isdecimal() for name in names) else str)
    ids = {name: index for index, name in enumerate(classes)}
    samples: list[Sample] = [
        (split, file, root / file, ids[label]) for file, (split, label) in sorted(labelled.items())
    ]
    return Listing(lambda: iter(samples), len(samples), classes)


def one_hot_labels(columns: dict[str, Any]) -> Any:
    """For each row the names of its columns that hold a 1, each on a line. None unless all cells are 0 or 1."""
    if not all(cells.str.fullmatch(r"\s*[01](\.0)?\s*").all() for cells in columns.values()):
        return None
    first, *rest = (
        cells.str.contains("1").map({True: "" if name == "Unlabeled" else f"{name}\n", False: ""})
        for name, cells in columns.items()
    )
    return first.str.cat(rest).str.strip()


def files_named(name: str, by_tail: dict[str, list[str]]) -> list[str]:
    """A name may also begin with folders above the data's, as an absolute path does."""
    parts = path_key(name).split("/")
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        if found := [file for file in by_tail.get(tail, []) if not start or tail.count("/") == file.count("/")]:
            return found
    return []


def path_key(name: str) -> str:
    return folders.clean(name).strip().replace("\\", "/").removeprefix("./").casefold()


def label_rows(
    table: Path, files: dict[str, list[str]], options: ReadOptions
) -> Iterator[tuple[int, str, str, str | None, str]]:
    """Each row's line, file name, label, split and group."""
    from common.data.tables import cells, numbers  # pandas is slow to import

    label_column = options.label_column
    whole = cells.read_whole(table, [label_column] if label_column else [], options.encoding)
    whole.refuse_repeated(whole.repeated)
    columns = {name: column.to_pandas() for name, column in whole.columns.items()}
    if any(files_named(name, files) for name in columns):
        raise UserError(f"{table} has no header. Add a first line that names the columns, such as: file,label")
    hits = {
        name: sum(bool(files_named(cell, files)) for cell in set(column.head(1000))) for name, column in columns.items()
    }
    if not hits[file_column := max(hits, key=hits.__getitem__)]:
        raise UserError(f"no column of {table} names images that are there. Its columns are: {a_few(list(hits))}.")
    others = [name for name in columns if name not in (file_column, "split", cells.key(options.group_by or ""))]
    if not others:
        raise UserError(f"{table} names the images, but has no column of labels.")
    usual = others if len(others) == 1 else [name for name in LABEL_COLUMNS if name in others]
    if label_column or usual:
        labels = columns[cells.key(label_column or usual[0])]
    else:
        filled = [name for name in others if columns[name].str.strip().ne("").any()] or others
        labels = one_hot_labels({spelt: columns[key] for spelt in whole.header if (key := cells.key(spelt)) in filled})
        if labels is None:
            raise UserError(
                f"cannot tell the labels in {table}. If one of {a_few(others)} holds them, name it with "
                "--label-column. If each class has a column of 0 and 1, remove the other columns."
            )
        if (several := labels.str.contains("\n")).any():
            raise UserError(f"{table}, line {whole.lines[several.argmax()]}: it marks several classes. {ONE_CLASS}")
    gaps = numbers.is_missing(labels)
    known = (options.model_spec or {}).get("classes", [])
    if not labels[~gaps].str.fullmatch(cells.NUMBER.pattern).all():  # NA may be a class, if a model has it too
        gaps = gaps & ~labels.str.strip().isin(known) if known else labels.str.strip() == ""
    by_key = {cells.key(name): name for name in known}
    spelt: dict[str, str] = {}  # a label keeps its first spelling
    for line, name, label, gap, split, group in zip(
        whole.lines.tolist(),
        columns[file_column],
        labels,
        gaps,
        columns.get("split", [""] * len(labels)),
        columns.get(cells.key(options.group_by or ""), [""] * len(labels)),
    ):
        if split.strip() and not folders.split_in(split):
            raise UserError(f"{table}, line {line}: the split '{split}' is not train, val or test.")
        plain = cells.without_zero_fraction(folders.clean(label).strip())
        gap = gap and plain.lower() != "none"  # a common name for a class
        label = spelt.setdefault(" ".join(plain.split()), plain)
        label = label if label in known else by_key.get(cells.key(label), label)
        yield line, name, "" if gap else label, folders.split_in(split), group.strip()
