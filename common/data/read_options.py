"""All that a reader may depend on, in one frozen object."""

from argparse import Namespace
from dataclasses import dataclass, fields
from typing import Any

from common.errors import UserError


@dataclass(frozen=True)
class ReadOptions:
    data: str
    val_fraction: float = 0.0
    limit_train: int | None = None
    limit_eval: int | None = None
    least_held_out: int = 0  # samples, if a fifth of them is that many
    group_by: str | None = None
    order_by: str | None = None
    fold: Any = None
    encoding: str | None = None
    accept: Any = ()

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
    is_scoring: bool = False

    @classmethod
    def of(cls, args: Namespace, model_spec: Any = None, is_scoring: bool = False) -> "ReadOptions":
        values = {each.name: getattr(args, each.name) for each in fields(cls) if hasattr(args, each.name)}
        is_own_share = "val_fraction" in getattr(args, "given", ["val_fraction"])
        if not (is_own_share or args.data == "synthetic" or "reader_settings" in values):
            values["least_held_out"] = 1000
        return cls(**values, model_spec=model_spec, is_scoring=is_scoring)

    @property
    def strict(self) -> bool:
        """Whether to ask or refuse, where the first readers guessed."""
        return "guesses" not in self.reader_settings

    @property
    def words_are_values(self) -> bool:
        """Whether NA, None and the like are values in a column of text."""
        return "words_are_gaps" not in self.reader_settings

    @property
    def plain_columns(self) -> bool:
        """Whether columns and labels are taken at face value: no codes, units, row numbers or log scale."""
        return "plain_columns" in self.reader_settings

    @property
    def text_encoding(self) -> str | None:
        """Of a file that is not Unicode."""
        return self.encoding or ("cp1252" if "cp1252" in self.reader_settings else None)

    def settle(self, doubts: list[Any]) -> None:
        """Each is a name for --accept, and what is doubted."""
        for name, text in doubts:
            if name not in self.accept and "accepts_doubts" not in self.reader_settings:
                raise UserError(f"in {self.data}, {text}\nIf the data is as it seems, go on with --accept {name}")
