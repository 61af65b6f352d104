"""Labelled images from folders, a Hub or Parquet set, or torchvision's downloads, into the cache."""

import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common.data import folders, hub, parallel
from common.data.cache import Writer
from common.data.images import copies, listings, pictures, torchvision_folders
from common.data.read_options import ReadOptions
from common.errors import UserError, a_few, refuse_if_any

MOST_CLASSES = 100_000
MISSPELT = {"cra": "crab"}  # in the Hub's CIFAR-100
PUBLISHED = ("uoft-cs/cifar10", "uoft-cs/cifar100", "ylecun/mnist", "zalando-datasets/fashion_mnist")
ROBOFLOWS_TABLE = "_classes.csv"
MUCH_CUT = 0.2  # of a picture; a square from a 4:3 photo loses 0.25
SIDES = range(96, 225, 32)  # where the size follows the photos


def decode(writer: Writer, source: hub.Source, options: ReadOptions, channels: int) -> None:
    with contextlib.ExitStack() as stack:
        listing = list_images(stack, writer, source, options, channels)
        classes = respelt(listing.classes, options)
        if options.earlier_spec and set(classes) <= set(options.earlier_spec["classes"]):
            classes = options.earlier_spec["classes"]
        spec = options.model_spec or {
            "classes": classes,
            "image_size": None,
            "channels": channels,
        }
        if not (2 <= len(spec["classes"]) <= MOST_CLASSES and listing.total):
            raise UserError(
                f"{source} has {len(listing.classes):,} classes, and needs between 2 and {MOST_CLASSES:,}. Expected "
                "[split/]class/image folders, images with --labels FILE or --label-pattern REGEX, Parquet, "
                "cifar-100-python or IDX files."
            )
        if not options.model_spec:
            spec |= fitting(listing, options)
        writer.require_room(listing.total * spec["image_size"][0] * spec["image_size"][1] * channels)
        try:
            store(writer, listing, spec, options)
        except pictures.NeedsRange:  # rare, so only then are the files read once more
            writer.restart()
            spec["pixel_range"] = measure_range(listing.samples, listing.total)
            store(writer, listing, spec, options)
    if "train" in writer.layout and (listing.is_published or options.data.partition(":")[0] in PUBLISHED):
        writer.mark("trait_published")
    else:
        note_copies(writer)
    if listing.has_files:
        writer.mark("trait_files")
    writer.close(spec, [])


def note_copies(writer: Writer) -> None:
    if "train" in writer.layout:
        found = copies.kinds(writer.training_array("inputs"), writer.training_array("trait_hash"))
        writer.add_trait("trait_equal", found)


def respelt(classes: list[str], options: ReadOptions) -> list[str]:
    is_cifar = len(classes) == 100 and "cloud" in classes and not options.first_reader
    return [MISSPELT.get(name, name) for name in classes] if is_cifar else classes


