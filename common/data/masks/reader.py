"""Images with masks, from folders or a Hub or Parquet set, into the cache."""

import contextlib
import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.data import hub, parallel
from common.data.cache import Writer
from common.data.images import listings, pictures
from common.data.images.pictures import File, opened, upright_size
from common.data.images.reader import measure_range, note_copies
from common.data.masks import classes, layouts
from common.data.masks import ids as masks
from common.data.read_options import ReadOptions
from common.errors import UserError, a_few, refuse_if_any
from common.metrics import IGNORE

FEWEST_PIXELS = 16  # of a class, in all masks together

Sample = tuple[str, str, File, str, File]  # split, the image's name and file, the mask's name and file
Listing = tuple[Callable[[], Iterator[Sample]], int]
ReadIds = Callable[[File], tuple[np.ndarray, bool]]


def decode(writer: Writer, source: hub.Source, options: ReadOptions) -> None:
    problems: list[str] = []
    images = options.images
    strict = not options.first_reader
    layout = None
    top = source
    groups = {}
    with contextlib.ExitStack() as stack:
        if not images and hub.is_dataset(source):
            splits = stack.enter_context(hub.open_splits(source, writer.folder, writer))
            listing = from_dataset(splits, options, writer)
            groups = listings.groups_in(splits, options.group_by)
        else:
            root = Path(str(source))
            layout, top, pairs = layouts.find_pairs(root, options, writer, problems)
            listing = lambda: ((split, image, root / image, m, root / m) for split, image, m in pairs), len(pairs)
        read_ids, labelling, deep = survey(listing, top, layout, options, writer)
        known = options.earlier_spec if labelling.indices and options.earlier_spec else vars(labelling)
        spec = options.model_spec or {
            "classes": known["classes"],
            "mask_ids": known["mask_ids"],
            "image_size": options.image_size or default_size(listing[0](), options.longest_side),
            "channels": 3,
            **({"pixel_range": measure_range(*listing)} if deep and strict else {}),
        }
        samples, total = listing
        size = spec["image_size"]
        writer.require_room(total * size[0] * size[1] * 5)
        read = functools.partial(read_sample, size, spec.get("pixel_range"), strict, read_ids, labelling)
        for (split, name, *_), arrays in parallel.map_samples(
            read, samples(), total, "Decoding", parallel.chunk_for(size)
        ):
            if isinstance(arrays, ValueError):
                problems.append(str(arrays))
            else:
                group = {"trait_group": np.array([groups[name]], np.int64)} if groups else {}
                writer.add(split, [name], **arrays, **group)
    refuse_if_any(problems, f"these files in {source} cannot be used:")
    if len(spec["classes"]) < 2:
        raise UserError(f"the masks in {source} hold fewer than two classes, leaving out the ids {labelling.ignored}.")
    note_copies(writer)
    if layout:
        writer.mark("trait_files")
    writer.close(spec, [])


def survey(
    listing: Listing, top: hub.Source, layout: layouts.Layout | None, options: ReadOptions, writer: Writer
) -> tuple[ReadIds, masks.Labelling, bool]:
    """What an id means depends on all the masks, so they are read once before they are decoded."""
    names, colours, by_id = classes.listed(top, options.encoding) if isinstance(top, Path) else ([], {}, {})
    threshold = options.mask_threshold
    samples, total = listing
    for alpha in False, True:
        read_ids = functools.partial(masks.read_ids, names=names, colours=colours, threshold=threshold, alpha=alpha)
        surveyed = parallel.map_samples(functools.partial(look_at, read_ids), samples(), total, "Checking", 8)
        found = [result for _, result in surveyed if not isinstance(result, ValueError)]
        id_sets = {frozenset(counts) for counts, _, _ in found}
        if any(len(ids) > 1 for ids in id_sets) or not any(transparent for _, transparent, _ in found):
            break  # else the masks are flat but for their alpha channel
    pixels: Counter[int] = Counter()
    for counts, _, _ in found:
        pixels.update(counts)
    keep_255 = bool(options.keep_255)
    labelling, doubt = classes.choose(pixels, id_sets, names, by_id, layout, options.ignore_index, keep_255)
    spec = options.model_spec
    rare = [value for value in labelling.mask_ids if 0 < pixels[value] < FEWEST_PIXELS]
    strays = [value for value in rare if not (names or by_id or spec and value in spec["mask_ids"])]
    if strays and not (doubt or options.first_reader) and (not spec or "stray-ids" in options.accept):
        pixels = Counter({value: count for value, count in pixels.items() if value not in strays})
        id_sets = {ids.difference(strays) for ids in id_sets}
        labelling, doubt = classes.choose(pixels, id_sets, names, by_id, layout, options.ignore_index, keep_255)
        labelling.ignored = [*labelling.ignored, *strays]
    earlier = options.earlier_spec
    if not spec and earlier and set(labelling.classes) < set(earlier["classes"]):
        labelling.indices = [earlier["classes"].index(name) for name in labelling.classes]
    if spec:
        named = not all(name.isdecimal() for name in labelling.classes) and bool(
            names or by_id or layout and layout.classes
        )
        labelling = classes.of_scored_model(labelling, named, spec["classes"], spec["mask_ids"], options.ignore_index)
        doubt = doubt if pixels.keys() - {*labelling.mask_ids, masks.VOID} else None
    if options.first_reader:
        labelling = labelling if spec else masks.Labelling.choose(id_sets, names, options.ignore_index)
        writer.notes += [doubt] if doubt else []
    elif doubt:
        raise UserError(f"in {options.data}, {doubt}")
    if len(labelling.classes) > masks.MOST_CLASSES:
        raise UserError(f"{options.data} has {len(labelling.classes):,} classes; the limit is {masks.MOST_CLASSES:,}.")
    if rare and not spec:
        fate = "would be ignored" if strays else "would count as classes in the mIoU"
        writer.doubts.append(("stray-ids", f"the ids {a_few(rare)} have only a few pixels each, and {fate}."))
    counted = {len(ids) for ids in id_sets if sorted(ids) == list(range(len(ids)))}
    if len(counted) == len(id_sets) > 2 and max(counted) > 4 and not (names or by_id or spec):
        text = "each mask counts from 1 up to a number of its own, as if it numbered instances and not classes."
        writer.doubts.append(("instances", f"{text} For one foreground, pass --mask-threshold 1."))
    return read_ids, labelling, any(deep for _, _, deep in found)


