"""All that a reader may depend on, in one frozen object."""

from argparse import Namespace
from dataclasses import dataclass, fields
from typing import Any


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

    reader_settings: Any = ()  # how an earlier release read its data, which its runs keep
    model_spec: dict[str, Any] | None = None  # to score a model, its classes, ranges and columns replace the data's

    @classmethod
    def of(cls, args: Namespace, model_spec: Any = None) -> "ReadOptions":
        values = {each.name: getattr(args, each.name) for each in fields(cls) if hasattr(args, each.name)}
        return cls(**values | {"model_spec": model_spec})

    @property
    def strict(self) -> bool:
        """Whether to ask or refuse, where the first readers guessed."""
        return "guesses" not in self.reader_settings

    @property
    def words_are_values(self) -> bool:
        """Whether NA, None and the like are values in a column of text."""
        return "words_are_gaps" not in self.reader_settings
