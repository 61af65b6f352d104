"""Pairing images with masks by two patterns. A well-known download is a row of such patterns."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from common.data import folders
from common.data.cache import Writer
from common.data.read_options import ReadOptions
from common.data.text import open_text
from common.errors import UserError, a_few

VOC = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)
# The 19 classes that Cityscapes scores, by label id.
CITYSCAPES = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"}
CITYSCAPES |= {20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"}
CITYSCAPES |= {27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}


@dataclass
class Layout:
    name: str
    images: str
    masks: str
    lists: str = ""  # a folder whose train.txt, val.txt and test.txt give each split's ids
    classes: dict[int, str] = field(default_factory=dict)  # other ids are ignored
    telling_ids: Iterable[int] = ()  # without these it is another data set in the same layout, with other classes
    spare_images: bool = False  # the download has images for other tasks too
    hidden_test: bool = False  # its test masks are blanks


# fmt: off
LAYOUTS = [
    Layout("folders", "{split}/images/{id}", "{split}/masks/{id}"),
    Layout("folders", "images/{split}/{id}", "masks/{split}/{id}"),
    Layout("ADE20K", "images/{split}/{id}", "annotations/{split}/{id}"),
    Layout("Cityscapes", "leftImg8bit/{split}/{id}_leftImg8bit", "gtFine/{split}/{id}_gtFine_labelIds",
           classes=CITYSCAPES, telling_ids=[7, 26], hidden_test=True),
    Layout("VOC", "JPEGImages/{id}", "SegmentationClass/{id}", "ImageSets/Segmentation", dict(enumerate(VOC.split())),
           telling_ids=range(21), spare_images=True),
    Layout("Oxford Pets", "images/{id}", "annotations/trimaps/{id}", "annotations",
           {1: "pet", 2: "background", 3: "border"}, telling_ids=[1, 2]),
    Layout("Roboflow", "{split}/{id}", "{split}/{id}_mask"),
    Layout("ISBI", "{split}/image/{id}", "{split}/label/{id}"),
    Layout("ISBI", "{split}-volume{id}", "{split}-labels{id}"),
    Layout("Carvana", "train/{id}", "train_masks/{id}_mask"),
    Layout("folders", "images/{id}", "masks/{id}"),
    Layout("Carvana", "images/{id}", "masks/{id}_mask"),
    Layout("folders", "{split}/images/{id}_image", "{split}/masks/{id}_mask"),
    Layout("folders", "images/{id}_image", "masks/{id}_mask"),
    Layout("folders", "{split}/{id}_image", "{split}/{id}_mask"),
    Layout("folders", "{id}_image", "{id}_mask"),
    Layout("folders", "{split}/images/{id}", "{split}/labels/{id}"),
    Layout("folders", "images/{split}/{id}", "labels/{split}/{id}"),
    Layout("folders", "images/{id}", "labels/{id}"),
]
SCENES = Layout("scenes", "*/images/{id}", "*/masks/{id}")  # tried last, or a wrapping folder would be a scene
# fmt: on

Pair = tuple[str, str, str]  # split, image, mask
Found = dict[tuple[str, str], list[str]]  # by split and id


def find_pairs(
    root: Path, options: ReadOptions, writer: Writer, problems: list[str]
) -> tuple[Layout, Path, list[Pair]]:
    """Also returns the folder that the layout starts in. Paths are relative to `root`."""
    images, masks = options.images, options.masks
    if bool(images) != bool(masks) or (images and not all("{id}" in str(each) for each in (images, masks))):
        raise UserError("give both --images and --masks, each with {id} where their files' names agree.")
    files = (
        [str(file.relative_to(root)) for file in folders.walk(root, folders.IMAGE_SUFFIXES)] if root.is_dir() else []
    )
    layouts = [Layout("--images and --masks", images, masks)] if images and masks else []
    if not layouts or options.is_scoring:  # the patterns may be those of the run's own data
        layouts += LAYOUTS
    tops = list(dict.fromkeys([root, *folders.wrappers(root)]))
    tries = list(itertools.product(tops, layouts))
    if LAYOUTS[0] in layouts:
        tries.append((tops[-1], SCENES))
    for top, layout in tries:
        prefix = "" if top == root else f"{top.relative_to(root)}/"
        found_masks = matching(prefix, layout.masks, files)
        taken = {name for names in found_masks.values() for name in names}
        found_images = matching(prefix, layout.images, [f for f in files if f not in taken]) if taken else {}
        if found_images.keys() & found_masks.keys():
            found_images, found_masks = by_scene(prefix, layout, found_images, found_masks)
            pairs = pair_up(layout, top, found_images, found_masks, writer, problems)
            used = {name for _, *names in pairs for name in names}
            writer.skipped += folders.topmost([name for name in files if name not in used], used)
            for split, *_ in pairs:
                writer.origins.setdefault(split, f"{top / layout.images} ({layout.name})")
            return layout, top, pairs
    examples = list({Path(name).parent: name for name in files}.values())
    raise UserError(
        f"found no images with masks in {root}"
        + (f" by --images {images} and --masks {masks}" if images else "")
        + ". "
        "Describe the layout, as in --images 'photos/{split}/{id}.jpg' --masks 'gt/{split}/{id}_ids.png'."
        f"\nIts images include: {a_few(examples, 6) or 'none'}"
    )


def matching(prefix: str, pattern: str, files: list[str], stars_pair: bool = False) -> Found:
    """A pattern without a suffix takes any image's."""
    stem, suffix = re.fullmatch(r"(?:\./)?(.*?)(\.\*|\.[A-Za-z]{3,4})?", pattern).groups()  # type: ignore[union-attr]
    expression = re.escape(prefix)
    for piece in re.split(r"(\{id\}|\{split\}|\*\*/|\*)", stem):
        if piece in ("{id}", "{split}"):
            name = piece[1:-1]
            text = ".*?" if piece == "{id}" else "[^/]+?"
            expression += f"(?P={name})" if f"(?P<{name}>" in expression else f"(?P<{name}>{text})"
        else:
            expression += {"**/": "((?:.*/)?)", "*": "([^/]*)"}.get(piece, re.escape(piece))
    regex = re.compile(expression + (r"\.\w+" if suffix in (None, ".*") else re.escape(suffix)), re.IGNORECASE)
    matches = [(match, name) for name in files if (match := regex.fullmatch(folders.clean(name)))]
    splits = folders.name_splits({match["split"] for match, _ in matches}) if "{split}" in pattern else None
    found: Found = {}
    for match, name in matches:
        if split := "train" if splits is None else splits.get(match["split"]):
            key = "/".join(sorted(match.groups())) if stars_pair else match["id"]
            found.setdefault((split, key), []).append(name)
    return found


