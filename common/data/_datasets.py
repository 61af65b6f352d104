"""A user's map-style `Dataset` as a split."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from common._system.signals import _obey_only_parent
from common.data.splits import Split
from common.errors import UserError, warn
from common.sampling import _reseed


@dataclass
class DatasetSplit(Split):
    dataset: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    seed: int = 0
    workers: int = 0
    target_counts: np.ndarray | None = None

    def __getitems__(self, keys: list[int]) -> Any:
        return (self.collate or default_collate)([self._sample(key) for key in keys])

    def _sample(self, key: int) -> Any:
        epoch, position = divmod(key, len(self))
        index = int(self.rows[position])
        _reseed(self.seed, epoch, index, 1)
        return self.dataset[index]

    def loader(self, sampler: Iterable[list[int]], device: torch.device) -> DataLoader:
        return DataLoader(
            self,  # type: ignore[arg-type]
            batch_sampler=sampler,
            collate_fn=_unchanged,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            worker_init_fn=_obey_only_parent,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or starting an epoch would draw from the global one
        )

    def count_targets(self, keys: np.ndarray) -> int:
        if self.target_counts is None:
            return len(keys)
        return int(self.target_counts[self.rows[keys % len(self)]].sum())

    @property
    def cheap_batch(self) -> int:
        return 1

    def probe(self) -> str:
        """A digest of a few samples, since reading them all could take hours."""
        keys = np.unique(np.linspace(0, len(self) - 1, 8, dtype=int)).tolist()
        first, second = (hashlib.sha256(_content([self._sample(key) for key in keys])).hexdigest() for _ in range(2))
        if first != second:
            warn(
                f"the {self.name} data set gives other samples when asked again, so the result will depend on the "
                "processes and on resuming. Draw from torch, numpy.random or random, not from a generator of its own."
            )
        return first[:16]


def check_map_style(name: str, dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise UserError(f"{name} is a DataLoader. Pass its data set and its collate_fn: the run makes the loader.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"the {name} data set is iterable, so a step cannot be looked up by its number: the same result on any "
            "number of processes and exact resume would be lost. Give it __len__ and __getitem__ "
            "(with `datasets`, load it without streaming=True)."
        )
    if not len(dataset):
        raise UserError(f"the {name} data set is empty.")


def _unchanged(batch: Any) -> Any:
    return batch


def _content(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu().double().numpy()
    if isinstance(value, str | bytes | int | float):
        return repr(value).encode()
    if isinstance(value, Mapping | Sequence):
        return b",".join(map(_content, value.values() if isinstance(value, Mapping) else value))
    return value.tobytes() if hasattr(value, "tobytes") else b""
