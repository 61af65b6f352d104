"""Images with masks, from folders or a Hub or Parquet set, into the cache."""

import contextlib
import functools
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.data import folders, hub, parallel
from common.data._images.pictures import File, opened, read_image, upright_size
from common.data._masks import ids as masks
from common.data.cache import Writer
from common.errors import UserError, refuse_if_any
from common.metrics import IGNORE

Sample = tuple[str, str, File, str, File]  # split, the image's name and file, the mask's name and file
Listing = tuple[Callable[[], Iterator[Sample]], int]


def decode(writer: Writer, source: hub.Source, args: Namespace) -> None:
    problems: list[str] = []
    notes: list[str] = []
    names, colours = _listed_classes(source)
    with contextlib.ExitStack() as stack:
        if hub.is_dataset(source):
            samples, total = _from_dataset(stack.enter_context(hub.open_splits(source, writer.folder)), args, notes)
        else:
            samples, total = _from_folders(Path(str(source)), problems, notes)
        size = args.image_size or _default_size(samples(), args.longest_side)
        writer.require_room(total * size[0] * size[1] * 5)

        # What an id means depends on all the masks, so they are read twice.
        survey = parallel.map_samples(functools.partial(_ids_in, names, colours), samples(), total, "Checking", 8)
        id_sets = {ids for _, ids in survey if not isinstance(ids, ValueError)}
        labelling = masks.Labelling.choose(id_sets, names, args.ignore_index)
        if len(labelling.classes) > masks.MOST_CLASSES:
            raise UserError(f"{source} has {len(labelling.classes):,} classes; the limit is {masks.MOST_CLASSES:,}.")

        read = functools.partial(_read, size, names, colours, labelling)
        for (split, name, *_), arrays in parallel.map_samples(
            read, samples(), total, "Decoding", parallel.chunk_for(size)
        ):
            if isinstance(arrays, ValueError):
                problems.append(str(arrays))
            else:
                writer.add(split, [name], **arrays)
    refuse_if_any(problems, f"these files in {source} cannot be used:")
    if len(set().union(*id_sets) & set(labelling.mask_ids)) < 2:
        raise UserError(f"the masks in {source} hold fewer than two classes, leaving out the ids {labelling.ignored}.")
    writer.close(
        {"classes": labelling.classes, "mask_ids": labelling.mask_ids, "image_size": size, "channels": 3}, notes
    )


def _listed_classes(source: hub.Source) -> tuple[list[str], masks.Colours]:
    if isinstance(source, Path):
        for file in folders.children(source if source.is_dir() else source.parent):
            if file.name.lower() == "classes.txt":
                return masks.read_classes(file)
    return [], {}


def _ids_in(names: list[str], colours: masks.Colours, *sample: Any) -> frozenset[int]:
    return frozenset(np.flatnonzero(np.bincount(masks.read_ids(sample[-1], names, colours)[0].ravel())).tolist())


def _read(
    size: list[int], names: list[str], colours: masks.Colours, labelling: masks.Labelling, *sample: Any
) -> dict[str, np.ndarray]:
    _, image_name, image_file, mask_name, mask_file = sample
    culprit = image_name
    try:
        pixels, (width, height), photo_orientation = read_image(image_file, size, 3, crop=False)
        culprit = mask_name
        ids, turned = masks.read_ids(mask_file, names, colours)
        if ids.shape == (width, height) != (height, width) and not turned and photo_orientation > 4:
            ids = masks.turn_like_photo(ids, photo_orientation)  # it was drawn on the photo as stored
        if ids.shape != (height, width):
            raise ValueError(f"it is {ids.shape[1]}×{ids.shape[0]}, but {image_name} is {width}×{height}")
        labels = labelling.labels(ids)
    except ValueError as error:
        raise ValueError(f"{culprit}: {error}") from None
    # Each pixel takes the label under its centre: blending would invent classes.
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip((height, width), size[::-1]))
    small = labels[np.ix_(rows, columns)]
    return {
        "inputs": pixels[None],
        "targets": small[None],
        "labelled": np.array([(small != IGNORE).sum()]),
        "full_shape": np.array([labels.shape]),
        "packed": np.frombuffer(zlib.compress(labels.tobytes(), 1), np.uint8),
    }


def _default_size(samples: Iterator[Sample], longest_side: int) -> list[int]:
    """The first image's shape, made smaller if it is large."""
    for _, _, file, _, _ in samples:
        with contextlib.suppress(ValueError), opened(file) as image:
            scale = min(1, longest_side / max(image.size))
            return [max(1, round(side * scale)) for side in upright_size(image)]
    return [longest_side] * 2


def _from_dataset(splits: dict[str, Any], args: Namespace, notes: list[str]) -> Listing:
    train = splits["train"]
    image = hub.image_column(train, args.image_column)
    others = [name for name, feature in train.features.items() if hub.is_image_column(feature) and name != image]
    usual = ("mask", "label", "annotation", "segmentation", "labels")
    mask = hub.choose_column(train, args.label_column, others, usual, "--mask-column")
    for split, rows in list(splits.items()):
        if split != "train" and (mask not in rows.features or rows.data[mask].null_count == len(rows)):
            notes.append(f"the {split} split has no masks, so it is left out.")
            del splits[split]

    def samples() -> Iterator[Sample]:
        for split, rows in splits.items():
            for row, (picture, ids) in enumerate(hub.cells(rows, image, mask)):
                yield split, f"{split} row {row}", picture, f"the mask of {split} row {row}", ids

    return samples, sum(map(len, splits.values()))


def _from_folders(root: Path, problems: list[str], notes: list[str]) -> Listing:
    pairs: list[tuple[str, str, str]] = []
    for split, folder in folders.split_folders(root).items():
        inside = {child.name.lower(): child for child in folders.subfolders(folder)}
        if split == "test" and "images" in inside and "masks" not in inside:
            notes.append(f"{folder} has no masks, so it is left out.")
            continue
        if not {"images", "masks"} <= inside.keys():
            raise UserError(f"{folder} needs the folders images and masks, with files paired by name.")
        images, mask_files = (_by_stem(root, inside[kind], problems) for kind in ("images", "masks"))
        problems += [f"{name}: it has no mask" for stem, name in images.items() if stem not in mask_files]
        problems += [f"{name}: it has no image" for stem, name in mask_files.items() if stem not in images]
        pairs += [(split, name, mask_files[stem]) for stem, name in images.items() if stem in mask_files]
    return lambda: ((split, image, root / image, mask, root / mask) for split, image, mask in pairs), len(pairs)


def _by_stem(root: Path, folder: Path, problems: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in folders.walk(folder, folders.IMAGE_SUFFIXES):
        stem, name = folders.clean(str(file.relative_to(folder).with_suffix(""))), str(file.relative_to(root))
        if found.setdefault(stem, name) != name:
            problems.append(f"{name}: it has the same stem as {found[stem]}")
    return found
