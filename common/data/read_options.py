"""All that a reader may depend on, in one frozen object."""

from argparse import Namespace
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from common.accelerator import formats
from common.options import _own_flag

READER_VERSION = 3
# An older script lacks these, or may have a flag of its own by such a name.
ADDED_FLAGS = ("labels", "resize", "images", "masks", "mask_threshold", "keep_255", "missing", "dates", "encoding")


@dataclass(frozen=True)
class ReadOptions:
    data: str
    val_fraction: float = 0.0
    limit_train: int | None = None
    limit_eval: int | None = None
    encoding: str | None = None

    image_size: Any = None
    image_column: str | None = None
    label_column: str | None = None
    labels: list[str] | None = None
    resize: str | None = None

    images: str | None = None
    masks: str | None = None
    longest_side: int = 256
    ignore_index: int | None = None
    mask_threshold: int | None = None
    keep_255: bool | None = None

    target: str = ""
    drop: Any = ()
    categorical: Any = ()
    decimal: str | None = None
    missing: list[str] | None = None
    dates: bool | None = None

    reader_version: int = READER_VERSION  # a run keeps that of the release which began it
    model_spec: dict[str, Any] | None = None  # to score a model, its classes, ranges and columns replace the data's

    @classmethod
    def of(cls, args: Namespace, reader_version: int = READER_VERSION, model_spec: Any = None) -> "ReadOptions":
        values = {each.name: getattr(args, each.name) for each in fields(cls) if hasattr(args, each.name)}
        values |= {name: _own_flag(args, name) for name in ADDED_FLAGS}
        values |= {"reader_version": reader_version, "model_spec": model_spec}
        return cls(**values)

    @property
    def strict(self) -> bool:
        """The first readers guessed where today's ask or refuse."""
        return self.reader_version > 1

    @property
    def words_are_values(self) -> bool:
        """Earlier readers took NA, None and the like for gaps in a column of text too."""
        return self.reader_version > 2


def reader_version_of(run: Path) -> int:
    return (formats.peek(run) or {"reading": READER_VERSION})["reading"]