def look_at(read_ids: ReadIds, *sample: Any) -> tuple[dict[int, int], bool, bool]:
    """The mask's pixels by id, whether it has transparency, and whether the image has more than 8 bits."""
    counts = np.bincount(read_ids(sample[-1])[0].ravel())
    with opened(sample[2]) as image, opened(sample[-1]) as mask:
        return (
            {int(i): int(counts[i]) for i in counts.nonzero()[0]},
            mask.has_transparency_data,
            pictures.is_deep(image),
        )


def read_sample(
    size: list[int],
    pixel_range: list[float] | None,
    strict: bool,
    read_ids: ReadIds,
    labelling: masks.Labelling,
    *sample: Any,
) -> dict[str, np.ndarray]:
    _, image_name, image_file, mask_name, mask_file = sample
    culprit = image_name
    try:
        pixels, (width, height), photo_orientation = pictures.read_image(
            image_file, size, 3, False, pixel_range, strict
        )
        culprit = mask_name
        if strict:
            with opened(mask_file) as mask:
                pictures.require_whole(mask)
        ids, turned = read_ids(mask_file)
        if ids.shape == (width, height) != (height, width) and not turned and photo_orientation > 4:
            ids = masks.turn_like_photo(ids, photo_orientation)  # it was drawn on the photo as stored
        if abs(ids.shape[0] * width - ids.shape[1] * height) >= max(width, height):  # more than a pixel's rounding
            raise ValueError(f"it is {ids.shape[1]}×{ids.shape[0]}, but {image_name} is {width}×{height}")
        labels = labelling.labels(ids)
    except ValueError as error:
        raise ValueError(f"{culprit}: {error}") from None
    # Each pixel takes the label under its centre: blending would invent classes.
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(labels.shape, size[::-1]))
    small = labels[np.ix_(rows, columns)]
    return {
        "inputs": pixels[None],
        "targets": small[None],
        "labelled": np.array([(small != IGNORE).sum()]),
        "full_shape": np.array([labels.shape]),
        "packed": np.frombuffer(zlib.compress(labels.tobytes(), 1), np.uint8),
    }


def default_size(samples: Iterator[Sample], longest_side: int) -> list[int]:
    """The first image's shape, made smaller if it is large."""
    for _, _, file, _, _ in samples:
        with contextlib.suppress(ValueError), opened(file) as image:
            scale = min(1, longest_side / max(image.size))
            return [max(1, round(side * scale)) for side in upright_size(image)]
    return [longest_side] * 2


def from_dataset(splits: dict[str, Any], options: ReadOptions, writer: Writer) -> Listing:
    train = splits.get("train", next(iter(splits.values())))
    image = hub.image_column(train, options.image_column)
    others = [name for name, feature in train.features.items() if hub.is_image_column(feature) and name != image]
    usual = ("mask", "label", "annotation", "segmentation", "labels")
    mask = hub.choose_column(train, options.label_column, others, usual, "--mask-column")
    for split, rows in list(splits.items()):
        if split != "train" and (mask not in rows.features or rows.data[mask].null_count == len(rows)):
            writer.skip(split, f"the {split} split has no masks, so it is left out.")
            del splits[split]

    def samples() -> Iterator[Sample]:
        for split, rows in splits.items():
            for row, (picture, ids) in enumerate(hub.cells(rows, image, mask)):
                yield split, f"{split} row {row}", picture, f"the mask of {split} row {row}", ids

    return samples, sum(map(len, splits.values()))