def by_scene(prefix: str, layout: Layout, images: Found, masks: Found) -> tuple[Found, Found]:
    """Where an id recurs, what the patterns' stars have matched tells the scenes apart."""
    if all(len(names) == 1 for names in images.values()) or layout.images.count("*") != layout.masks.count("*"):
        return images, masks
    return (
        matching(prefix, layout.images, sorted(itertools.chain(*images.values())), stars_pair=True),
        matching(prefix, layout.masks, sorted(itertools.chain(*masks.values())), stars_pair=True),
    )


def pair_up(layout: Layout, top: Path, images: Found, masks: Found, writer: Writer, problems: list[str]) -> list[Pair]:
    if ("{split}" in layout.images) != ("{split}" in layout.masks):
        raise UserError("put {split} into both --images and --masks, or into neither.")
    with_masks = {split for split, _ in masks} - ({"test"} if layout.hidden_test else set())
    for split in sorted({split for split, _ in images} - with_masks - {"train"}):
        writer.notes.append(f"the {split} split has no masks, so it is left out.")
    images, masks = (
        {key: v for key, v in each.items() if key[0] in with_masks | {"train"}} for each in (images, masks)
    )
    splits = {key: key[0] for key in images | masks if key in masks or not layout.spare_images}
    if layout.lists and (listed := listed_splits(top / layout.lists)):
        splits = {
            ("train", name): split for name, split in listed.items() if ("train", name) in masks or split != "test"
        }
    paired_masks = {os.path.splitext(names[0])[0] for key, names in masks.items() if key in images}
    pairs = []
    for key, split in splits.items():
        for names in images.get(key, []), masks.get(key, []):
            problems += [f"{name}: it has the same stem as {names[0]}" for name in names[1:]]
        if key in images and key in masks:
            pairs.append((split, images[key][0], masks[key][0]))
        else:
            there = [*images.get(key, []), *masks.get(key, []), f"{key[1]} (listed in {layout.lists})"][0]
            if continues_a_mask(there, paired_masks):
                problems.append(f"{there}: it seems to be a second mask. Merge each image's masks into one file")
            else:
                problems.append(f"{there}: it has no {'mask' if key in images else 'image'}")
    return pairs


def continues_a_mask(name: str, masks: set[str]) -> bool:
    """As scan_mask_1.png does scan_mask.png. `masks` are the paths of the paired masks, without their suffixes."""
    stem = os.path.splitext(name)[0]
    return any(stem[: gap.start()] in masks for gap in re.finditer(r"[_ .(-]", stem))


def listed_splits(folder: Path) -> dict[str, str]:
    """Each id's split. trainval.txt gives the training split only where there is no train.txt."""
    files = {"train": folder / ("train.txt" if (folder / "train.txt").exists() else "trainval.txt")}
    listed: dict[str, str] = {}
    for split, path in (files | {"validation": folder / "val.txt", "test": folder / "test.txt"}).items():
        if path.is_file():
            with open_text(path) as file:
                listed |= {folders.clean(line.split()[0]): split for line in file if line.strip() and line[0] != "#"}
    return listed
