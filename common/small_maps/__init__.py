"""Convolutions that run as matrix products where those do less work.

On 32-pixel images half of a ResNet works on 2×2 and 1×1 maps, where most taps of a 3×3 kernel
only meet padding. Only the forward pass changes: parameters and their names stay as they were.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.small_maps import matmul
from common.small_maps.resizing import resize as resize

_WIDE = 2**17  # input channels × output channels


class MatmulConv2d(nn.Conv2d):
    is_tuned = False

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda:  # the many small operations probably cost an eager GPU more than they save
            return super().forward(input)
        # Both permutations are free in the channels-last layout.
        pixels = input.permute(0, 2, 3, 1)
        taps = self.weight.permute(0, 2, 3, 1)
        count, height, width, _ = pixels.shape
        down, across = self.stride
        linear = matmul.linear if self.training else F.linear  # scores keep torch's own rounding
        if self.kernel_size == (1, 1):
            if (down, across) != (1, 1):
                pixels = _Windows.apply(input, [(slice(0, None, down), slice(0, None, across))])
            return self._as_maps(linear(pixels, taps.flatten(1)))
        wide = self.in_channels * self.out_channels >= _WIDE and self.training and matmul.eager_float32(input)
        if wide and (height, width, down, across) == (3, 3, 1, 1) and count >= 32:
            return _winograd(pixels, taps).permute(0, 3, 1, 2)
        if height > 2 or width > 2:
            return super().forward(input)
        # Every output pixel sees the whole map, through its own window of the kernel.
        rows = range(0, height, down)
        columns = range(0, width, across)
        windows = [(slice(1 - y, 1 - y + height), slice(1 - x, 1 - x + width)) for y in rows for x in columns]
        outputs = linear(pixels.flatten(1), _Windows.apply(self.weight, windows).flatten(1))
        return self._as_maps(outputs.view(count, len(rows), len(columns), self.out_channels))

    def _as_maps(self, pixels: Tensor) -> Tensor:
        if self.is_tuned and self.training and pixels.shape[1:3] == (1, 1):
            # With other strides than its gradient will have, BatchNorm's backward pass is not vectorised.
            return pixels.flatten(1)[:, :, None, None]
        return pixels.permute(0, 3, 1, 2)


class _Windows(torch.autograd.Function):
    """Windows of the last two dimensions, joined along the first, with the channels last.

    Left to autograd, each slice would fill and copy a tensor of its own in the backward pass.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, windows: list[tuple[slice, slice]]) -> Tensor:
        context.shape = maps.shape
        context.windows = windows
        return torch.cat([maps[:, :, rows, columns].permute(0, 2, 3, 1) for rows, columns in windows])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = torch.empty(context.shape, dtype=gradient.dtype, memory_format=torch.channels_last).zero_()
        parts = gradient.permute(0, 3, 1, 2).chunk(len(context.windows))
        for (rows, columns), part in reversed(list(zip(context.windows, parts))):  # autograd's order, and its rounding
            total[:, :, rows, columns].add_(part)
        return total, None


def _winograd(pixels: Tensor, taps: Tensor) -> Tensor:
    """A 3×3 kernel on a 3×3 map in 25 products instead of 81 (Lavin and Gray, 2016)."""
    to_points, kernel_to_points, from_points = _winograd_matrices()
    inputs = (to_points @ pixels.permute(1, 2, 0, 3).reshape(9, -1)).view(25, len(pixels), -1)
    weights = (kernel_to_points @ taps.permute(1, 2, 0, 3).reshape(9, -1)).view(25, len(taps), -1)
    products = torch.stack(list(map(matmul.linear, inputs, weights)))
    return (from_points @ products.flatten(1)).view(3, 3, len(pixels), -1).permute(2, 0, 1, 3).contiguous()


@functools.cache
def _winograd_matrices() -> list[Tensor]:
    """Polynomials are evaluated at four points and at infinity. The padding's columns are left out."""
    powers = torch.tensor([0, 1, -1, 2], dtype=torch.float64)[:, None] ** torch.arange(5)
    long, short = (torch.cat([powers[:, :terms], torch.eye(terms)[-1:]]) for terms in (5, 3))
    along_one_side = (each.contiguous() for each in (long.inverse().T[:, 1:4], short, short.T))
    return [torch.kron(each, each).float() for each in along_one_side]


def use_faster_linears(model: nn.Module, only_in_training: bool = False) -> nn.Module:
    """Switch the model's linear layers over to the faster of torch's two CPU libraries, in place."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = matmul.LinearInTraining if only_in_training else matmul.LinearLayer
    return model


def use_matmul_convolutions(model: nn.Module, is_tuned: bool = False) -> nn.Module:
    """Switch the model's plain 1×1 and 3×3 convolutions over, in place. Tuned ones are faster, and round otherwise."""
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding) in [((1, 1), (0, 0)), ((3, 3), (1, 1))]
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and layer.bias is None
        ):
            layer.__class__ = MatmulConv2d
            layer.is_tuned = is_tuned  # type: ignore[assignment]
    return model
