"""The folders that torchvision downloads: `cifar-100-python`, and FashionMNIST's IDX files."""

import codecs
import gzip
import pickle
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core.multiarray import _reconstruct

from common.errors import UserError

Found = tuple[dict[str, tuple[np.ndarray, np.ndarray]], list[str]]  # (images, labels) by split, and class names

FASHION_CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


def read(root: Path, channels: int) -> Found | None:
    """`./data` may hold both sets; the script's channels then decide."""
    readers = (read_cifar, read_idx) if channels == 3 else (read_idx, read_cifar)
    return readers[0](root) or readers[1](root)


class ArraysOnly(pickle.Unpickler):
    ALLOWED = {"_reconstruct": _reconstruct, "ndarray": np.ndarray, "dtype": np.dtype, "encode": codecs.encode}

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] not in ("numpy", "_codecs") or name not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not an array")
        return self.ALLOWED[name]


def read_cifar(root: Path) -> Found | None:
    folder = next((f for f in (root / "cifar-100-python", root) if (f / "meta").is_file()), None)
    if folder is None:
        return None
    splits = {}
    classes = []
    for name in ("meta", "train", "test"):
        try:
            with (folder / name).open("rb") as file:
                content = ArraysOnly(file, encoding="latin1").load()
            if name == "meta":
                classes = content["fine_label_names"]
            else:
                images = content["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                splits[name] = images, np.array(content["fine_labels"]).reshape(len(images))
        except Exception as error:
            raise UserError(f"{folder / name} is not a whole CIFAR-100 file ({error}). Download it again.") from None
    return splits, classes


def read_idx(root: Path) -> Found | None:
    places = (root / "FashionMNIST" / "raw", root / "raw", root)
    folder = next((place for place in places if any(place.glob("train-images?idx3-ubyte*"))), None)
    if folder is None:
        return None
    splits = {}
    for split, prefix in ("train", "train"), ("test", "t10k"):
        images = idx_array(folder, f"{prefix}-images?idx3")
        labels = idx_array(folder, f"{prefix}-labels?idx1")
        if len(images) != len(labels):
            raise UserError(f"{folder} has {len(images):,} {prefix} images but {len(labels):,} labels.")
        splits[split] = images[..., None], labels
    count = max(int(labels.max()) + 1 for _, labels in splits.values())
    # The files hold no names, and MNIST's look just the same.
    fashion = count <= 10 and "fashion" in str(folder.resolve()).lower()
    return splits, FASHION_CLASSES if fashion else [str(label) for label in range(max(10, count))]


def idx_array(folder: Path, stem: str) -> np.ndarray:
    path = min(folder.glob(f"{stem}-ubyte*"), default=folder / f"{stem.replace('?', '-')}-ubyte")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is not a whole IDX file ({error}). Download it again.") from None
