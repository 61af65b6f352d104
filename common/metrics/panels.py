"""The shipped tasks' own panels of the report."""

import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from common.accelerator import bars

COLOURS = {"validation": "#1f6fb2", "right": "#1b7837", "wrong": "#b2182b"}
MOST_BARS = 24
MOST_IN_MATRIX = 12  # classes


def classification(figure: SubFigure, metrics: Any, split: str) -> None:
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[7, 5]).flat
    names = [short(name) for name in metrics.spec["classes"]]
    if len(names) <= MOST_IN_MATRIX:
        matrix(left.subplots(), np.array(metrics._confusion()), names, split)
    else:
        worst_classes(left, metrics, names, split)
    right.suptitle("sample predictions (truth in brackets where wrong)", fontsize=13)
    for axes, (image, true, guess) in zip(blank_grid(right, 3, 4).flat, metrics.examples):
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        caption = names[guess] if guess == true else f"{names[guess]}\n({names[true]})"
        caption = "\n".join(textwrap.fill(line, 14) for line in caption.splitlines())  # an image's width
        axes.set_title(caption, loc="center", fontsize=10, color=COLOURS["right" if guess == true else "wrong"])


def matrix(axes: Axes, counts: np.ndarray, names: list[str], split: str) -> None:
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (true, guess), count in np.ndenumerate(counts):
        colour = "white" if shares[true, guess] > 0.6 else "black"
        axes.text(guess, true, f"{count:,}" if count else "", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(title=f"{split} images, shaded by their share of the true class", xlabel="prediction", ylabel="truth")


def worst_classes(left: SubFigure, metrics: Any, names: list[str], split: str) -> None:
    samples, _, hits = metrics._class_counts()
    worst = sorted((hits[label] / count, label) for label, count in samples.items())[:12]
    recalls, axes = left.subplots(1, 2)
    bars(
        recalls, [(f"{names[label]} ({samples[label]:,})", recall) for recall, label in worst], COLOURS["wrong"], "%.2f"
    )
    recalls.set(title="worst classes (images)", xlabel="recall", xlim=(0, 1.2), xticks=[0, 0.5, 1])
    mistakes = sorted((-count, pair) for pair, count in metrics.sums["pairs"].items() if pair[0] != pair[1])[:12]
    pairs = [(f"{names[true]} → {names[guess]}", -count) for count, (true, guess) in mistakes]
    bars(axes, pairs, COLOURS["validation"], "%d")
    axes.set(title="truth → prediction", xlabel=f"{split} images")
    axes.margins(x=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    if not mistakes:
        axes.text(0.5, 0.5, "no mistakes", ha="center", transform=axes.transAxes)
        axes.set_axis_off()


def segmentation(figure: SubFigure, metrics: Any, split: str) -> None:
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[3, 2]).flat
    colours = palette(len(metrics.spec["classes"]))
    grid = blank_grid(left, len(metrics.examples), 3)
    for row, (image, truth, guess) in zip(grid, metrics.examples):
        for axes, picture in zip(row, (image, colours[truth] * (truth >= 0)[..., None], colours[guess])):
            axes.imshow(picture, interpolation="nearest")
    for axes, title in zip(grid[0], ("image", "truth (black: ignored)", "prediction")):
        axes.set_title(title)
    classes = [
        (iou, index, name) for index, (name, iou) in enumerate(metrics.scores()["class_iou"].items()) if iou is not None
    ]
    shown = sorted(classes, reverse=True)[-MOST_BARS:]
    axes = right.subplots()
    bars(axes, [(short(name), iou) for iou, _, name in shown], colours[[index for _, index, _ in shown]], "%.2f")
    axes.set(
        title=f"{split} IoU by class" + (f" (worst {MOST_BARS})" if len(classes) > MOST_BARS else ""), xlim=(0, 1.1)
    )


def regression(figure: SubFigure, metrics: Any, split: str) -> None:
    target = metrics.spec["target"]
    actual, predicted = np.array(metrics.examples, dtype=float).T * target["std"] + target["mean"]
    name = short(target["name"])
    left, right = figure.subplots(1, 2)
    dots = {"s": 16, "alpha": 0.7 if len(actual) < 300 else 0.3, "color": COLOURS["validation"], "linewidths": 0}
    left.scatter(actual, predicted, **dots)
    left.axline((actual.mean(), actual.mean()), slope=1, color="black", linewidth=1)
    left.set(title=f"predicted against actual ({len(actual):,} {split} rows)")
    left.set(xlabel=f"actual {name}", ylabel=f"predicted {name}")
    for axes in left, right:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    right.scatter(predicted, actual - predicted, **dots)
    right.axhline(0, color="black", linewidth=1)
    right.set(title="residuals", xlabel=f"predicted {name}", ylabel="actual − predicted")


def palette(classes: int) -> np.ndarray:
    order = [*range(0, 20, 2), *range(1, 20, 2)]  # the strong colours first
    return matplotlib.colormaps["tab20"](np.resize(order, classes))[:, :3]


def overlay(image: np.ndarray, labels: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """The image, from 0 to 1, under its classes' colours."""
    return (0.45 * image + 0.55 * colours[labels]).clip(0, 1) * (labels >= 0)[..., None]


def overlay_with_legend(figure: Figure, image: np.ndarray, labels: np.ndarray, names: list[str]) -> None:
    axes = figure.subplots()
    colours = palette(len(names))
    pixels = np.bincount(labels.ravel())
    axes.imshow(overlay(image, labels, colours), interpolation="nearest")
    axes.set_axis_off()
    largest = sorted(sorted(pixels.nonzero()[0], key=lambda label: -pixels[label])[:MOST_BARS])
    patches = [Patch(color=colours[label]) for label in largest]
    figure.legend(patches, [short(names[label]) for label in largest], loc="outside right center", frameon=False)


def blank_grid(figure: SubFigure, rows: int, columns: int) -> np.ndarray:
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    return grid


def short(name: str) -> str:
    return name if len(name) <= 22 else textwrap.wrap(name, 21)[0] + "…"
