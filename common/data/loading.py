"""From --data to `Data`: pick the source's reader, prepare it once per machine, and map the result."""

import hashlib
import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import PartialState

from common._system.leader import once_per_machine
from common.data import cache, folders, hub, synthetic
from common.data._images import reader as classification
from common.data._masks import reader as segmentation
from common.data.splits import Arrays, Data, _agreed, cut_splits
from common.errors import UserError, warn


def load_images(args: Namespace, channels: int, synthetic_classes: int) -> Data:
    _check_normalisation(args, channels)
    if args.data == "synthetic":
        return _generated(args, *synthetic.patterns(args.image_size, channels, synthetic_classes))
    identity = ["images", channels, args.image_size, args.image_column, args.label_column]
    return _cached(args, identity, lambda writer, source: classification.decode(writer, source, args, channels))


def load_segmentation(args: Namespace) -> Data:
    _check_normalisation(args, 3)
    if args.data == "synthetic":
        return _generated(args, *synthetic.shapes(args.image_size or [64, 64], args.ignore_index))
    identity = ["masks", args.image_size, args.longest_side, args.image_column, args.label_column, args.ignore_index]
    return _cached(args, identity, lambda writer, source: segmentation.decode(writer, source, args))


def load_table(args: Namespace) -> Data:
    if args.data == "synthetic":
        return _generated(args, *synthetic.rows())
    from common.data._tables import reader as tabular  # pandas is slow to import

    # The scaling depends on which rows train.
    identity = ["table", args.target, args.drop, args.categorical, args.decimal, args.val_fraction, args.limit_train]
    return _cached(args, identity, lambda writer, source: tabular.decode(writer, source, args))


def _generated(args: Namespace, stored: dict[str, Arrays], spec: dict[str, Any]) -> Data:
    digest = "synthetic-" + hashlib.sha256(repr(spec).encode()).hexdigest()[:8]
    return _agreed(Data("synthetic", spec, digest, *cut_splits(stored, args)))


def _cached(args: Namespace, identity: list[Any], decode: Callable[[cache.Writer, hub.Source], None]) -> Data:
    def prepare() -> Path:
        path = Path(args.data).expanduser()
        if path.exists():
            version = cache.fingerprint(folders.file_states(path))
            return cache.find_or_build([*identity, path.resolve()], version, lambda writer: decode(writer, path))
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", args.data) or path.suffix.lower() in folders.TABLE_SUFFIXES:
            raise UserError(f"--data {args.data}: no such file or folder in {os.getcwd()}. {hub.REMEDY}")
        try:
            source = hub.HubDataset.newest(args.data)
        except hub.Unreachable:
            if not (entry := cache.find_any_version([*identity, args.data])):
                raise
            warn(f"cannot reach the Hub, so {args.data} is as it was when last downloaded.")
            return entry
        return cache.find_or_build([*identity, args.data], source.revision, lambda writer: decode(writer, source))

    entry = once_per_machine(prepare)
    stored, spec, digest = cache.open_entry(entry, show_notes=PartialState().is_main_process)
    return _agreed(Data(args.data, spec, digest, *cut_splits(stored, args), names_file=entry / "train.names"))


def _check_normalisation(args: Namespace, channels: int) -> None:
    for flag, values in ("--mean", args.mean), ("--std", args.std):
        if values and len(values) not in (1, channels):
            raise UserError(f"{flag} has {len(values)} values, and the images have {channels} channels.")
