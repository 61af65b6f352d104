"""All that a reader may depend on, in one frozen object."""

from argparse import Namespace
from dataclasses import dataclass, fields
from typing import Any

from common.errors import UserError, warn


@dataclass(frozen=True)
class ReadOptions:
    data: str
    val_fraction: float | None = None  # 0 holds nothing out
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
    label_pattern: str | None = None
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
    date_format: Any = ()
    dates: bool | None = None
    log_scale: bool = False  # the script's model applies it

    reader_version: int | None = None  # only of a run from before format 4
    model_spec: dict[str, Any] | None = None  # a model's classes, ranges and columns replace the data's
    earlier_spec: dict[str, Any] | None = None  # of a --pretrained run, whose classes stay if they cover the data's
    is_scoring: bool = False  # or going on with a run: nothing is to be held out
    run_digest: str | None = None  # of the data that the model was trained on

    @classmethod
    def of(cls, args: Namespace, model_spec: Any = None, **more: Any) -> "ReadOptions":
        values = {each.name: getattr(args, each.name) for each in fields(cls) if hasattr(args, each.name)}
        is_own_share = "val_fraction" in getattr(args, "given", ["val_fraction"])
        if not (is_own_share or args.data == "synthetic"):
            values["least_held_out"] = 1000
        return cls(**values | more, model_spec=model_spec)

    @property
    def first_reader(self) -> bool:
        """Format 1 guessed a deep image's range, and a run of it that is unfinished has not stored its columns."""
        return self.reader_version == 1

    def settle(self, doubts: list[Any]) -> None:
        """Each is a name for --accept, and what is doubted. One without a name stops nothing."""
        for name, text in doubts:
            if not name:
                warn(f"in {self.data}, {text}")
            elif name not in self.accept:
                raise UserError(f"in {self.data}, {text}\nIf the data is as it seems, go on with --accept {name}")
