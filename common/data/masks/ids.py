"""Mask files to ids, and ids to labels."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from common.data import folders
from common.data.images.pictures import ORIENTATION, File, opened, orientation
from common.data.text import open_text
from common.errors import UserError, refuse_if_any
from common.metrics import IGNORE

MOST_CLASSES = 10_000
VOID = 255  # ignored by convention, unless it is the only foreground or a listed class
UNKNOWN = IGNORE - 1
LARGEST_ID = 65535

Colours = dict[int, int]  # 0xRRGGBB to id


def read_classes(path: Path, encoding: str | None = None) -> tuple[list[str], Colours]:
    """One class per line, in id order: `name`, or with a colour `name R G B`, `R G B name` or `name #rrggbb`."""
    with open_text(path, encoding) as file:
        lines = [folders.clean(line.strip(" \t\r\n\xa0\x1a\ufeff")) for line in file]
    lines = [line for line in lines if line and not line.startswith("# ")]
    names = []
    colours = {}
    gap = r"[\s,;:]+"
    rgb = rf"(?:(?P<r>\d+){gap}(?P<g>\d+){gap}(?P<b>\d+)|#(?P<hex>[0-9a-fA-F]{{6}}))"
    for index, line in enumerate(lines):
        match = re.fullmatch(rf"(?P<name>.+?){gap}{rgb}", line) or re.fullmatch(rf"{rgb}{gap}(?P<name>.+)", line)
        names.append(match["name"] if match else line)
        if match:
            channels = list(bytes.fromhex(match["hex"])) if match["hex"] else [int(match[key]) for key in "rgb"]
            colour = int(pack(np.array(channels)))
            if max(channels) > 255 or colour in colours:
                raise UserError(f"{path}: the colour in '{line}' is above 255 or is listed twice.")
            colours[colour] = index
    repeated = [name for name, count in Counter(names).items() if count > 1]
    refuse_if_any(repeated, f"{path} lists these classes more than once:")
    return names, colours


def read_ids(
    file: File, names: list[str], colours: Colours, threshold: int | None = None, alpha: bool = False
) -> tuple[np.ndarray, bool]:
    """The upright mask's ids, and whether the file had an EXIF orientation of its own.

    With a `threshold` they are 0 and 255. With `alpha` they lie in that channel.
    """
    with opened(file) as image:
        if image.format in ("JPEG", "MPO") and threshold is None:
            raise ValueError("a mask saved as JPEG has lost its ids; if it is binary, pass --mask-threshold 128")
        turned = orientation(image) != 1
        mask = ImageOps.exif_transpose(image)
        mask = mask.convert("RGBA").getchannel("A") if alpha else mask
        if threshold is not None:
            values = np.asarray(mask) if mask.mode[0] in "IF" else np.asarray(mask.convert("RGB")).max(2)
            return np.where(values >= threshold, VOID, 0).astype(np.uint16), turned
        if mask.mode in ("P", "PA"):
            ids = palette_ids(mask, len(names), colours)
        elif mask.mode in ("RGB", "RGBA", "CMYK"):
            ids = colour_ids(np.asarray(mask.convert("RGB")), colours)
        else:
            ids = np.asarray(mask.getchannel(0) if mask.mode == "LA" else mask)
            if mask.mode == "L" and colours:  # an optimiser may have turned a black, grey and white file grey
                ids = by_colour(ids.astype(np.int32) * 0x010101, colours, otherwise=ids)
        if ids.dtype == bool:  # True is stored as 255
            return (ids.view(np.uint8) > 0).astype(np.uint16), turned
        if ids.min() < 0 or ids.max() > LARGEST_ID or (ids.dtype.kind == "f" and (ids % 1).any()):
            raise ValueError(f"ids must be whole numbers from 0 to {LARGEST_ID}")
    return ids.astype(np.uint16), turned


def turn_like_photo(ids: np.ndarray, photo_orientation: int) -> np.ndarray:
    mask = Image.fromarray(ids)
    mask.getexif()[ORIENTATION] = photo_orientation
    return np.asarray(ImageOps.exif_transpose(mask))


def pack(rgb: np.ndarray) -> np.ndarray:
    return (rgb[..., 0].astype(np.int32) << 16) | (rgb[..., 1].astype(np.int32) << 8) | rgb[..., 2]


def by_colour(packed: np.ndarray, colours: Colours, otherwise: np.ndarray | None) -> np.ndarray:
    present = np.unique(packed)
    unknown = [colour for colour in present.tolist() if colour not in colours]
    if not unknown:
        return np.array([colours[colour] for colour in present.tolist()])[np.searchsorted(present, packed)]
    if otherwise is not None:
        return otherwise
    colour = tuple(unknown[-1].to_bytes(3))
    table = "is not in classes.txt" if colours else "needs a colour table"
    raise ValueError(f"the colour {colour} {table}: give each class a line 'name R G B' in classes.txt")


def colour_ids(rgb: np.ndarray, colours: Colours) -> np.ndarray:
    grey = (rgb == rgb[..., :1]).all()
    return by_colour(pack(rgb), colours, otherwise=rgb[..., 0] if grey else None)


def palette_ids(mask: Image.Image, classes: int, colours: Colours) -> np.ndarray:
    indices = np.asarray(mask.getchannel(0) if mask.mode == "PA" else mask)
    palette = np.zeros((256, 3), np.uint8)
    entries = np.reshape(mask.getpalette() or [], (-1, 3))
    palette[: len(entries)] = entries
    # Optimisers and GIF writers renumber a grey image's values, so there the greys are the ids.
    # A palette for display has colours, or greys far apart, and there the indices are.
    greys = palette[:, 0]
    used = np.unique(indices)
    distinct_greys = (palette == greys[:, None]).all() and len(np.unique(greys[used])) == len(used)
    renumbered = distinct_greys and ((greys <= max(classes, 63)) | (greys == VOID)).all()
    ids = greys[indices] if renumbered else indices
    return by_colour(pack(palette)[indices], colours, otherwise=ids) if colours else ids


@dataclass
class Labelling:
    """Which id in the files is which class."""

    classes: list[str]
    mask_ids: list[int]
    ignored: list[int]
    indices: list[int] | None = None  # of the classes, where a model has them in another order

    @classmethod
    def choose(cls, id_sets: set[frozenset[int]], names: list[str], ignore_index: int | None) -> "Labelling":
        """`id_sets` holds the sets of ids that occur together in a mask."""
        ignored = [] if ignore_index is None else [ignore_index]
        present = set().union(*id_sets) - set(ignored)
        if present == {0, VOID} and len(names) <= 2:
            return cls(["background", "foreground"][: 2 - len(names)] + names, [0, VOID], ignored)
        mixed = present == {0, 1, VOID} and {0, VOID} in id_sets and not any(ids >= {1, VOID} for ids in id_sets)
        if mixed and len(names) <= 2:
            raise UserError(
                "some masks are 0/1 and others 0/255. Save them all one way, "
                "or pass --ignore-index 255 if 255 means unlabelled."
            )
        if len(names) <= VOID:
            ignored.append(VOID)
        if names:
            kept = [index for index in range(len(names)) if index not in ignored]
            return cls([names[index] for index in kept], kept, ignored)
        ids = sorted(present - set(ignored))
        return cls([str(value) for value in ids], ids, ignored)

    def labels(self, ids: np.ndarray) -> np.ndarray:
        table = np.full(LARGEST_ID + 1, UNKNOWN, np.int16)
        table[self.mask_ids] = self.indices or np.arange(len(self.mask_ids))
        table[self.ignored] = IGNORE
        labels = table[ids]
        if labels.min() == UNKNOWN:
            stray = ids[labels == UNKNOWN].min()
            advice = f"If it means unlabelled, pass --ignore-index {stray}"
            if stray == len(self.classes) and 0 in self.mask_ids:
                advice = f"If 0 is unlabelled and the list starts at 1, pass --ignore-index 0. {advice} instead"
            raise ValueError(f"id {stray} is beyond the listed classes. {advice}")
        return labels
