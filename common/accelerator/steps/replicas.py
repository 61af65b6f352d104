"""DDP reduces the gradients. A `Replica` sees to it that it does so for any backward pass, with no added collective.

DDP waits for a gradient for each of its parameters. Its own search for unused ones costs an all-reduce in every step,
and breaks reentrant checkpointing. So here whatever a backward pass missed is given a zero gradient afterwards.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..console import muted_stderr
from ..errors import UserError
from ..processes.shared_sums import LARGEST_BYTES, SharedSums, shared_sums

LARGE_BUCKET = 2**22  # copying a larger one would cost more than a collective of its own


class Replica:
    """torch keeps hooks where the garbage collector cannot see them, so none of ours holds the replica."""

    def __init__(self, ddp: DistributedDataParallel, allows_unused: bool) -> None:
        self.ddp = ddp
        self.finds_unused_itself = ddp.find_unused_parameters or ddp.static_graph
        self.allows_unused = allows_unused and not self.finds_unused_itself
        self.parameters = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
        self.sparse = sparse_parameters([ddp])
        reached: set[int] = set()
        for parameter in self.parameters:
            parameter.register_post_accumulate_grad_hook(lambda each: reached.add(id(each)))
        self.reached = reached  # by the latest backward pass
        self.all_used = torch.ones(len(self.parameters), device=self.parameters[0].device)
        self.used = self.all_used  # which parameters have a gradient: here, and after the reduction in any process
        self.hooked: bool | None = None  # False if the script has a hook of its own
        self.shared: SharedSums | None = None
        self.own_counts: Tensor | None = None
        self.no_counts = self.all_used.new_zeros(2)
        self.counts: Tensor | None = None  # summed, if they have come along
        self.take_statistics: Callable[[], Tensor | None] = lambda: None
        self.statistics: Tensor | None = None  # summed, if they have come along

    def connect(self, with_statistics: bool) -> None:
        if self.all_used.is_cuda and any(each.requires_grad for each in self.sparse):
            raise UserError("NCCL cannot reduce sparse gradients. Make the embedding with sparse=False.")
        if self.all_used.is_cpu and self.ddp.process_group is dist.group.WORLD and dist.get_world_size() > 1:
            self.shared = shared_sums(self.ddp.process_group)
        if self.hooked is None and (self.allows_unused or with_statistics or self.shared):
            self.hook()
        if not self.ddp.static_graph:
            # DDP regroups its buckets after its first backward pass, which changes how sums of three terms round.
            # With that over, a resumed run rounds as an unbroken one does.
            restored = [each.grad for each in self.parameters]
            self.ddp.zero_grad()
            with muted_stderr():  # C++ prints a one-off advice against find_unused_parameters
                self.give_zeros(self.parameters, arm=True)
            self.ddp.zero_grad()
            self.ddp.reducer._rebuild_buckets()  # private: otherwise only a forward pass through the wrapper does it
            for parameter, gradient in zip(self.parameters, restored):
                parameter.grad = gradient

    def hook(self) -> None:
        self.hooked = False
        with contextlib.suppress(RuntimeError):
            self.ddp.register_comm_hook(weakref.ref(self), reduce_bucket)
            self.hooked = True

    def expect_backward(self, reduce: bool, counts: Tensor | None) -> None:
        if counts is not None and self.hooked is None:
            self.hook()
        self.own_counts = counts
        self.counts = None
        self.reached.clear()
        self.used = self.all_used
        self.statistics = None
        if reduce and not self.finds_unused_itself:  # also if the forward pass went round the wrapper, or is used twice
            self.ddp.reducer.prepare_for_backward([])

    def complete(self) -> None:
        """Lets the reduction finish. A parameter that no process has used keeps None for a gradient."""
        if self.finds_unused_itself or len(self.reached) in (0, len(self.parameters)):
            return
        missed = [each for each in self.parameters if id(each) not in self.reached]
        if not (self.allows_unused and self.hooked):
            return self.complete_without_flags(missed)
        self.used = torch.tensor([each.grad is not None for each in self.parameters]).to(self.all_used)
        self.give_zeros(missed)
        for parameter, users in zip(self.parameters, self.used.tolist()):
            if not users:
                parameter.grad = None

    def complete_without_flags(self, missed: list[nn.Parameter]) -> None:
        """Nothing says which parameters the other processes have used, but for their summed gradients."""
        without_gradient = [each for each in missed if each.grad is None]
        if self.hooked is False and any(each.requires_grad for each in without_gradient):
            raise UserError(
                "the model left a parameter unused, beside a communication hook of your own. Freeze it, or set DDP's "
                "find_unused_parameters=True."
            )
        self.give_zeros(missed)
        for parameter in without_gradient:
            if parameter.grad is not None and not parameter.grad.to_dense().any():
                parameter.grad = None

    def give_zeros(self, parameters: list[nn.Parameter], arm: bool = False) -> None:
        frozen = [each for each in parameters if not each.requires_grad]
        for each in frozen:
            each.requires_grad_(True)
        with torch.enable_grad():
            first_row = self.all_used.new_zeros(1, dtype=torch.long)
            terms = (F.embedding(first_row, each, sparse=True) if each in self.sparse else each for each in parameters)
            zero: Tensor = 0 * sum(term.sum() for term in terms)  # type: ignore[assignment]
            if arm:
                self.ddp.reducer.prepare_for_backward([zero])
            zero.backward()
        for each in frozen:
            each.requires_grad_(False)

    def is_summed_in_memory(self, tensor: Tensor) -> bool:
        return bool(self.shared) and not tensor.is_sparse and tensor.nbytes <= LARGEST_BYTES

    def sum_(self, tensor: Tensor) -> None:
        if self.shared and self.is_summed_in_memory(tensor):
            self.shared.sum_(tensor)
        else:
            dist.all_reduce(tensor)

    def reduce_with_extras(self, gradients: Tensor) -> None:
        """The last bucket takes along BatchNorm's statistics, the loss's counts, and which parameters were used."""
        statistics = self.take_statistics()
        extras = [] if statistics is None else [statistics]
        if self.own_counts is not None:
            extras.append(self.own_counts.float())
        elif self.allows_unused:  # another process may have some
            extras.append(self.no_counts)
        if self.allows_unused:
            extras.append(self.used)
        apart = gradients.is_sparse or (self.allows_unused and len(gradients) > LARGE_BUCKET)
        if apart or not extras:
            self.sum_(gradients)
        if not extras:
            return
        parts = extras if apart else [gradients, *extras]
        sent = torch.cat(parts)
        self.sum_(sent)
        sums = list(sent.split([len(part) for part in parts]))
        if not apart:
            gradients.copy_(sums.pop(0))
        if statistics is not None:
            self.statistics = sums.pop(0)
        if self.own_counts is not None:
            self.counts = sums[0].float()
        if self.allows_unused:
            self.used = sums[-1]


def reduce_bucket(reference: weakref.ref[Replica], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own mean, as a communication hook."""
    gradients = bucket.buffer().div_(dist.get_world_size())
    replica = reference()
    if replica and bucket.is_last():
        replica.reduce_with_extras(gradients)
    elif replica and replica.is_summed_in_memory(gradients):
        replica.sum_(gradients)
    else:
        return dist.all_reduce(gradients, async_op=True).get_future().then(lambda sent: sent.value()[0])
    done = torch.futures.Future[Tensor](devices=[gradients.device] if gradients.is_cuda else None)
    done.set_result(gradients)
    return done


def sparse_parameters(models: Iterable[nn.Module]) -> set[Tensor]:
    tables = (layer for model in models for layer in model.modules())
    return {each.weight for each in tables if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse}
