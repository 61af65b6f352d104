"""What a run learns of a table from its training rows: each column's encoding, and the target's scale."""

from typing import Any

import numpy as np
import torch

from common.data.splits import width_of
from common.data.tables import doubts, encoding
from common.data.tables.columns import Column, Values
from common.metrics import as_learnt

WILD_RANGES = 3  # how far outside its training range an input is wild
TRENDING = 0.9  # a column's correlation with the time
NETWORKS_TIME = 80  # a percentile

Spec = dict[str, Any]
Columns = dict[str, Values]


def first_readers_spec(train: Columns, kinds: list[Column], target: Column, notes: list[str]) -> Spec:
    fitted = [column for kind in kinds if (column := encoding.fit(kind, train[kind["name"]], True, notes))]
    scaled = encoding.scale(target["name"], train[target["name"]])
    return {"columns": fitted, "features": sum(map(width_of, fitted)), "target": scaled}


def fit_spec(
    train: Columns, kinds: list[Column], target: Column, order: str | None, may_log: bool, notes: list[str]
) -> Spec:
    targets = train[target["name"]]
    scaled = encoding.scale(target["name"], targets) | target
    if may_log and not order:  # a forecast builds on a line, which a logarithm would bend into a curve that runs away
        scaled |= log_scale(targets, scaled["std"])
    learnt = as_learnt(torch.from_numpy((targets - scaled["mean"]) / scaled["std"]), {"target": scaled}).numpy()
    fitted = []
    for kind in kinds:
        values = train[kind["name"]]
        if not (column := encoding.fit(kind, values, False, notes)):
            continue
        if "date_format" in column:
            column["cycles"] = encoding.cycles(values)
        elif "categories" in column:
            column |= encoding.describe_categories(column, values, learnt)
        else:
            column |= describe_range(values, train.get(order or ""))
        fitted.append(column)
    spec = {"columns": fitted, "features": sum(map(width_of, fitted)), "target": scaled}
    if order:
        spec["order"] = order
        spec |= describe_time(fitted, order, train)
    return spec


def describe_range(values: np.ndarray, times: np.ndarray | None) -> Column:
    """What has grown with the time may go on growing, so none of its values is wild."""
    low = float(np.nanmin(values))
    high = float(np.nanmax(values))
    if times is not None and abs(correlation(values, times)) > TRENDING:
        return {"range": [low, high]}
    reach = WILD_RANGES * (high - low)
    return {"range": [low, high], "wild_beyond": [low - reach, high + reach]}


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    pairs = np.stack([first, second])[:, np.isfinite(first + second)]
    return float(np.corrcoef(pairs)[0, 1]) if pairs.size and all(map(encoding.varies, pairs)) else 0.0


def describe_time(columns: list[Column], order: str, train: Columns) -> Spec:
    """The network would carry whatever was special about the last few rows into all later ones."""
    names = [column["name"] for column in columns]
    if order not in names or "categories" in (column := columns[names.index(order)]):
        return {}
    latest = (np.nanpercentile(train[order], NETWORKS_TIME) - column["mean"]) / column["std"]
    return {"network_time": {"feature": sum(map(width_of, columns[: names.index(order)])), "latest": float(latest)}}


def log_scale(values: np.ndarray, deviation: float) -> Column:
    """A skewed target is only divided, so that float32 keeps the digits of its small values."""
    if not doubts.is_skewed(values):
        return {}
    logarithms = np.log(values / deviation)
    return {"mean": 0.0, "log": {"mean": float(logarithms.mean()), "std": float(logarithms.std())}, "adds_up": True}
