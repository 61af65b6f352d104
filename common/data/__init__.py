"""Every source of data ends as the same thing: arrays, split by name, fetched a batch at a time."""

from common.data.loading import load_images, load_segmentation, load_table
from common.data.splits import Data, Split

__all__ = ["Data", "Split", "load_images", "load_segmentation", "load_table"]
