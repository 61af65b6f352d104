"""Splits as the loop sees them, and how the options cut them from the stored arrays."""

import base64
import contextlib
import dataclasses
import itertools
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader

from common.accelerator import obey_only_parent, read_card
from common.data import hold_out
from common.data.read_options import ReadOptions
from common.errors import UserError, refuse_if_any, warn

GPU_MEMORY_SHARE = 0.25

Arrays = dict[str, np.ndarray]


@dataclass
class Split:
    """`arrays` has `inputs` and `targets`; segmentation adds `labelled` (pixels per mask) and the full-size masks."""

    name: str
    arrays: Arrays
    rows: np.ndarray
    origin: str = ""  # how it was drawn, if it was held out or has lost samples
    on_gpu: list[Tensor] = field(default_factory=list)

    workers = 0
    seeds_itself = True  # a sample's key fixes its random numbers, so the accelerator need not look for draws

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, keys: list[int]) -> tuple[Tensor, ...]:
        key_array = np.array(keys, dtype=np.int64)
        positions = key_array % len(self)
        if self.on_gpu:
            index = torch.from_numpy(positions).pin_memory().to(self.on_gpu[0].device, non_blocking=True)
            return *(tensor[index] for tensor in self.on_gpu), torch.from_numpy(key_array).pin_memory()
        rows = self.rows[positions]
        return tuple(map(torch.from_numpy, (self.arrays["inputs"][rows], self.arrays["targets"][rows], key_array)))

    def loader(self, sampler: Iterable[list[int]], device: torch.device, collate: Any = None) -> DataLoader:
        """`collate` takes and returns a whole batch."""
        gpu = device.type == "cuda"
        if gpu and not self.on_gpu and self.fits_on(device):
            self.on_gpu = [_copy_rows(self.arrays[name], self.rows, device) for name in ("inputs", "targets")]
        workers = 0 if self.on_gpu else self.workers
        return DataLoader(
            self,  # type: ignore[arg-type]
            batch_sampler=sampler,
            collate_fn=collate or (lambda batch: batch),
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=obey_only_parent,
            multiprocessing_context="fork" if workers else None,
            pin_memory=gpu and not self.on_gpu,
            generator=torch.Generator(),  # or starting an epoch would draw from the global one
        )

    def fits_on(self, device: torch.device) -> bool:
        size = len(self) * (self.arrays["inputs"][0].nbytes + self.arrays["targets"][0].nbytes)
        return size < GPU_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]

    def some_inputs(self, values: int) -> Tensor:
        """Evenly spaced samples that hold about this many numbers, to fit a first layer to."""
        count = max(64, values // self.arrays["inputs"][0].size)
        return torch.from_numpy(self.arrays["inputs"][self.rows[:: max(1, len(self) // count)]])

    def class_weights(self, classes: int, power: float) -> Tensor:
        """Each class's frequency to the power -`power`, scaled so that the average sample weighs 1."""
        counts = np.bincount(self.arrays["targets"][self.rows], minlength=classes)
        weights = counts.clip(min=1) ** -float(power)
        return torch.tensor(weights * len(self) / (weights * counts).sum(), dtype=torch.float32)

    @property
    def cheap_batch(self) -> int:
        """How many samples surely fit in memory without gradients."""
        return min(1024, 2**18 // self.arrays["inputs"][0].size)

    def full_masks(self, keys: Tensor) -> Sequence[Tensor]:
        """The masks at their own size, which is where predictions are scored."""
        return _FullMasks(self.arrays, self.rows[keys.cpu().numpy()])

    @property
    def hashes(self) -> np.ndarray:
        """Equal for equal samples. Generated data has none."""
        return self.arrays["trait_hash"][self.rows] if "trait_hash" in self.arrays else np.zeros(0, np.uint64)

    def without(self, hashes: np.ndarray) -> "Split":
        if not len(self.hashes):
            return self
        return dataclasses.replace(self, rows=self.rows[~np.isin(self.hashes, hashes)])

    @property
    def has_files(self) -> bool:
        """Or else its samples are rows."""
        return "trait_files" in self.arrays

    def names(self) -> list[Any]:
        """Each sample's file, or its row."""
        if "names" not in self.arrays:
            return self.rows.tolist()
        lines = self.arrays["names"].tobytes().splitlines()
        return json.loads(b"[" + b",".join(lines[row] for row in self.rows.tolist()) + b"]")


@dataclass
class _FullMasks(Sequence[Tensor]):
    """Unpacks each mask only when it is asked for: a batch of photos' masks may not fit in memory."""

    arrays: Arrays
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _FullMasks(self.arrays, self.rows[index])
        if "packed" not in self.arrays:
            return torch.tensor(self.arrays["targets"][self.rows[index]], dtype=torch.long)
        start, end = self.arrays["packed_span"][self.rows[index]]
        shape = self.arrays["full_shape"][self.rows[index]]
        mask = np.frombuffer(zlib.decompress(self.arrays["packed"][start:end].tobytes()), np.int16)
        return torch.from_numpy(mask.reshape(shape).astype(np.int64))


@dataclass
class Data:
    source: str
    spec: dict[str, Any]  # what prediction needs to know: classes and image size, or a table's columns
    digest: str  # of the content, so it is the same wherever the files lie
    train: Split
    evaluation: list[Split]  # validation before test
    summary: dict[str, Any] = field(default_factory=dict)  # what a reader understood, for data.json
    baseline: dict[str, Any] = field(default_factory=dict)  # the trivial "answer", and its "scores"
    seen_before: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # by the run that it starts from
    holds_out_latest: bool = False  # of a table's rows, in time
    line: Any = None  # a table's ridge regression
    task: str | None = None  # classification, segmentation or regression

    @property
    def input_shape(self) -> list[int]:
        """Of a small batch, as the model takes it."""
        if self.task == "regression":
            return [16, self.spec["features"]]
        return [1, self.spec["channels"], *self.spec["image_size"][::-1]]

    @property
    def feature_spans(self) -> list[slice]:
        """Where each of a table's columns lies among the features."""
        ends = itertools.accumulate(map(width_of, self.spec["columns"]), initial=0)
        return [slice(start, end) for start, end in itertools.pairwise(ends)]

    @property
    def tile_side(self) -> int | None:
        """Of the training images with masks, if they were all one square size."""
        sides = np.unique(self.train.arrays.get("full_shape", []))
        return int(sides[0]) if len(sides) == 1 else None

    def trained_on(self) -> str:
        """For trained_on.json."""
        return base64.b64encode(np.union1d(self.train.hashes, self.seen_before).astype("<u8").tobytes()).decode()

    def held_out_names(self) -> list[Any]:
        """The files or rows of the validation split, if it was cut from the training split."""
        if (
            "names" not in self.train.arrays
            or not self.evaluation
            or self.evaluation[0].arrays is not self.train.arrays
        ):
            return []
        return dataclasses.replace(self.evaluation[0], rows=np.sort(self.evaluation[0].rows)).names()


def width_of(column: dict[str, Any]) -> int:
    """How many features a table's column gives."""
    if "effects" in column:
        return 1
    if "categories" in column:
        return len(column["categories"])
    cycles = 3 if "date_format" in column else 0
    return 1 + cycles + column["has_missing"]


def _agreed(data: Data) -> Data:
    (first_source, first_digest), *others = gather_object([(data.source, data.digest)])
    differing = [
        f"{source} on process {rank} differs from {first_source} on process 0"
        for rank, (source, digest) in enumerate(others, 1)
        if digest != first_digest
    ]
    refuse_if_any(differing, "the machines have different data. Give each the same files:")
    return data


def trained_on(run: Path, accept: Sequence[str] = ()) -> np.ndarray:
    """The hashes of the samples that a run has trained on. Generated data has none."""
    hashes = noted_hashes(run)
    if not (len(hashes) or "overlap" in accept or (read_card(run)["data_digest"] or "").startswith("synthetic")):
        raise UserError(
            f"{run} has no list of the samples that it trained on (trained_on.json), so they cannot be left out of a "
            "score. If it has trained on none of this data, go on with --accept overlap"
        )
    return hashes


def noted_hashes(run: Path) -> np.ndarray:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return np.frombuffer(base64.b64decode(json.loads((run / "trained_on.json").read_bytes())), "<u8")
    return np.zeros(0, np.uint64)


def whole_splits(stored: dict[str, Arrays], options: ReadOptions) -> dict[str, Split]:
    if "train" not in stored:
        raise UserError(f"{options.data} has no training samples; it has only: {', '.join(stored) or 'nothing'}.")
    return {name: Split(name, arrays, np.arange(len(arrays["targets"]))) for name, arrays in stored.items()}


def cut_splits(stored: dict[str, Arrays], options: ReadOptions) -> tuple[Split, list[Split]]:
    """Holds out a validation split where one is asked for or nothing else can be scored, and applies the limits."""
    splits = whole_splits(stored, options)
    train = splits.pop("train")
    is_published = "trait_published" in train.arrays  # CIFAR and MNIST are cut as others cut them
    given = np.concatenate([train.hashes[:0], *(split.hashes for split in splits.values())])
    if hold_out.is_needed(list(splits), options):
        train.rows, held_out, how = hold_out.draw(train.arrays, options)
        splits["validation"] = Split("validation", train.arrays, held_out, f"held out of train, {how}")
    splits["train"] = train if is_published else _without_scored(train, given, options)
    return limited(splits, options)


def limited(splits: dict[str, Split], options: ReadOptions) -> tuple[Split, list[Split]]:
    evaluation = [_limited(splits[name], options.limit_eval) for name in ("validation", "test") if name in splits]
    return _limited(splits["train"], options.limit_train), evaluation


def _without_scored(train: Split, scored: np.ndarray, options: ReadOptions) -> Split:
    rest = train.without(scored)
    # A table of few different rows, which recur by their nature.
    if options.target and len(rest) < len(train) and 10 * len(np.unique(train.hashes)) <= len(train):
        return train
    if not len(rest):
        raise UserError(f"every training sample in {options.data} is also in an evaluation split.")
    if len(rest) < len(train):
        rest.origin = f"without {len(train) - len(rest):,} that are also in an evaluation split"
    return rest


def _limited(split: Split, limit: int | None) -> Split:
    if limit is None:
        return split
    if limit > len(split):
        warn(f"the limit is {limit:,}, but the {split.name} split has only {len(split):,} samples. Using them all.")
    rows = split.rows
    targets = split.arrays["targets"]
    if targets.ndim == 1 and targets.dtype.kind == "i":
        labels = targets[rows]
        if np.count_nonzero(np.diff(labels)) < len(np.unique(labels)):
            rows = hold_out.shuffled(rows)  # stored class by class, so the first ones would leave classes out
    return dataclasses.replace(split, rows=rows[:limit])


def _copy_rows(array: np.ndarray, rows: np.ndarray, device: torch.device) -> Tensor:
    pieces = np.array_split(rows, 1 + len(rows) * array[0].nbytes // 2**26)  # never all in host memory at once
    return torch.cat([torch.from_numpy(array[piece]).to(device) for piece in pieces])
