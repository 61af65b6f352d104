"""A summary of a loader's data, by which another run is noticed. Reading every sample could take hours.

Floats are projected on a fixed random direction, not hashed: data that is computed at the start may round otherwise on
another processor, and is still the same data.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from ..errors import refuse_if_any
from ..processes.exchange import exchange
from ..processes.group import work_while_others_wait
from .gathering import leaves
from .loader import Loader, unchanged
from .randomness import reseed

SAMPLES = 32
MOST_SAMPLES = 4096  # that are read where the processes' arrays differ, to see whether their samples do
READINGS = 3  # two could agree by chance, where an augmentation is rare
PATIENCE_SECONDS = 60  # for one reading: a forked worker can hang on a lock
PIECE = 2**16  # numbers that are projected at a time
ROUNDING = 2e-6  # of the floats' norm

Summary = tuple[int, float, float]  # a checksum of all but the floats, their projection, and their squared norm
Sketches = dict[str, Any]  # summaries by name

OTHER_DATA = (
    "the processes hold different data. Likely causes: ids or an order from a set or an unsorted listing, which "
    "differ by process (use sorted); a split, a shuffle or data that is drawn after each process got a seed of its "
    "own (give it a generator with one seed); or machines with different files:"
)


class Sketch:
    def __init__(self) -> None:
        self.checksum = 0
        self.projection = 0.0
        self.squares = 0.0
        self.directions = np.random.RandomState(0)  # its numbers are the same in every version

    @property
    def summary(self) -> Summary:
        return self.checksum, self.projection, self.squares

    def add_leaves(self, value: Any) -> None:
        for leaf in leaves(value):
            self.add(leaf)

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


def agreed_sketches(loaders: list[Loader]) -> list[Sketches]:
    """The main process's. Every process reads its own data, and all stop if that differs."""
    agreed = []
    for loader in loaders:
        first, *others = everyones_sketches(loader, SAMPLES)
        agreed.append(first)
        # An array may be a cache, or a process's own noise. Only the samples show whether it matters.
        if any(differences(first, theirs) == ["in memory"] for theirs in others):
            first, *others = everyones_sketches(loader, MOST_SAMPLES)
        name = type(loader.dataset).__name__
        differing = [rank for rank, theirs in enumerate(others, 1) if set(differences(first, theirs)) - {"in memory"}]
        refuse_if_any([f"the {name} of process {rank} is not that of process 0" for rank in differing], OTHER_DATA)
    return agreed


def everyones_sketches(loader: Loader, count: int) -> list[Sketches]:
    return exchange(work_while_others_wait(lambda: sketch(loader, count), here=True))


def sketch(loader: Loader, count: int) -> Sketches:
    """Of the tensors and arrays that the data set and the sampler hold, and of `count` samples."""
    held = Sketch()
    held.add([len(loader.dataset), isinstance(loader.sampler, SequentialSampler)])  # type: ignore[arg-type]
    for array in arrays_in([loader.dataset, loader.batch_sampler], set()):
        held.add(array)
    if not (readings := in_worker(loader, count)):
        return {"in memory": held.summary}
    # What is drawn afresh at each read is left out. So a label counts, even where its image does not.
    once, first, *again = readings
    repeated = {name: each for name, each in first.items() if all(other.get(name) == each for other in again)}
    return {"in memory": held.summary} | once | repeated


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


class Readings:
    """A data set whose entries after the first each sketch the same samples, spread over the loader's data."""

    def __init__(self, loader: Loader, count: int) -> None:
        self.loader = loader
        self.size = size = len(loader.dataset)  # type: ignore[arg-type]
        stride = next(n for n in range(int(0.618 * size), size + 2) if math.gcd(n, size) == 1)
        self.indices = [number * stride % size for number in range(1, 1 + max(SAMPLES, min(count, size)))]

    def __getitem__(self, reading: int) -> Sketches | None:
        """An error would leave the worker's iterator to a later fork's garbage collector, which prints a traceback."""
        with contextlib.suppress(Exception):
            return self.sketches(reading)
        return None

    def sketches(self, reading: int) -> Sketches:
        if reading == 0:
            spread = np.unique(np.linspace(0, self.size - 1, 8, dtype=int)).tolist()
            digest = hashlib.sha256(content(self.read(spread))).hexdigest()[:16]  # all that formats 2 and 3 have
            order = list(itertools.islice(self.loader.batches((0,)), 4))
            return {"spread": digest, "order": (zlib.crc32(content(order)), 0, 0)}
        sketches = defaultdict[str, Sketch](Sketch)
        whole = min(8, self.size)
        for count, index in enumerate(self.indices, 1):
            fetched = self.read([index])
            if count <= whole:
                sketches[str(whole)].add_leaves(fetched)
            for name, part in parts("sample", fetched[0] if type(fetched) is list and len(fetched) == 1 else fetched):
                sketches[name].add_leaves(part)
            with contextlib.suppress(Exception):  # it may need several samples, or a GPU
                for name, part in parts("collated", self.loader.fetcher.collate(fetched)):
                    sketches[name].add_leaves(part)
        return {name: each.summary for name, each in sketches.items()}

    def read(self, indices: list[int]) -> Any:
        reseed(0)
        return self.loader.fetcher.fetch(indices)


def parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Such as an image and its label. A long list, or one within a part, is a part itself."""
    if isinstance(value, tuple | list) and len(value) < 10 and "." not in name:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from parts(f"{name}.{key}", each)
    else:
        yield name, value


def in_worker(loader: Loader, count: int) -> list[Sketches]:
    """Forked, since reading may change a data set: it may draw from its own generator, or open a file.

    Empty where a worker cannot read the samples, as when they lie on a GPU or have other keys than numbers.
    """
    try:
        worker: DataLoader = DataLoader(
            Readings(loader, count),  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(1 + READINGS),
            collate_fn=unchanged,
            num_workers=1,
            worker_init_fn=loader.fetcher.in_worker if loader.num_workers else None,
            multiprocessing_context="fork",
            timeout=PATIENCE_SECONDS,
            generator=torch.Generator(),
        )
        with warnings.catch_warnings(action="ignore"):
            readings = list(iter(worker))
        return [] if None in readings else readings
    except Exception:  # a fault of the data set shows in training, with its own traceback
        return []


def differences(ours: Sketches, theirs: Sketches) -> list[str]:
    """The sketches that both have, and that differ. The exact digest counts only where one has nothing else."""
    names = ours.keys() & theirs.keys()
    if names == {"spread"}:
        return [] if ours["spread"] == theirs["spread"] else ["spread"]
    if "order" in names:  # then both have the parts, which replace format 4's sketch of whole samples
        names = {name for name in names if not name.isdecimal()}
    return [name for name in names - {"spread"} if not is_close(ours[name], theirs[name])]


def have_same_samples(ours: Sketches, theirs: Sketches) -> bool:
    """Of two launches, whose samplers may draw other orders."""
    return all(name == "order" or name.startswith("collated") for name in differences(ours, theirs))


def have_same_batches(ours: Sketches, theirs: Sketches) -> bool:
    """As far as that is up to `collate_fn`."""
    return not have_same_samples(ours, theirs) or set(differences(ours, theirs)) <= {"order"}


def is_close(ours: Summary, theirs: Summary) -> bool:
    our_checksum, our_projection, our_squares = ours
    their_checksum, their_projection, their_squares = theirs
    rounding = ROUNDING * math.sqrt(our_squares + their_squares)
    return our_checksum == their_checksum and abs(our_projection - their_projection) <= rounding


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
