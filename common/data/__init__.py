"""Splits of samples, from a torch `Dataset` or from one of the readers."""

from typing import TYPE_CHECKING, Any

from common.data.splits import Data, Split

if TYPE_CHECKING:
    from common.data.loading import load_images, load_segmentation, load_table

__all__ = ["Data", "Split", "load_images", "load_segmentation", "load_table"]


def __getattr__(name: str) -> Any:
    """A script with a `Dataset` of its own loads no reader."""
    if name not in __all__:
        raise AttributeError(name)
    from common.data import loading

    return getattr(loading, name)
