"""What the scripts that use and check a run share: reading its folder, finished or not, and writing their output."""

from typing import Any

import numpy as np

from common import accelerator
from common.accelerator import (
    as_json,
    as_saved,
    available_cores,
    bfloat16_hint,
    full_float32,
    local_processes,
    on_main,
    read_card,
    read_weights,
    score_lines,
    table,
)
from common.data.outputs import refuse_foreign, write_csv
from common.data.outputs import write as write_output
from common.metrics import Metrics
from common.tools.tiles import class_map_in_tiles
from common.tools.trained import TrainedModel

__all__ = ["TrainedModel", "read_card", "read_weights", "class_map_in_tiles"]
__all__ += ["as_saved", "full_float32", "draw_scores", "draw_overlay", "mask_palette", "score_lines", "table"]
__all__ += ["refuse_foreign", "write_output", "write_csv", "as_json", "on_main"]
__all__ += ["local_processes", "available_cores", "bfloat16_hint"]


def draw_scores(results: dict[str, Any], metrics: Metrics, split: str) -> bytes:
    title = f"{results['data'][-70:]} ({results['options']['recipe']} recipe)"
    return accelerator.draw_report(results | {"title": title}, [], split, metrics.headline, metrics.drawing(split))


def mask_palette(mask_ids: list[int]) -> bytes:
    """For a PNG whose values are these ids, in the colours of the report."""
    from common.metrics.panels import palette  # matplotlib is slow to import

    colours = np.zeros((256, 3), np.uint8)
    colours[mask_ids] = 255 * palette(len(mask_ids))
    return colours.tobytes()


def draw_overlay(image: Any, labels: Any, names: list[str]) -> bytes:
    """A PNG of the image, from 0 to 1, under its classes' colours, with a legend."""
    from common.metrics.panels import overlay_with_legend  # matplotlib is slow to import

    height, width = labels.shape
    zoom = max(1, 900 / max(labels.shape)) / 100
    size = width * zoom + 2, max(6, height * zoom)
    return accelerator.as_png(lambda figure: overlay_with_legend(figure, image, labels, names), *size)
