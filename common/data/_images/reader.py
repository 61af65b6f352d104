"""Labelled images from class folders, a Hub or Parquet set, or torchvision's downloads, into the cache."""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common.data import folders, hub, parallel
from common.data._images import torchvision_folders
from common.data._images.pictures import File, read_image
from common.data.cache import Writer
from common.errors import UserError, refuse_if_any

MOST_CLASSES = 100_000

Sample = tuple[str, str, File | np.ndarray, int | None]  # split, name, image, label
Listing = tuple[Iterator[Sample], int, list[str]]  # samples, how many, class names


def decode(writer: Writer, source: hub.Source, args: Namespace, channels: int) -> None:
    notes: list[str] = []
    with contextlib.ExitStack() as stack:
        if isinstance(source, Path) and (found := torchvision_folders.read(source, channels)):
            samples, total, classes = _from_arrays(*found)
        elif hub.is_dataset(source):
            splits = stack.enter_context(hub.open_splits(source, writer.folder))
            samples, total, classes = _from_dataset(splits, args, notes)
        else:
            samples, total, classes = _from_folders(Path(str(source)), notes)
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise UserError(
                f"{source} has {len(classes):,} classes, and needs between 2 and {MOST_CLASSES:,}. "
                "Expected [split/]class/image folders, Parquet files, cifar-100-python or IDX files."
            )
        size, problems = args.image_size, []
        writer.require_room(total * size[0] * size[1] * channels)
        read = functools.partial(_read, size, channels, len(classes))
        decoded = parallel.map_samples(read, samples, total, "Decoding", parallel.chunk_for(size))
        for (split, name, _, label), pixels in decoded:
            if isinstance(pixels, ValueError):
                problems.append(f"{name}: {pixels}")
            else:
                writer.add(split, [name], inputs=pixels[None], targets=np.array([label], np.int64))
    refuse_if_any(problems, f"these images in {source} cannot be used. Repair or remove them:")
    writer.close({"classes": classes, "image_size": size, "channels": channels}, notes)


def _read(size: list[int], channels: int, classes: int, *sample: Any) -> np.ndarray:
    _, _, image, label = sample
    if label is None or not 0 <= label < classes:
        raise ValueError("its label is missing or is not one of the classes")
    if not isinstance(image, np.ndarray):
        return read_image(image, size, channels, crop=True)[0]
    if image.shape == (size[1], size[0], channels):
        return image
    picture = Image.fromarray(image.squeeze()).convert("RGB" if channels == 3 else "L")
    return np.asarray(ImageOps.fit(picture, (size[0], size[1]))).reshape(size[1], size[0], channels)


def _from_arrays(splits: dict[str, tuple[np.ndarray, np.ndarray]], classes: list[str]) -> Listing:
    samples = (
        (split, f"{split} row {row}", image, int(label))
        for split, (images, labels) in splits.items()
        for row, (image, label) in enumerate(zip(images, labels))
    )
    return samples, sum(len(labels) for _, labels in splits.values()), classes


def _from_dataset(splits: dict[str, Any], args: Namespace, notes: list[str]) -> Listing:
    train = splits["train"]
    image = hub.image_column(train, args.image_column)
    named_labels = [name for name, feature in train.features.items() if hasattr(feature, "names")]
    others = [name for name, feature in train.features.items() if not hub.is_image_column(feature)]
    usual = ("label", "labels", "fine_label", "class", "category", "target")
    label = hub.choose_column(train, args.label_column, named_labels or others, usual, "--label-column")
    if label not in others:
        raise UserError(f"--label-column {label} holds images, not labels.")

    values: set[Any] = set()
    for split, rows in list(splits.items()):
        present = set(rows.unique(label)) - {None} if label in rows.features else set()
        if split != "train" and present <= {-1}:  # how the Hub marks a test split's hidden labels
            notes.append(f"the {split} split has no labels, so it is left out.")
            del splits[split]
        else:
            values |= present
    # Ids come from all splits together, and go by name, so that no split can shift them.
    classes = train.features[label].names if label in named_labels else [str(value) for value in sorted(values)]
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

    return samples(), sum(map(len, splits.values())), classes


def _from_folders(root: Path, notes: list[str]) -> Listing:
    if not root.is_dir():
        raise UserError(f"{root} is a file. --data takes a folder of [split/]class/image files, or Parquet.")
    counts: dict[tuple[str, Path], int] = {}
    for split, split_folder in folders.split_folders(root).items():
        for folder in folders.subfolders(split_folder):
            if count := sum(1 for _ in folders.walk(folder, folders.IMAGE_SUFFIXES, above=(root.resolve(),))):
                counts[split, folder] = count
        if loose := sum(file.suffix.lower() in folders.IMAGE_SUFFIXES for file in folders.children(split_folder)):
            notes.append(f"{loose:,} images lie directly in {split_folder}, in no class folder, and are left out.")
    classes = sorted({folders.clean(folder.name) for _, folder in counts})
    if untrained := set(classes) - {folders.clean(folder.name) for split, folder in counts if split == "train"}:
        notes.append(f"these classes have no training images: {', '.join(sorted(untrained))}.")
    ids = {name: index for index, name in enumerate(classes)}
    samples = (
        (split, str(file.relative_to(root)), file, ids[folders.clean(folder.name)])
        for split, folder in counts
        for file in folders.walk(folder, folders.IMAGE_SUFFIXES)
    )
    return samples, sum(counts.values()), classes
