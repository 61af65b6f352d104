"""Generated, learnable data. It has its own seeds, so every process and every --seed gets the same."""

from typing import Any

import numpy as np

from common.data.splits import Arrays
from common.metrics import IGNORE

Generated = tuple[dict[str, Arrays], dict[str, Any]]

NOISE = 0.1  # of the regression target, whose signal has deviation 1: the best R² is about 0.99


def patterns(size: list[int], channels: int, classes: int) -> Generated:
    """Each class is a symmetric 4×4 grid of colours, under noise. Only the first ten classes occur."""
    rng = np.random.default_rng(0)
    width, height = size
    half = rng.integers(0, 192, (10, 4, 2, channels), dtype=np.uint8)
    grids = np.concatenate([half, half[:, :, ::-1]], axis=2)
    templates = grids[:, np.arange(height) * 4 // height][:, :, np.arange(width) * 4 // width]
    labels = rng.integers(0, 10, 4500)
    images = templates[labels] + rng.integers(0, 64, (len(labels), height, width, channels), dtype=np.uint8)
    spec = {"classes": [f"pattern {n}" for n in range(classes)], "image_size": size, "channels": channels}
    return _split(images, labels, test=500), spec


def shapes(size: list[int], ignore_index: int | None) -> Generated:
    """Discs, squares and triangles, each kind with a loose tint, on a noisy ground."""
    rng = np.random.default_rng(0)
    width, height = size
    y, x = np.mgrid[:height, :width] / np.array([height, width])[:, None, None]
    images = np.empty((640, height, width, 3), np.uint8)
    masks = np.zeros((640, height, width), np.int16)
    for image, mask in zip(images, masks):
        image[:] = rng.integers(0, 90, 3)
        for kind in rng.permutation(3):
            centre_y, centre_x = rng.uniform(0.2, 0.8, 2)
            radius = rng.uniform(0.12, 0.22)
            dy = (y - centre_y) / radius
            dx = (x - centre_x) / radius
            inside = [dx**2 + dy**2 < 1, np.maximum(abs(dx), abs(dy)) < 0.85, (dy < 1) & (2 * abs(dx) < dy + 1)][kind]
            image[inside] = rng.integers(50, 150, 3) + 70 * np.eye(3, dtype=int)[kind]
            mask[inside] = kind + 1
        image += rng.integers(0, 36, image.shape, dtype=np.uint8)
    masks[masks == ignore_index] = IGNORE
    classes = ["background", "disc", "square", "triangle"]
    spec = {"classes": classes, "mask_ids": [0, 1, 2, 3], "image_size": size, "channels": 3}
    return _split(images, masks, test=128, labelled=(masks != IGNORE).sum((1, 2))), spec


def rows() -> Generated:
    """Twenty standard normal features, and a linear target with known noise."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((20480 + 2048, 20))
    weights = rng.standard_normal(20)
    targets = features @ (weights / np.linalg.norm(weights)) + NOISE * rng.standard_normal(len(features))
    columns = [{"name": f"x{n}", "mean": 0.0, "std": 1.0, "has_missing": False} for n in range(20)]
    spec = {"columns": columns, "features": 20, "target": {"name": "y", "mean": 0.0, "std": 1.0}}
    return _split(features.astype(np.float32), targets.astype(np.float32), test=2048), spec


def _split(inputs: np.ndarray, targets: np.ndarray, test: int, **more: np.ndarray) -> dict[str, Arrays]:
    arrays = {"inputs": inputs, "targets": targets, **more}
    parts = {"train": slice(None, -test), "test": slice(-test, None)}
    return {split: {key: array[part] for key, array in arrays.items()} for split, part in parts.items()}
