"""`common.report`, and the private modules that copies of the released predict.py and score.py import."""

from pathlib import Path
from typing import Any

from torch import Tensor

from common import tools
from common._precision import as_saved  # noqa: F401
from common._released.shards import Shard, combined_scores  # noqa: F401
from common.metrics import Metrics
from common.tools import check_model, read_card  # noqa: F401


def read_weights(run: Path, best: bool) -> dict[str, Tensor]:
    return tools.read_weights(run, best)[0]


def draw_report(results: dict[str, Any], rows: list[dict[str, Any]], scored: dict[str, Metrics]) -> bytes:
    split, metrics = list(scored.items())[-1] if scored else ("", Metrics())
    return __getattr__("draw_report")(results, rows, split, metrics.headline, metrics.drawing(split))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    from common._core.display import report  # matplotlib is slow to import

    return getattr(report, name)
