"""Unlabelled files, read as a run has read its own. `card` is its model.json."""

import functools
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from common.accelerator import HIDDEN
from common.data import folders, parallel
from common.data.images import pictures
from common.data.read_options import ReadOptions
from common.errors import UserError, refuse_if_any, warn

Card = dict[str, Any]


def image_files(path: Path) -> list[Path]:
    if not path.exists():
        return []
    return [path] if path.is_file() else list(folders.walk(path, folders.IMAGE_SUFFIXES))


def own_size(file: Path) -> tuple[int, int]:
    with pictures.opened(file) as image:
        return pictures.upright_size(image)


def image_reader(card: Card, size: list[int]) -> Callable[[Path], Any]:
    """It gives the pixels and the picture's own size, or raises a ValueError."""
    spec = card["spec"]
    crop = card["task"] == "classification" and spec.get("resize") != "stretch"
    depth = {
        "pixel_range": spec.get("pixel_range"),
        "strict": card["options"].get("reader_version") != 1,
    }
    return functools.partial(pictures.read_image, size=size, channels=spec["channels"], crop=crop, **depth)


def read_images(card: Card, files: list[Path], problems: list[str]) -> Iterator[tuple[Any, np.ndarray, Any]]:
    """Yields batches of files, their pixels at the run's size, and their own sizes."""
    size = card["spec"]["image_size"]
    chunk = parallel.chunk_for(size)
    decoded = parallel.map_samples(image_reader(card, size), zip(files), len(files), "Predicting", chunk)
    while batch := list(itertools.islice(decoded, chunk)):
        problems += [f"{file}: {result}" for (file,), result in batch if isinstance(result, ValueError)]
        if good := [(file, *result[:2]) for (file,), result in batch if not isinstance(result, ValueError)]:
            paths, pixels, sizes = zip(*good)
            yield paths, np.stack(pixels), sizes


def read_rows(
    card: Card,
    path: Path,
    decimal: str | None,
    missing: Sequence[str],
    encoding: str | None,
    accept: Sequence[str] = (),
) -> Iterator[tuple[list[str], list[Any], np.ndarray]]:
    """Yields chunks: the header, the file's columns, and the model's features."""
    from common.data.tables import cells, columns, doubts, numbers  # pandas is slow to import
    from common.data.tables.encoding import features

    used = card["spec"]["columns"]
    problems: list[str] = []
    options = ReadOptions.of(Namespace(**card["options"] | {"data": str(path)}))
    options = replace(options, encoding=encoding or options.encoding)
    options = replace(options, accept=[*accept, *(name for name in options.accept if name != "drift")])
    for hidden in (each for each in options.missing or () if HIDDEN in each):
        if not any(each.startswith(hidden.partition(HIDDEN)[0]) for each in missing):
            raise UserError(f"the run has stored its --missing as {hidden}. Pass that flag again, as in training.")
    drift = doubts.Drift(card["spec"])
    notes: list[str] = []
    for table in cells.read_chunks(path, [column["name"] for column in used], options.encoding):
        table.refuse_repeated(doubts.once_named(card["spec"]))
        notes = notes or table.notes()
        decimal = table.decimal_mark(decimal)
        typing = columns.Typing(table, decimal, [*missing, *(options.missing or [])], problems)
        typed = {column["name"]: typing.read(column) for column in used}
        refuse_if_any(problems, "fix these cells, or name a gap as in --missing COLUMN=VALUE:")
        drift.add(typed)
        options.settle(doubts.sentinels([typed], doubts.amounts(card["spec"])))
        texts = [column.to_pandas() for column in table.cells]
        if decimal == ",":  # the predictions beside them have a point
            texts = [numbers.with_decimal_point(each) for each in texts]
        yield table.header, [each.tolist() for each in texts], features(typed, used)
    for note in notes:
        warn(note)
    options.settle(drift.doubts())
    if not drift.rows:
        raise UserError(f"{path} has a header and no rows.")
