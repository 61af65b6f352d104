"""Small data sets that the tests write."""

import numpy as np
from PIL import Image


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def noise(seed, height=12, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def class_folders(root, classes=("cat", "dog"), each=3):
    for label, name in enumerate(classes):
        for index in range(each):
            pixels = noise(100 * label + index, 12 + index) // 2
            pixels[..., label % 3] += 120
            save(root / name / f"{index}.png", pixels)
    return root


def mask_folders(root, masks):
    for index, mask in enumerate(masks):
        save(root / "images" / f"{index}.png", noise(index, *np.shape(mask)[:2]))
        save(root / "masks" / f"{index}.png", mask)
    return root


def stripes(*ids, height=12, width=16):
    return np.tile(np.array(ids, np.uint8)[np.arange(width) * len(ids) // width], (height, 1))
