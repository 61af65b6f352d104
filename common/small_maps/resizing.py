"""Bilinear resizing whose backward pass, for a doubled size on a CPU, is one convolution. torch's is not vectorised."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.small_maps.matmul import eager_float32

LEAST_VALUES = 2**15  # a smaller input does not repay the set-up


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    if eager_float32(maps) and list(size) == [2 * side for side in maps.shape[2:]] and maps.numel() >= LEAST_VALUES:
        return Doubling.apply(maps)
    return F.interpolate(maps, size, mode="bilinear")


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        return F.interpolate(maps, [2 * side for side in maps.shape[2:]], mode="bilinear")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        """Each pixel went into four along each side. At the edge, the outermost got the share of the one beyond it."""
        channels = gradient.shape[1]
        shares = gradient.new_tensor([0.25, 0.75, 0.75, 0.25])
        kernel = shares.outer(shares).expand(channels, 1, 4, 4)
        return F.conv2d(F.pad(gradient, [1, 1, 1, 1], mode="replicate"), kernel, stride=2, groups=channels)
