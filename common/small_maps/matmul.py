"""Matrix products through the faster of torch's two CPU libraries.

torch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN is twice as fast.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.accelerator import processor_has

LEAST_WORK = 2**23  # multiply-adds; a smaller product does not repay the set-up


def linear(input: Tensor, weight: Tensor) -> Tensor:
    if not suits_onednn(input, weight):
        return F.linear(input, weight)
    return Linear.apply(input.reshape(-1, input.shape[-1]), weight).unflatten(0, input.shape[:-1])


def suits_onednn(input: Tensor, weight: Tensor) -> bool:
    return input.numel() * len(weight) >= LEAST_WORK and eager_float32(input) and onednn_is_faster()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T)


class LinearLayer(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not (eager_float32(input) and onednn_is_faster()):
            return super().forward(input)
        product = linear(input, self.weight)
        return product if self.bias is None else product + self.bias


class LinearInTraining(LinearLayer):
    """Scores and predictions keep torch's own rounding."""

    def forward(self, input: Tensor) -> Tensor:
        is_faster = self.training and suits_onednn(input, self.weight)
        return super().forward(input) if is_faster else nn.Linear.forward(self, input)


def eager_float32(input: Tensor) -> bool:
    """On a CPU, and neither compiled nor exported."""
    plain = not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
    return plain and input.is_cpu and input.dtype == torch.float32


@functools.cache
def onednn_is_faster() -> bool:
    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and processor_has("AuthenticAMD")


def onednn(input: Tensor, weight: Tensor) -> Tensor:
    # With a weight whose rows have gaps, it falls back to a kernel that is a hundred times slower.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(input, weight, None, "none", [], "")


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(input, weight)
        return onednn(input, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        input, weight = context.saved_tensors
        for_input, for_weight = context.needs_input_grad
        of_input = linear(gradient, weight.T) if for_input else None
        of_weight = None
        if for_weight:  # the first factor is copied, and so is a product that comes out transposed
            is_cheaper = gradient.numel() <= 2 * input.numel() + weight.numel()
            of_weight = matmul(gradient.T, input) if is_cheaper else matmul(input.T, gradient).T
        return of_input, of_weight
