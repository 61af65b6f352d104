"""A digest of a few samples, by which a resume notices other data. Reading them all could take hours."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .loader import Fetcher, Loader, unchanged
from .randomness import reseed

SAMPLES = 8
PATIENCE_SECONDS = 60


class Digests:
    """A data set of one entry."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher

    def __getitem__(self, _: int) -> str:
        indices = np.unique(np.linspace(0, len(self.fetcher.dataset) - 1, SAMPLES, dtype=int)).tolist()
        reseed(0)
        return hashlib.sha256(content(self.fetcher.fetch(indices))).hexdigest()[:16]


def probe(loader: Loader) -> str | None:
    """In a forked worker, since reading may change a data set: it may draw from its own generator, or open a file.

    None where a worker cannot read the samples, as when they lie on a GPU or have other keys than numbers.
    """
    digests: DataLoader = DataLoader(
        Digests(loader.fetcher),  # type: ignore[arg-type]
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
            return list(iter(digests))[0]
    except Exception:  # a fault of the data set shows in training, with its own traceback
        return None


def content(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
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
