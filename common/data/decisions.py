"""What a run has decided about its data. It goes on with that, whatever a new run would decide today."""

import base64
import contextlib
import dataclasses
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from common.accelerator import on_main, read_json
from common.data import hold_out
from common.data.read_options import ReadOptions
from common.data.splits import Arrays, Split, cut_splits, limited, noted_hashes, whole_splits
from common.errors import UserError
from common.options import context_of

Cut = tuple[Split, list[Split]]  # training and evaluation


def encoded(splits: list[Split]) -> dict[str, Any]:
    """For splits.json: each split's rows, in their order, and the stored split that they are rows of."""
    return {
        split.name: {
            "of": "train" if split.arrays is splits[0].arrays else split.name,
            "origin": split.origin,
            "rows": base64.b64encode(split.rows.astype("<u4").tobytes()).decode(),
        }
        for split in splits
    }


def stored_cut(folder: Path, stored: dict[str, Arrays], args: Namespace) -> Cut:
    """The splits that the run in `folder` has cut from this very data."""
    options = ReadOptions.of(args, is_scoring=True, val_fraction=args.val_fraction or None)  # as before format 5
    with contextlib.suppress(KeyError, TypeError, ValueError):
        train, *evaluation = (
            Split(
                name,
                stored[each["of"]],
                np.frombuffer(base64.b64decode(each["rows"]), "<u4").astype(int),
                each["origin"],
            )
            for name, each in on_main(lambda: read_json(folder / "splits.json")).items()
        )
        return train, evaluation
    if options.reader_version:
        return random_cut(stored, options)
    if listed := listed_cut(folder, stored, args):
        return listed
    train, evaluation = cut_splits(stored, options)
    hashes = on_main(lambda: noted_hashes(folder))
    if goes_on(args) and len(hashes) and not np.isin(train.hashes, hashes).all():
        raise UserError(f"{folder} has no exact list of its rows, and today the hold-out is another. Train anew.")
    return train, evaluation


def goes_on(args: Namespace) -> bool:
    """Or else it is scored, for which its training rows need not be known."""
    return bool(context_of(args).stored_run)


def random_cut(stored: dict[str, Arrays], options: ReadOptions) -> Cut:
    """Formats 1 to 3 held out at random, and format 1 did not mend a hold-out that missed a class."""
    splits = whole_splits(stored, options)
    train = splits["train"]
    if "validation" not in splits and (options.val_fraction or "test" not in splits):
        share = options.val_fraction or 0.2
        train.rows, held_out = hold_out.at_random(train.arrays, share, spreads=not options.first_reader)
        splits["validation"] = Split("validation", train.arrays, held_out, "held out of train, at random")
    return limited(splits, options)


def listed_cut(folder: Path, stored: dict[str, Arrays], args: Namespace) -> Cut | None:
    """Format 4 listed the names that it held out and the hashes that it trained on, and kept both in one order.

    Its hashes also cover a run that it started from, so they may fit more rows than it trained on.
    """

    def held_out() -> Any:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((folder / "held_out.json").read_bytes())
        return []

    names, summary, hashes = on_main(lambda: (held_out(), read_json(folder / "data.json"), noted_hashes(folder)))
    if not (isinstance(names, list) and "splits" in summary):
        return None
    options = ReadOptions.of(args)
    splits = whole_splits(stored, options)
    whole = splits["train"]
    if not names:
        return limited(splits, options) if summary["splits"]["train"] == len(whole) else None
    all_names = whole.names()
    is_trained = np.isin(whole.hashes, hashes)
    is_held = np.isin(all_names, names)
    if len(set(all_names)) < len(all_names):  # the rows of several files
        is_held &= ~is_trained
    order = hold_out.shuffled(whole.rows)
    rows = {"train": order[(is_trained & ~is_held)[order]], "validation": order[is_held[order]]}
    sizes = summary["splits"]
    if len(rows["train"]) < sizes["train"] or len(rows["validation"]) != sizes["validation"]:
        return None
    is_only_limited = options.limit_train and not getattr(args, "starts_from_run", False)
    if len(rows["train"]) > sizes["train"] and goes_on(args) and not is_only_limited:
        return None
    train = dataclasses.replace(whole, rows=rows["train"][: sizes["train"]])
    validation = Split("validation", whole.arrays, rows["validation"], summary["origins"]["validation"])
    return train, [validation, *limited(splits, options)[1]]
