"""A model for rows in the order of time, on top of a line that carries on beyond them."""

import math
from typing import Any

import torch
from torch import Tensor, nn


def on_line(model: nn.Module, spec: dict[str, Any]) -> nn.Module:
    """The model itself, unless the table is a forecast. Then give the result `Data.line` as its three buffers."""
    if "order" in spec:
        return OnLine(model, spec["features"], **spec.get("network_time", {}))
    if "trend" in spec["target"]:
        return WithTrend(model, **spec["target"]["trend"])
    return model


class OnLine(nn.Module):
    """The model learns what ridge regression leaves. Its time, the `feature`, stops at `latest`."""

    def __init__(self, model: nn.Module, features: int, feature: int = 0, latest: float = math.inf) -> None:
        super().__init__()
        self.model = model
        self.weights = nn.Buffer(torch.zeros(features))
        self.offset = nn.Buffer(torch.zeros(()))
        self.spread = nn.Buffer(torch.ones(()))
        self.ceilings = nn.Buffer(torch.full([features], math.inf), persistent=False)
        self.ceilings[feature] = latest

    def for_network(self, rows: Tensor) -> Tensor:
        return rows.minimum(self.ceilings)

    def forward(self, rows: Tensor) -> Tensor:
        line = (rows * self.weights).sum(1, keepdim=True) + self.offset
        return line + self.spread * self.model(self.for_network(rows))


class WithTrend(nn.Module):
    """As format 4 stored a forecast."""

    def __init__(self, model: nn.Module, feature: int, slope: float) -> None:
        super().__init__()
        self.model = model
        self.feature = feature
        self.slope = slope

    def forward(self, rows: Tensor) -> Tensor:
        return self.model(rows) + self.slope * rows[:, self.feature, None]
