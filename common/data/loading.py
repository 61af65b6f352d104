"""From --data to `Data`: pick the source's reader, prepare it once per machine, and map the result."""

import hashlib
import json
import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState

from common._system.files import as_json, write_whole
from common._system.leader import on_main, once_per_machine
from common.data import _checks, _summary, cache, folders, hub, synthetic
from common.data._images import reader as classification
from common.data._masks import reader as segmentation
from common.data.splits import Arrays, Data, Split, _agreed, _first_reading, _scored_spec, cut_splits
from common.errors import UserError, warn
from common.options import _later_value

# Flags that change what is decoded, and that older scripts lack.
_LATER_FLAGS = ("labels", "resize", "images", "masks", "mask_threshold", "keep_255", "missing", "dates", "encoding")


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
    if _scored_spec(args) not in (None, spec):
        raise UserError("this model was not trained on the generated data, so it cannot be scored on it.")
    digest = "synthetic-" + hashlib.sha256(repr(spec).encode()).hexdigest()[:8]
    return _finished(args, stored, spec, digest, {"origins": dict.fromkeys(stored, "generated")})


def _cached(args: Namespace, identity: list[Any], decode: Callable[[cache.Writer, hub.Source], None]) -> Data:
    if _scored_spec(args) or not _first_reading(args):
        identity += [_first_reading(args), _scored_spec(args), *(_later_value(args, name) for name in _LATER_FLAGS)]

    def prepare() -> Path:
        path = Path(args.data).expanduser()
        if path.exists():
            states = (
                state for each in [path, *classification._label_files(args)] for state in folders.file_states(each)
            )
            version = cache.fingerprint(states)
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
    return _finished(args, *cache.open_entry(entry, show_notes=False), json.loads((entry / "index.json").read_bytes()))


def _finished(
    args: Namespace, stored: dict[str, Arrays], spec: dict[str, Any], digest: str, record: dict[str, Any]
) -> Data:
    """Cuts the splits, checks them, and says what was understood."""
    for note in record.get("notes", []) if PartialState().is_main_process else []:
        warn(note)
    if _scored_spec(args):  # nothing is held out, and one class or split is enough
        splits = [Split(name, arrays, np.arange(len(arrays["targets"]))) for name, arrays in stored.items()]
        return _agreed(Data(args.data, spec, digest, splits[0], splits))
    data = _agreed(Data(args.data, spec, digest, *cut_splits(stored, args)))
    data.summary = on_main(lambda: _inspect(data, args, record))
    if _later_value(args, "check_data"):
        on_main(lambda: _write_check(data, args))
        PartialState().destroy_process_group()
        raise SystemExit(0)
    return data


def _inspect(data: Data, args: Namespace, record: dict[str, Any]) -> dict[str, Any]:
    summary = _summary.describe(data, record.get("origins", {}), record.get("skipped", []))
    print(_summary.as_lines(summary), flush=True)
    found = list(_checks.findings(data, summary))
    for finding in found:
        if finding.fatal and not _first_reading(args):
            raise UserError(f"in {args.data}, {finding.text}")
        warn(finding.text)
    return summary | {"warnings": record.get("notes", []) + [finding.text for finding in found]}


def _write_check(data: Data, args: Namespace) -> None:
    from common.data._preview import draw  # matplotlib is slow to import

    (folder := Path(args.output_dir)).mkdir(parents=True, exist_ok=True)
    if (card := folder / "model.json").exists() and json.loads(card.read_bytes())["spec"] != data.spec:
        raise UserError(f"{folder} holds a run on other data. Choose another --output-dir.")
    write_whole(folder / "data.json", as_json(data.summary))
    write_whole(folder / "data.png", draw(data, args))
    print(f"Wrote data.json and data.png to {folder}")


def _check_normalisation(args: Namespace, channels: int) -> None:
    for flag, values in ("--mean", args.mean), ("--std", args.std):
        if values and len(values) not in (1, channels):
            raise UserError(f"{flag} has {len(values)} values, and the images have {channels} channels.")
