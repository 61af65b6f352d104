"""What stands behind `accelerator.backward` during a run: from a step's passes to one gradient everywhere."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common._system.progress import _muted_stderr
from common.errors import UserError
from common.run._state import TrainingState, parameters_of
from common.run._statistics import Statistics, tracking_layers


class Updates:
    """DDP sums the gradients, and BatchNorm's statistics ride in its last bucket."""

    def __init__(self, accelerator: Accelerator, state: TrainingState, accumulation: int) -> None:
        self.accelerator, self.state, self.accumulation = accelerator, state, accumulation
        self.processes, self.plain_backward = accelerator.num_processes, accelerator.backward
        optimised = {parameter for optimizer in state.optimizers for parameter in parameters_of(optimizer)}
        self.layers = tracking_layers([model for model in state.models if optimised.intersection(model.parameters())])
        self.synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.layers)
        self.replicated = {p for replica in state.replicas for p in replica.parameters() if p.requires_grad}
        self.statistics: Statistics | None = None
        self.unsent: Tensor | None = None  # this process's change to the statistics
        self.received: Tensor | None = None  # all processes' changes
        self.accumulating: list[nn.Parameter] = []
        self.number = self.real = self.backwards = 0  # this pass's number, the step's real passes, calls in this pass
        self.stepped = False
        self.connect()

    def connect(self) -> None:
        for replica in self.state.replicas:
            if self.layers and not self.synced:
                with contextlib.suppress(RuntimeError):  # the script has a hook of its own
                    replica.register_comm_hook(None, self.reduce_bucket)
            if self.processes > 2 or replica.find_unused_parameters:
                _settle_buckets(replica)

    @property
    def several_passes(self) -> bool:
        return self.accumulation > 1

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """For one epoch, before which a script may have frozen or thawed layers."""
        self.begin_epoch()
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(self.accelerator, "backward", self.backward))
            for optimizer in self.state.optimizers if self.several_passes else []:
                stack.enter_context(optimizer.register_step_post_hook(self.note_step))
            yield

    def begin_epoch(self) -> None:
        self.statistics = Statistics(self.layers) if self.layers else None
        trained = {p for optimizer in self.state.optimizers for p in parameters_of(optimizer) if p.requires_grad}
        if self.processes > 1 and (apart := trained - self.replicated):
            raise UserError(
                f"{len(apart)} trained parameters are unknown to DDP, so each process would train its own copy. "
                "Keep every parameter in a model that goes through accelerator.prepare, and freeze layers only "
                "after that call if they are to thaw later."
            )

    def parts(self, real: int) -> int:
        """What the passes' losses are divided by: DDP divides by the processes, Accelerate by the accumulation."""
        return self.processes * self.accumulation

    def weight(self) -> float:
        """Of this pass's loss in the logged mean over all passes."""
        return 1

    def begin_pass(self, number: int, real: int) -> None:
        self.number, self.real, self.backwards, self.stepped = number, real, 0, False
        turn = number // self.processes
        # Set here too, so that a loop without `accelerator.accumulate` is merely slower.
        self.accelerator.step, self.accelerator.sync_gradients = turn, turn == self.accumulation - 1
        if self.statistics and (self.shares_statistics or number >= real):
            self.statistics.remember()

    @property
    def shares_statistics(self) -> bool:
        return self.processes > 1 and not self.synced

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self.stepped:
            raise UserError(
                "an optimizer stepped before a later backward pass of the same update, so that update's forward "
                "passes would see different weights. Step the optimizers after the last accelerator.backward, "
                "or give each process one pass: leave out --batch-size and --bitwise."
            )
        if any(parameter.grad is None for parameter in self.accumulating):
            raise UserError(
                "zero_grad threw away the gradients of this update's earlier passes. Call it after optimizer.step(), "
                "or give each process one pass: leave out --batch-size."
            )
        self.differentiate(loss, **options)
        self.backwards += 1

    def differentiate(self, loss: Tensor, **options: Any) -> None:
        self.forget_stand_in()  # now, since the loop body may go on to copy the statistics
        if self.statistics and self.shares_statistics:
            change = self.take_change(self.statistics)
            self.unsent = change if self.unsent is None else self.unsent + change
        self.plain_backward(loss, **options)
        if self.statistics and self.shares_statistics and self.accelerator.sync_gradients:
            if self.unsent is not None:  # no bucket took it along
                dist.all_reduce(self.unsent)
                self.received, self.unsent = self.unsent, None
            self.statistics.apply(self.received)  # type: ignore[arg-type]

    def forget_stand_in(self) -> None:
        if self.statistics and self.number >= self.real and not self.shares_statistics:
            self.statistics.forget()

    def take_change(self, statistics: Statistics) -> Tensor:
        change = statistics.take_change(self.number, self.real)
        return change if self.number < self.real else torch.zeros_like(change)

    def end_pass(self) -> None:
        if self.several_passes and not self.backwards:
            raise UserError("an update has several passes, which only accelerator.backward(loss) adds up rightly.")
        self.forget_stand_in()
        self.accumulating = []
        for optimizer in [] if self.accelerator.sync_gradients else self.state.optimizers:
            self.accumulating += [p for p in parameters_of(optimizer) if p.grad is not None][:1]

    def note_step(self, *_: object) -> None:
        if not self.accelerator.sync_gradients:
            raise UserError("an optimizer stepped in the middle of an update. Pass it to accelerator.prepare.")
        self.stepped = True

    def reduce_bucket(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        gradients = sent = bucket.buffer().div_(self.processes)
        if bucket.is_last() and self.unsent is not None and self.accelerator.sync_gradients:
            sent, self.unsent = torch.cat([gradients, self.unsent]), None

        def unpack(_: object) -> Tensor:
            if sent is not gradients:
                gradients.copy_(sent[: len(gradients)])
                self.received = sent[len(gradients) :]
            return gradients

        return dist.all_reduce(sent, async_op=True).get_future().then(unpack)


def _settle_buckets(replica: DistributedDataParallel) -> None:
    """DDP regroups its buckets after its first backward pass, which changes how sums of three terms round.

    A pass that touches only the parameters gets that over with, so a resumed run rounds as an unbroken one does.
    It also uses up DDP's one-off advice against find_unused_parameters, which C++ prints past Python's filters.
    """
    trained = [parameter for parameter in replica.parameters() if parameter.requires_grad]
    with mock.patch.object(replica.module, "forward", lambda _: sum(p.sum() for p in trained)), _muted_stderr():
        total = replica(None)
    total.backward()
    replica.zero_grad()
