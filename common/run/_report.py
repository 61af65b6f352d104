"""report.png: a curve for every logged value, and the panel that the metrics bring."""

import math
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from common._system.drawing import STYLE, as_png  # noqa: F401  (STYLE was released here)
from common._system.progress import cell, scalars
from common.metrics import Metrics

COLOURS = {"train": "#8c8c8c", "validation": "#1f6fb2", "test": "#d9731a"}
LABELS = {"miou": "mIoU", "r2": "R²", "rmse": "RMSE", "mae": "MAE", "top5_accuracy": "top-5 accuracy"}
LABELS |= {"macro_f1": "macro-F1"}
MOST_COLUMNS = 4

Row = dict[str, Any]


def draw_report(results: dict[str, Any], rows: list[Row], scored: dict[str, Metrics]) -> bytes:
    split, metrics = list(scored.items())[-1] if scored else ("", Metrics())
    logged = [name for row in rows for name, value in row.items() if isinstance(value, float) and name != "lr"]
    names = sorted(dict.fromkeys(logged), key=lambda name: (name != "loss", name != metrics.headline))
    lines = math.ceil(len(names) / MOST_COLUMNS)
    heights = [3.85 + 3 * (lines - 1)] * bool(names) + [6.15] * (type(metrics).draw is not Metrics.draw)
    options = results["options"]

    def draw(figure: Figure) -> None:
        scores = "     ".join(
            f"{_label(name)} {cell(value)}" for name, value in scalars(results.get(split, {})).items()
        )
        title = f"{options['script']} ({options['recipe']} recipe) on {results['data'][-70:]}"
        figure.suptitle(f"{title}\n{split}:   {textwrap.fill(scores, 110)}" if split else title, fontsize=15)
        parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        for place, name in enumerate(names, 1):
            axes = parts[0].add_subplot(lines, math.ceil(len(names) / lines), place)
            _curves(axes, rows, name, smoothed=bool(options.get("label_smoothing")))
        metrics.draw(parts[-1], split)

    return as_png(draw, 14, max(5, sum(heights)))


def _curves(axes: Axes, rows: list[Row], name: str, smoothed: bool) -> None:
    for split in dict.fromkeys(row.get("split", "train") for row in rows):
        points = [(r["step"], r[name]) for r in rows if r.get("split", "train") == split and r.get(name) is not None]
        if points:
            points = _evened(points) if split == "train" else points
            marker = "o" if len(points) < (3 if split == "train" else 40) else ""
            label = "train (smoothed labels)" if split == "train" and smoothed else split
            axes.plot(*zip(*points), marker=marker, color=COLOURS.get(split), label=label)
    axes.set(title=_label(name), xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)


def _evened(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Joins a row that covers few steps, as an epoch's last may, to the one before: alone, it would be a spike."""
    spans = [step - before for (step, _), (before, _) in zip(points, [(0, 0.0), *points])]
    enough = sorted(spans)[len(spans) * 3 // 4] / 2
    joined: list[tuple[int, float, int]] = []
    for (step, value), span in zip(points, spans):
        if joined and min(span, joined[-1][2]) < enough:
            _, earlier, earlier_span = joined.pop()
            value, span = (value * span + earlier * earlier_span) / (span + earlier_span), span + earlier_span
        joined.append((step, value, span))
    return [(step, value) for step, value, _ in joined]


def _label(name: str) -> str:
    return LABELS.get(name, name.replace("_", " "))
