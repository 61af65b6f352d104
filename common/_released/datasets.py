"""A user's map-style `Dataset` as a split, for `Run`."""

import hashlib
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, set_seed
from torch.utils.data import DataLoader, IterableDataset, default_collate

from common._core.batches.probe import content as _content
from common._core.batches.randomness import reseed
from common.data.splits import Data, Split, _agreed, _hold_out, _shuffled
from common.errors import UserError, warn

STREAMS = {"train": 1, "validation": 6, "test": 7}  # no two splits share random numbers


@dataclass
class DatasetSplit(Split):
    dataset: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    seed: int = 0
    target_counts: np.ndarray | None = None

    def __getitems__(self, keys: list[int]) -> Any:
        return (self.collate or default_collate)([self._sample(key, STREAMS[self.name]) for key in keys])

    def _sample(self, key: int, stream: int = 1) -> Any:
        epoch, position = divmod(key, len(self))
        index = int(self.rows[position])
        reseed(self.seed, epoch, index, stream)
        return self.dataset[index]

    def fits_on(self, device: torch.device) -> bool:
        return False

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


def from_datasets(
    cls: type[Data],
    args: Namespace,
    train: Any,
    validation: Any,
    test: Any,
    collate_fn: Any,
    target_counts: Any,
    spec: Any,
) -> Data:
    given = {name: s for name, s in dict(train=train, validation=validation, test=test).items() if s is not None}
    for name, dataset in given.items():
        check_map_style(name, dataset)
    counts = None if target_counts is None else np.asarray(target_counts)
    if counts is not None and counts.shape != (len(train),):
        raise UserError(f"target_counts needs one number for each of the {len(train):,} training samples.")
    rows = {name: np.arange(len(dataset)) for name, dataset in given.items()}
    if validation is None and args.val_fraction:
        given["validation"] = train
        rows["train"], rows["validation"] = _hold_out(rows["train"], args.val_fraction, "the training data set")
    splits = []
    for name in (name for name in ("train", "validation", "test") if name in given):
        limit = args.limit_train if name == "train" else args.limit_eval
        kept = np.sort(_shuffled(rows[name])[:limit]) if limit else rows[name]  # it may be stored class by class
        splits.append(DatasetSplit(name, {}, kept, [], given[name], collate_fn, args.seed, counts))
    probe = "-".join(split.probe() for split in splits)
    set_seed(args.seed)  # the probe has drawn from the generators
    if len(set(gather_object([probe]))) > 1:
        warn("the processes' data sets give different samples. Build them from the same files and seed.")
    source = type(train).__name__ if args.data in (None, "synthetic") else str(args.data)
    digest = "datasets-" + "-".join(str(len(dataset)) for dataset in given.values())
    return _agreed(cls(source, spec or {}, digest, splits[0], list(splits[1:]), probe=probe))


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
