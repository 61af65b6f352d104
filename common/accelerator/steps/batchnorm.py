"""BatchNorm's running statistics, as one process would have them after taking a batch's micro-batches in order.

They are linear in the micro-batches' statistics. So every micro-batch starts from the same values, and what it changed
is weighted by how much the later ones would have decayed it, and summed like a gradient.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share

from ..batches.micro_batches import MicroBatch
from ..saving.state import tracking_layers


class Statistics:
    def __init__(self, layers: list[_BatchNorm]) -> None:
        # Through `.data`, or autograd would take them for changed between the forward and the backward pass.
        self.values = [getattr(x, name).data for x in layers for name in ("running_mean", "running_var")]
        self.counts = [x.num_batches_tracked.data for x in layers]  # type: ignore[union-attr]
        self.buffers = [buffer for layer in layers for buffer in layer.buffers()]
        self.sizes = [len(values) for values in self.values]
        device = self.counts[0].device
        self.layer_of = torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes)).to(device) // 2
        self.momentum = torch.tensor([layer.momentum or 0 for layer in layers], dtype=torch.float64, device=device)
        self.cumulative = torch.tensor([layer.momentum is None for layer in layers], device=device)
        self.agreed = torch.cat(self.values)
        self.agreed_counts = torch.stack(self.counts)

    def remember(self) -> None:
        self.agreed = torch.cat(self.values)
        self.agreed_counts = torch.stack(self.counts)

    def forget(self) -> None:
        """Back to what was remembered."""
        torch._foreach_copy_(self.values, self.agreed.split(self.sizes))
        torch._foreach_copy_(self.counts, self.agreed_counts.unbind())

    def take_change(self, number: int, micro_batches: int) -> Tensor:
        """What micro-batch `number` adds to the batch's statistics, followed by how often it called each layer."""
        calls = torch.stack(self.counts) - self.agreed_counts
        change = torch.cat(self.values) - self.agreed
        # With a momentum, each later call keeps 1 - momentum of the change. Without, all calls count equally.
        later_calls = calls * (micro_batches - 1 - number)
        decay = (1 - self.momentum) ** later_calls
        calls_in_the_end = self.agreed_counts + calls * micro_batches
        dilution = (self.agreed_counts + calls) / calls_in_the_end.clamp(min=1)
        weight = torch.where(self.cumulative, dilution, decay).float()
        self.forget()
        return torch.cat([change * weight[self.layer_of], calls.float()])

    def layers_in(self, change: Tensor) -> Tensor:
        """Which entries of a change belong to the layers that its micro-batch has called."""
        called = change[len(self.agreed) :] > 0
        return torch.cat([called[self.layer_of], called])

    def apply(self, total: Tensor) -> None:
        change, calls = total.split([len(self.agreed), len(self.counts)])
        self.agreed = self.agreed + change
        self.agreed_counts = self.agreed_counts + calls.round().long()
        self.forget()


class SharedStatistics:
    """When the statistics of some models, if they have any, are set back, sent and summed."""

    def __init__(self, models: Sequence[nn.Module], shared: bool) -> None:
        layers = tracking_layers(models)
        self.running = Statistics(layers) if layers else None
        self.synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
        self.shared = shared and bool(layers) and not self.synced
        self.due = False
        self.unsent: Tensor | None = None  # this process's change, from its earlier micro-batches of the batch

    def begin(self, micro_batch: MicroBatch) -> None:
        if self.running and (self.shared or not micro_batch.slice.weight):
            self.running.remember()

    def expect_backward(self) -> None:
        self.due = self.shared

    def take(self, micro_batch: MicroBatch) -> Tensor | None:
        """Once for each backward pass, and as late as can be: activation checkpointing runs layers again during it.
        Returns this process's change once it has had its last micro-batch of the batch."""
        if not (self.running and self.due):
            return None
        self.due = False
        change = self.running.take_change(micro_batch.number, micro_batch.real)
        if not micro_batch.slice.weight:
            change = torch.zeros_like(change)
        if self.unsent is not None:
            change = self.unsent + change
        self.unsent = None if micro_batch.last else change
        return change if micro_batch.last else None

    def settle(self, micro_batch: MicroBatch, total: Tensor | None) -> None:
        """After a backward pass. `total` is the sum that came back with DDP's last bucket."""
        self.forget_padding(micro_batch)  # now, since the loop's body may go on to copy the statistics
        if (unsent := self.take(micro_batch)) is not None:  # no bucket took them along
            total = unsent
            dist.all_reduce(total)
        if self.running and self.shared and total is not None:
            self.running.apply(total)

    def forget_padding(self, micro_batch: MicroBatch) -> None:
        if self.running and not self.shared and not micro_batch.slice.weight:
            self.running.forget()
