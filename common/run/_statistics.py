"""BatchNorm's running statistics, as one process would have them after taking a step's passes in order.

They are linear in the passes' statistics. So every pass starts from the same values, and what it changed is
weighted by how much the later passes would have decayed it, and summed over the passes like a gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def tracking_layers(models: Sequence[nn.Module]) -> list[_BatchNorm]:
    layers = (layer for model in models for layer in model.modules() if isinstance(layer, _BatchNorm))
    return [layer for layer in dict.fromkeys(layers) if layer.track_running_stats]


class Statistics:
    def __init__(self, layers: list[_BatchNorm]) -> None:
        # Through `.data`, or autograd would take them for changed between the forward and the backward pass.
        self.values = [getattr(x, name).data for x in layers for name in ("running_mean", "running_var")]
        self.counts = [x.num_batches_tracked.data for x in layers]  # type: ignore[union-attr]
        self.buffers = [buffer for layer in layers for buffer in layer.buffers()]
        device, self.sizes = self.counts[0].device, [len(values) for values in self.values]
        self.layer_of = torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes)).to(device) // 2
        self.momentum = torch.tensor([layer.momentum or 0 for layer in layers], dtype=torch.float64, device=device)
        self.cumulative = torch.tensor([layer.momentum is None for layer in layers], device=device)
        self.remember()

    def remember(self) -> None:
        self.agreed, self.agreed_counts = torch.cat(self.values), torch.stack(self.counts)

    def forget(self) -> None:
        """Back to what was remembered."""
        torch._foreach_copy_(self.values, self.agreed.split(self.sizes))
        torch._foreach_copy_(self.counts, self.agreed_counts.unbind())

    def take_change(self, number: int, passes: int) -> Tensor:
        """What pass `number` adds to the step's statistics, then to each layer's count of batches."""
        calls, change = torch.stack(self.counts) - self.agreed_counts, torch.cat(self.values) - self.agreed
        decay = (1 - self.momentum) ** (calls * (passes - 1 - number))
        diluted = (self.agreed_counts + calls) / (self.agreed_counts + calls * passes).clamp(min=1)
        weight = torch.where(self.cumulative, diluted, decay).float()
        self.forget()
        return torch.cat([change * weight[self.layer_of], calls.float()])

    def apply(self, total: Tensor) -> None:
        change, calls = total.split([len(self.agreed), len(self.counts)])
        self.agreed, self.agreed_counts = self.agreed + change, self.agreed_counts + calls.round().long()
        self.forget()
