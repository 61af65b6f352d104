"""report.png: a curve for each of the first logged values, and the task's own panel."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from ..console import cell, scalars
from ..errors import abridged
from .summary import important_columns

STYLE: Any = {
    "text.parse_math": False,  # class names are text, dollar signs and all
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "font.size": 11,
}
COLOURS = {"train": "#8c8c8c", "validation": "#1f6fb2", "test": "#d9731a", "scores": "#1f6fb2"}
LABELS = {"miou": "mIoU", "r2": "R²", "rmse": "RMSE", "mae": "MAE", "top5_accuracy": "top-5 accuracy"}
LABELS |= {"macro_f1": "macro-F1", "foreground_iou": "foreground IoU"}
MOST_COLUMNS = 4
MOST_CURVES = 12
MOST_BARS = 15

Row = dict[str, Any]


def as_png(draw: Callable[[Figure], None], width: float, height: float) -> bytes:
    """The size is in hundreds of pixels."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(figure := Figure(figsize=(width, height), dpi=100, layout="constrained"))
        # `savefig` would draw it twice.
        FigureCanvasAgg(figure).print_png(picture := io.BytesIO(), metadata={"Software": "ddp-recipes"})
    return picture.getvalue()


def draw_report(
    results: Row, rows: list[Row], split: str, headline: str = "", panel: Callable[[SubFigure], None] | None = None
) -> bytes:
    logged = [name for row in rows for name, value in row.items() if isinstance(value, float)]
    drawn = [name for name in dict.fromkeys(logged) if not re.fullmatch(r"lr(_\d+)?", name)]
    names = sorted(drawn, key=lambda name: (name != "loss", name != headline))[:MOST_CURVES]
    if panel and all(row["step"] <= 1 for row in rows):  # each curve would be one dot
        names = []
    lines = math.ceil(len(names) / MOST_COLUMNS)
    heights = [3.85 + 3 * (lines - 1)] if names else []
    if panel:
        heights.append(6.15)
    title = str(results.get("title") or results.get("script"))
    if scores := {
        name: x for name, x in scalars(results.get("splits", results).get(split, {})).items() if x is not None
    }:
        pairs = [f"{label(name)} {cell(value)}" for name, value in list(scores.items())[:MOST_CURVES]]
        shown = "     ".join(pair.replace(" ", "\N{NO-BREAK SPACE}") for pair in pairs)
        title += f"\n{split}:   {textwrap.fill(shown, 110)}"

    def draw(figure: Figure) -> None:
        figure.suptitle(title, fontsize=15)
        parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        for place, name in enumerate(names, 1):
            axes = parts[0].add_subplot(lines, math.ceil(len(names) / lines), place)
            curves(axes, rows, name, results.get("train_legend", "train"))
        if panel and (falls := important_columns(results)):
            left, right = parts[-1].subfigures(1, 2, width_ratios=[7, 3])
            panel(left)
            importance(right.subplots(), falls)
        elif panel:
            panel(parts[-1])

    return as_png(draw, 14, max(5, sum(heights)))


def curves(axes: Axes, rows: list[Row], name: str, train_legend: str) -> None:
    for split in dict.fromkeys(row.get("split", "train") for row in rows):
        points = [(r["step"], r[name]) for r in rows if r.get("split", "train") == split and r.get(name) is not None]
        if points:
            points = evened(points) if split == "train" else points
            marker = "o" if len(points) < (3 if split == "train" else 40) else ""
            legend = train_legend if split == "train" else split
            axes.plot(*zip(*points), marker=marker, color=COLOURS.get(split), label=legend)
    axes.set(title=label(name), xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)


def importance(axes: Axes, falls: dict[str, float]) -> None:
    shown = [(abridged(name, 20), fall) for name, fall in falls.items()][:MOST_BARS]
    bars(axes, shown, COLOURS["validation"], lambda fall: f"{fall:.3g}" if fall >= 0.001 else "")
    axes.set(title="importance", xlabel="fall in R² when shuffled")
    axes.margins(x=0.3)


def bars(
    axes: Axes, lengths: list[tuple[str, float]], colours: Any, number_format: str | Callable[[float], str]
) -> None:
    drawn = axes.barh(range(len(lengths)), [length for _, length in lengths], color=colours)
    axes.bar_label(drawn, fmt=number_format, padding=3)
    axes.set_yticks(range(len(lengths)), [name for name, _ in lengths])
    axes.set_ylim(max(len(lengths), 6) - 0.4, -0.6)


def evened(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Joins a row that covers few steps, as an epoch's last may, to the one before: alone, it would be a spike."""
    spans = [step - before for (step, _), (before, _) in zip(points, [(0, 0.0), *points])]
    enough = sorted(spans)[len(spans) * 3 // 4] / 2
    joined: list[tuple[int, float, int]] = []
    for (step, value), span in zip(points, spans):
        if joined and min(span, joined[-1][2]) < enough:
            _, earlier, earlier_span = joined.pop()
            value = (value * span + earlier * earlier_span) / (span + earlier_span)
            span = span + earlier_span
        joined.append((step, value, span))
    return [(step, value) for step, value, _ in joined]


def label(name: str) -> str:
    return LABELS.get(name, name.replace("_", " "))
