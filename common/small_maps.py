"""Convolutions that run as matrix products where those do less work.

On 32-pixel images half of a ResNet works on 2×2 and 1×1 maps, where most taps of a 3×3 kernel
only meet padding. Only the forward pass changes: parameters and their names stay as they were.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MatmulConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda:  # the many small operations probably cost an eager GPU more than they save
            return super().forward(input)
        # Both permutations are free in the channels-last layout.
        pixels, taps = input.permute(0, 2, 3, 1), self.weight.permute(0, 2, 3, 1)
        count, height, width, _ = pixels.shape
        down, across = self.stride
        if self.kernel_size == (1, 1):
            return F.linear(pixels[:, ::down, ::across], taps.flatten(1)).permute(0, 3, 1, 2)
        if height > 2 or width > 2:
            return super().forward(input)
        # Every output pixel sees the whole map, through its own window of the kernel.
        rows, columns = range(0, height, down), range(0, width, across)
        windows = [taps[:, 1 - y : 1 - y + height, 1 - x : 1 - x + width] for y in rows for x in columns]
        outputs = F.linear(pixels.flatten(1), torch.cat(windows).flatten(1))
        return outputs.view(count, len(rows), len(columns), self.out_channels).permute(0, 3, 1, 2)


def use_matmul_convolutions(model: nn.Module) -> nn.Module:
    """Switch the model's plain 1×1 and 3×3 convolutions over, in place."""
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding) in [((1, 1), (0, 0)), ((3, 3), (1, 1))]
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and layer.bias is None
        ):
            layer.__class__ = MatmulConv2d
    return model
