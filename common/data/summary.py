"""What was understood of the data: data.json, and the few lines that say it."""

import math
from collections import Counter
from typing import Any

import numpy as np

from common.data.splits import Data, Split
from common.errors import a_few

MOST_PIXELS_COUNTED = 2**27  # beyond that, evenly spaced masks stand for all


Counts = dict[str, np.ndarray]


def class_counts(data: Data) -> Counts:
    """By split, the samples or pixels: first the ignored ones, then each class's. Nothing for a regression."""
    splits = [] if data.task == "regression" else [data.train, *data.evaluation]
    return {split.name: count_classes(split, len(data.spec["classes"])) for split in splits}


def count_classes(split: Split, classes: int) -> np.ndarray:
    targets = split.arrays["targets"]
    if targets.ndim == 1:
        return np.bincount(targets[split.rows] + 1, minlength=classes + 1)
    rows = split.rows[:: math.ceil(len(split) * targets[0].size / MOST_PIXELS_COUNTED)]
    return np.sum([np.bincount(targets[row].ravel() + 1, minlength=classes + 1) for row in rows], axis=0)


def describe(data: Data, by_split: Counts, origins: dict[str, str], skipped: list[str]) -> dict[str, Any]:
    splits = [data.train, *data.evaluation]
    spec = data.spec
    summary: dict[str, Any] = {
        "splits": {split.name: len(split) for split in splits},
        "origins": {split.name: origin_of(split, data, origins) for split in splits},
        "skipped": list(dict.fromkeys(skipped)),
    }
    if data.task == "regression":
        treatments = {column["name"]: treatment_of(column) for column in spec["columns"]}
        return summary | {"columns": list(treatments), "treatments": treatments, "target": spec["target"]}
    ignored, *counts = by_split["train"].tolist()
    summary |= {"classes": spec["classes"], "image_size": spec["image_size"], "resize": spec.get("resize")}
    summary["counts_by_split"] = {
        name: dict(zip(spec["classes"], each[1:].tolist())) for name, each in by_split.items()
    }
    summary["pixel_range"] = spec.get("pixel_range", [0, 255])
    if data.task == "classification":
        return summary | {"class_counts": dict(zip(spec["classes"], counts))}
    shares = {name: count / (ignored + sum(counts)) for name, count in zip(spec["classes"], counts)}
    return summary | {
        "mask_ids": spec["mask_ids"],
        "class_shares": shares,
        "ignored_share": ignored / (ignored + sum(counts)),
    }


def origin_of(split: Split, data: Data, origins: dict[str, str]) -> str:
    if split is not data.train and split.arrays is data.train.arrays:
        return split.origin + origins.get("hold-out", "")
    return ", ".join(filter(None, [origins.get(split.name, data.source), split.origin]))


def as_lines(summary: dict[str, Any], task: str | None) -> str:
    by_origin: dict[str, list[str]] = {}
    for name, size in summary["splits"].items():
        by_origin.setdefault(summary["origins"][name], []).append(f"{size:,} {name}")
    lines = {"data": "; ".join(f"{', '.join(sizes)}: {origin}" for origin, sizes in by_origin.items())}
    if task == "regression":
        kinds = {name: treatment.split(" (")[0] for name, treatment in summary["treatments"].items()}
        lines["columns"] = "; ".join(
            f"{count:,} {kind}: {a_few([name for name in kinds if kinds[name] == kind], 6)}"
            for kind, count in Counter(kinds.values()).items()
        )
        scale = (
            "learnt on a log scale" if "log" in summary["target"] else "with mean {mean:,.5g} and deviation {std:,.5g}"
        )
        lines["target"] = f"{{name}}, {scale}".format(**summary["target"])
    else:
        masked = task == "segmentation"
        amounts, style = (summary["class_shares"], ".1%") if masked else (summary["class_counts"], ",")
        ranked = [f"{name[:30]} {amounts[name]:{style}}" for name in sorted(amounts, key=amounts.get, reverse=True)]
        shown = ranked if len(ranked) <= 12 else [*ranked[:4], "…", *ranked[-4:]]
        ignored = f"; ignored {summary['ignored_share']:.1%}" if masked else ""
        lines["classes"] = f"{len(ranked):,} in train: {', '.join(shown)}{ignored}"
        lines["pixels"] = "{}×{}, with black at {:g} and white at {:g}".format(
            *summary["image_size"], *summary["pixel_range"]
        )
        if summary["resize"] == "stretch":
            lines["pixels"] += ", stretched"
    if summary["skipped"]:
        lines["skipped"] = a_few(summary["skipped"], 6)
    return "\n".join(f"{topic:<7} {text}" for topic, text in lines.items())


def treatment_of(column: dict[str, Any]) -> str:
    if "effects" in column:
        return f"categorical ({len(column['categories'])} categories, by their effects on the target)"
    if "categories" in column:
        return f"categorical ({len(column['categories'])} categories)"
    if "unit" in column:
        return f"numeric (in {column['unit']})"
    kind = "dates" if "date_format" in column else "numeric"
    return f"{kind} (gaps are flagged)" if column["has_missing"] else kind
