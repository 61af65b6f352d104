"""Splits of samples, from one of the readers, and the readers' pieces that prediction needs."""

import importlib
from typing import TYPE_CHECKING, Any

from common.data.forecast import on_line
from common.data.splits import Data, Split, trained_on

if TYPE_CHECKING:
    from common.data.loading import as_the_run_cut, load_for_model, load_images, load_segmentation, load_table
    from common.data.new_input import image_files, image_reader, own_size, read_images, read_rows

_LOADING = ["as_the_run_cut", "load_for_model", "load_images", "load_segmentation", "load_table"]
__all__ = ["Data", "Split", "as_the_run_cut", "load_for_model", "load_images", "load_segmentation", "load_table"]
__all__ += ["image_files", "image_reader", "on_line", "own_size", "read_images", "read_rows", "trained_on"]


def __getattr__(name: str) -> Any:
    """A script with a `Dataset` of its own loads no reader."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"common.data.{'loading' if name in _LOADING else 'new_input'}"), name)
