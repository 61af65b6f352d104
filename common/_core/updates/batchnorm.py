"""BatchNorm's running statistics, as one process would have them after taking a batch's passes in order.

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
        """What pass `number` adds to the batch's statistics, followed by how often it called each layer."""
        calls = torch.stack(self.counts) - self.agreed_counts
        change = torch.cat(self.values) - self.agreed
        # With a momentum, each later call keeps 1 - momentum of the change. Without, all calls count equally.
        later_calls = calls * (passes - 1 - number)
        decay = (1 - self.momentum) ** later_calls
        calls_in_the_end = self.agreed_counts + calls * passes
        dilution = (self.agreed_counts + calls) / calls_in_the_end.clamp(min=1)
        weight = torch.where(self.cumulative, dilution, decay).float()
        self.forget()
        return torch.cat([change * weight[self.layer_of], calls.float()])

    def layers_in(self, change: Tensor) -> Tensor:
        """Which entries of a change belong to the layers that its pass has called."""
        called = change[len(self.agreed) :] > 0
        return torch.cat([called[self.layer_of], called])

    def apply(self, total: Tensor) -> None:
        change, calls = total.split([len(self.agreed), len(self.counts)])
        self.agreed, self.agreed_counts = self.agreed + change, self.agreed_counts + calls.round().long()
        self.forget()
