"""A summary of a loader's data, by which another run is noticed. Reading every sample could take hours.

Floats are projected on a fixed random direction, not hashed: data that is computed at the start may round otherwise on
another processor, and is still the same data.
"""

import contextlib
import functools
import hashlib
import math
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler, Subset, TensorDataset

from .gathering import leaves
from .loader import Fetcher, Loader, unchanged
from .randomness import reseed

FEWEST_SAMPLES = 8
MOMENT_SECONDS = 0.2
PATIENCE_SECONDS = 60
PIECE = 2**16  # numbers that are projected at a time
ROUNDING = 2e-6  # of the floats' norm

Summary = tuple[int, float, float]  # a checksum of all but the floats, their projection, and their squared norm


class Sketch:
    def __init__(self) -> None:
        self.checksum = 0
        self.projection = 0.0
        self.squares = 0.0
        self.directions = np.random.RandomState(0)  # its numbers are the same in every version

    @property
    def summary(self) -> Summary:
        return self.checksum, self.projection, self.squares

    def add(self, value: Any) -> None:
        if not isinstance(value, Tensor | np.ndarray | float):
            self.checksum = zlib.crc32(content(value), self.checksum)
            return
        flat = value.detach().to_dense().reshape(-1) if isinstance(value, Tensor) else np.ravel(value)
        for start in range(0, len(flat), PIECE):
            piece = flat[start : start + PIECE]
            if isinstance(piece, Tensor):
                piece = (piece.float() if piece.is_floating_point() else piece).cpu().numpy()
            if piece.dtype.kind != "f":
                self.checksum = zlib.crc32(content(piece), self.checksum)
                continue
            piece = piece.astype(np.float32)
            piece = np.copysign(np.log1p(np.abs(piece)), piece)  # so that a column of large numbers hides no other
            piece[~np.isfinite(piece)] = -100
            shift = self.directions.randint(PIECE)
            self.projection += float((piece * direction()[shift:][: len(piece)]).sum(dtype=np.float64))
            self.squares += float((piece * piece).sum())


@functools.cache
def direction() -> np.ndarray:
    return np.random.RandomState(0).standard_normal(2 * PIECE).astype(np.float32)


def sketch(loader: Loader) -> dict[str, Summary | str]:
    """Of the tensors and arrays that the data set and the sampler hold, and of the first 8, 16, 32 … samples read."""
    held = Sketch()
    held.add([len(loader.dataset), isinstance(loader.sampler, SequentialSampler)])  # type: ignore[arg-type]
    for array in arrays_in([loader.dataset, loader.batch_sampler], set()):
        held.add(array)
    return {"in memory": held.summary} | in_worker(loader)


def arrays_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """A file that is mapped into memory may be huge, so it is only sampled."""
    if id(value) in seen or isinstance(value, str | int | float | np.memmap):
        return
    seen.add(id(value))
    if isinstance(value, Tensor | np.ndarray):
        if not isinstance(getattr(value, "base", None), np.memmap):
            yield value
    elif isinstance(value, list | tuple | range) and len(value) and isinstance(value[0], int | float | np.number):
        with contextlib.suppress(ValueError, TypeError):
            yield np.array(value)
    elif isinstance(value, list | tuple):
        if len(value) < 100 or any(True for _ in arrays_in(value[0], set())):
            for each in value:
                yield from arrays_in(each, seen)
    elif isinstance(value, dict):
        for each in value.values():
            yield from arrays_in(each, seen)
    elif hasattr(value, "__len__") and hasattr(value, "__dict__") and not isinstance(value, type | torch.nn.Module):
        for each in vars(value).values():
            yield from arrays_in(each, seen)


class Samples:
    """A data set of one entry."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher

    def __getitem__(self, _: int) -> dict[str, Summary | str]:
        """Empty for a data set that does not repeat itself."""
        dataset = self.fetcher.dataset
        spread = np.unique(np.linspace(0, len(dataset) - 1, FEWEST_SAMPLES, dtype=int)).tolist()
        first = content(self.read(spread))
        if content(self.read(spread)) != first:
            return {}
        found: dict[str, Summary | str] = {"spread": hashlib.sha256(first).hexdigest()[:16]}
        deadline = time.monotonic() + MOMENT_SECONDS * (not is_all_in_memory(dataset))
        stride = next(n for n in range(int(0.618 * len(dataset)), len(dataset) + 2) if math.gcd(n, len(dataset)) == 1)
        samples = Sketch()
        for count in range(1, len(dataset) + 1):
            sample = self.read([count * stride % len(dataset)])
            if count <= 64 and content(self.read([count * stride % len(dataset)])) != content(sample):
                return {}
            for leaf in leaves(sample):
                samples.add(leaf)
            if count.bit_count() == 1 or count == len(dataset):
                found[str(count)] = samples.summary
            if count >= FEWEST_SAMPLES and time.monotonic() > deadline:
                break
        return found

    def read(self, indices: list[int]) -> Any:
        reseed(0)
        return self.fetcher.fetch(indices)


def is_all_in_memory(dataset: Any) -> bool:
    return is_all_in_memory(dataset.dataset) if type(dataset) is Subset else type(dataset) in (TensorDataset, Tensor)


def repeats_itself(loader: Loader) -> bool:
    """When it is asked again, with the same seeds."""
    try:
        return bool(Samples(loader.fetcher)[0])
    except Exception:  # it can be read only in a worker, or has other keys than numbers
        return True


def in_worker(loader: Loader) -> dict[str, Summary | str]:
    """Forked, since reading may change a data set: it may draw from its own generator, or open a file.

    Empty where a worker cannot read the samples, as when they lie on a GPU or have other keys than numbers.
    """
    worker: DataLoader = DataLoader(
        Samples(loader.fetcher),  # type: ignore[arg-type]
        batch_size=None,
        sampler=[0],
        collate_fn=unchanged,
        num_workers=1,
        worker_init_fn=loader.fetcher.in_worker if loader.num_workers else None,
        multiprocessing_context="fork",
        timeout=PATIENCE_SECONDS,
        generator=torch.Generator(),
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(iter(worker))[0]
    except Exception:  # a fault of the data set shows in training, with its own traceback
        return {}


def differ(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """As far as both have looked. The exact digest counts only where one of them has nothing else."""
    names = ours.keys() & theirs.keys()
    if names == {"spread"}:
        return ours["spread"] != theirs["spread"]
    pairs = ((ours[name], theirs[name]) for name in names - {"spread"})
    return any(a[0] != b[0] or abs(a[1] - b[1]) > ROUNDING * math.sqrt(a[2] + b[2]) for a, b in pairs)


def content(value: Any) -> bytes:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().double().numpy()
    if isinstance(value, str | bytes | int | float):
        return repr(value).encode()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, np.ndarray) and value.dtype == object:  # its bytes are addresses
        value = value.tolist()
    if isinstance(value, Sequence):
        return b",".join(map(content, value))
    return value.tobytes() if hasattr(value, "tobytes") else b""