def fitting(listing: listings.Listing, options: ReadOptions) -> dict[str, Any]:
    """The size, and whether to stretch. What the flags leave open follows 200 of the images."""
    sizes = []
    if not (options.image_size and options.resize):
        for _, _, image, _ in itertools.islice(listing.samples(), 0, None, 1 + listing.total // 200):
            if isinstance(image, np.ndarray):
                sizes.append(image.shape[1::-1])
                continue
            with contextlib.suppress(ValueError), pictures.opened(image) as picture:
                sizes.append(pictures.upright_size(picture))
    widths, heights = np.array(sizes or [(1, 1)], float).T
    side = min(SIDES, key=lambda side: abs(side - np.median(np.sqrt(widths * heights))))
    size = options.image_size or [side, side]
    ratios = widths * size[1] / (heights * size[0])
    cuts_much = 1 - np.minimum(ratios, 1 / ratios).mean() > MUCH_CUT
    stretches = options.resize == "stretch" or cuts_much and not options.resize
    return {"image_size": size} | ({"resize": "stretch"} if stretches else {})


def list_images(
    stack: contextlib.ExitStack, writer: Writer, source: hub.Source, options: ReadOptions, channels: int
) -> listings.Listing:
    if options.label_pattern:
        return listings.from_names(Path(str(source)), options.label_pattern, writer)
    if tables := label_files(options):
        return listings.from_tables(Path(str(source)), tables, options, writer)
    if isinstance(source, Path) and (found := torchvision_folders.read(source, channels)):
        return listings.from_arrays(*found)
    if hub.is_dataset(source) or (options.image_column and any(folders.walk(Path(str(source)), {".parquet"}))):
        splits = stack.enter_context(hub.open_splits(source, writer.folder, writer))
        return listings.from_columns(splits, options, writer)
    return listings.from_folders(Path(str(source)), writer, (options.model_spec or {}).get("classes", []))


def label_files(options: ReadOptions) -> list[Path]:
    """Each is looked for under --data, then from the working folder. Roboflow's need not be named."""
    found = []
    for name in options.labels or []:
        places = [path for path in (Path(options.data, name).expanduser(), Path(name).expanduser()) if path.is_file()]
        if not places:
            raise UserError(f"--labels {name}: no such file, here or in {options.data}.")
        found.append(places[0])
    root = Path(options.data).expanduser()
    return found or [file for depth in range(3) for file in sorted(root.glob("*/" * depth + ROBOFLOWS_TABLE))]


def measure_range(samples: Any, total: int) -> list[float] | None:
    """One range for all images of more than 8 bits, from those that train. A sample is (split, name, file, …)."""
    found = [
        (sample[0], result) for sample, result in parallel.map_samples(extremes_of, samples(), total, "Measuring", 16)
    ]
    found = [(split, result) for split, result in found if isinstance(result, list)]
    return pictures.common_range([each for split, each in found if split == "train"] or [each for _, each in found])


def extremes_of(*sample: Any) -> list[float] | None:
    return pictures.extremes_of(sample[2])


def store(writer: Writer, listing: listings.Listing, spec: dict[str, Any], options: ReadOptions) -> None:
    scoring = bool(options.model_spec)
    problems = []
    unknown = set()
    ids: dict[str, int | None] = {name: index for index, name in enumerate(spec["classes"])}
    for wrong, right in MISSPELT.items():  # the model and the data may each have either
        ids = dict.fromkeys([wrong, right], ids.get(wrong, ids.get(right))) | ids
    by_name = [ids.get(name) for name in listing.classes]
    if not (scoring or options.earlier_spec):  # two classes may have one name
        by_name = list(range(len(by_name)))
    pixels = {key: value for key, value in spec.items() if key != "classes"}
    read = functools.partial(read_sample, pixels, not options.first_reader, len(listing.classes))
    chunk = parallel.chunk_for(spec["image_size"])
    for (split, name, _, label), result in parallel.map_samples(
        read, listing.samples(), listing.total, "Decoding", chunk
    ):
        if isinstance(result, pictures.NeedsRange) and not scoring:
            raise result
        if isinstance(result, ValueError):
            problems.append(f"{name}: {result}")
        elif by_name[label] is None:
            unknown.add(listing.classes[label])
        else:
            group = {"trait_group": np.array([listing.groups[name]], np.int64)} if listing.groups else {}
            writer.add(split, [name], inputs=result[None], targets=np.array([by_name[label]], np.int64), **group)
    refuse_if_any(problems, f"these images in {options.data} cannot be used. Repair or remove them:")
    if unknown:
        raise UserError(f"the model has no class {a_few(sorted(unknown))}. It knows: {a_few(spec['classes'])}.")


def read_sample(spec: dict[str, Any], strict: bool, classes: int, *sample: Any) -> np.ndarray:
    _, _, image, label = sample
    width, height = spec["image_size"]
    channels = spec["channels"]
    crop = spec.get("resize") != "stretch"
    if label is None or not 0 <= label < classes:
        raise ValueError("its label is missing or is not one of the classes")
    if not isinstance(image, np.ndarray):
        return pictures.read_image(image, [width, height], channels, crop, spec.get("pixel_range"), strict)[0]
    if image.shape == (height, width, channels):
        return image
    picture = Image.fromarray(image.squeeze()).convert("RGB" if channels == 3 else "L")
    picture = ImageOps.fit(picture, (width, height)) if crop else picture.resize((width, height))
    return np.asarray(picture).reshape(height, width, channels)
