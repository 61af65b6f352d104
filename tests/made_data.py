"""Small data sets that the tests write."""

import re
import zlib

import numpy as np
from PIL import Image


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def noise(seed, height=12, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def split_seed(path):
    """An image that is also in an evaluation split is not trained on, so each split needs its own."""
    split = re.match(r"(seg_)?(e?val\w*|test|dev)\b", path.name.lower())
    return zlib.crc32(split[0].encode()) if split else 0


def class_folders(root, classes=("cat", "dog"), each=3):
    for label, name in enumerate(classes):
        for index in range(each):
            pixels = noise(split_seed(root) + zlib.crc32(name.encode()) + index, 12 + index) // 2
            pixels[..., label % 3] += 120
            save(root / name / f"{index}.png", pixels)
    return root


def mask_folders(root, masks):
    for index, mask in enumerate(masks):
        save(root / "images" / f"{index}.png", noise(split_seed(root) + index, *np.shape(mask)[:2]))
        save(root / "masks" / f"{index}.png", mask)
    return root


def stripes(*ids, height=12, width=16):
    return np.tile(np.array(ids, np.uint8)[np.arange(width) * len(ids) // width], (height, 1))
