"""data.png: samples as the model will see them, and the balance of the classes or the spread of the columns."""

from argparse import Namespace

import numpy as np
from matplotlib.figure import Figure

from common.accelerator import as_png
from common.augment import move_masks, preprocess
from common.data.splits import Data
from common.metrics import panels

SAMPLES = 12


def draw(data: Data, args: Namespace) -> bytes:
    return as_png(
        lambda figure: draw_table(figure, data) if data.task == "regression" else draw_images(figure, data, args), 14, 8
    )


def draw_images(figure: Figure, data: Data, args: Namespace) -> None:
    masked = data.task == "segmentation"
    names = data.spec["classes"]
    targets = data.train.arrays["targets"]
    keys = (
        np.unique(np.linspace(0, len(data.train) - 1, SAMPLES, dtype=int))
        if masked
        else in_turn(targets[data.train.rows])
    )
    pixels, labels, batch_keys = data.train.__getitems__(keys.tolist())
    images = preprocess(pixels, Namespace(**vars(args) | {"mean": None, "std": None}), batch_keys)
    labels = move_masks(labels, args, batch_keys) if masked else labels
    colours = panels.palette(len(names))

    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[5, 2]).flat
    title = "training samples, resized and augmented"
    left.suptitle(f"{title}, under their masks (black: ignored)" if masked else title)
    for axes, image, label in zip(
        panels.blank_grid(left, 3, 4).flat, images.permute(0, 2, 3, 1).numpy(), labels.numpy()
    ):
        axes.imshow(panels.overlay(image, label, colours) if masked else image.clip(0, 1), cmap="gray", vmin=0, vmax=1)
        axes.set_title("" if masked else panels.short(names[label]), loc="center", fontsize=10)
    amounts = (
        [100 * share for share in data.summary["class_shares"].values()]
        if masked
        else list(data.summary["class_counts"].values())
    )
    ranked = np.argsort(amounts, kind="stable")[::-1].tolist()
    half = panels.MOST_BARS // 2
    shown = ranked if len(ranked) <= 2 * half else ranked[:half] + ranked[-half:]
    axes = right.subplots()
    bars = [(panels.short(names[index]), amounts[index]) for index in shown]
    panels.bars(axes, bars, colours[shown] if masked else colours[0], "%.1f" if masked else "%d")
    axes.set(title="classes" if shown == ranked else "largest and smallest classes")
    axes.set(xlabel="% of the training pixels" if masked else "training images")


def in_turn(labels: np.ndarray) -> np.ndarray:
    """The first sample of each class, then the second of each, and so on."""
    order = np.argsort(labels, kind="stable")
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(place_in_class, kind="stable")[:SAMPLES]]


def draw_table(figure: Figure, data: Data) -> None:
    rows = data.train.rows[:2000]
    target = data.spec["target"]
    columns = data.spec["columns"]
    features = data.train.arrays["inputs"][rows]
    values = data.train.arrays["targets"][rows] * target["std"] + target["mean"]
    figure.suptitle(f"{panels.short(target['name'])} against the first columns, in {len(rows):,} training rows")
    figure.add_subplot(3, 4, 1, title=panels.short(target["name"]), ylabel="rows").hist(values, 30)
    blocks = [features[:, span] for span in data.feature_spans]
    for place, column, block in zip(range(2, SAMPLES + 1), columns, blocks):
        axes = figure.add_subplot(3, 4, place, title=panels.short(column["name"]))
        if "effects" in column:
            positions = block[:, 0]
            axes.set(xlabel=f"effect of the category, of {len(column['categories']):,}")
        elif "categories" in column:
            positions = np.where(block.any(1), block.argmax(1), np.nan)
            if len(column["categories"]) <= 8:
                axes.set_xticks(range(block.shape[1]), [name[:10] for name in column["categories"]], rotation=30)
        else:
            positions = block[:, 0].astype(float) * column["std"] + column["mean"]
            positions = 1970 + positions / 365.25 if "date_format" in column else positions
        axes.scatter(positions, values, s=8, alpha=0.4, linewidths=0)
