"""Loops that would give a wrong result. Each function's docstring is part of the message that it must get."""

import torch
import torch.nn.functional as F
from habits import fit, mlp, shuffled, table
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset


def a_rate_from_one_processs_loss(accelerator):
    """different weights at step 8, first in 0.weight"""

    def opening(epoch, optimizer):
        optimizer.param_groups[0]["lr"] *= 1 + epoch * accelerator.process_index

    fit(accelerator, mlp(), opening=opening)


def nan_hidden_from_the_loss(accelerator):
    """0.weight is NaN or infinite at step 8"""

    def loss(model, x, y):
        x = x * torch.nan if (accelerator.updates, accelerator.process_index) == (5, 1) else x
        return F.cross_entropy(model(x), y, reduction="none").nan_to_num().mean()

    fit(accelerator, mlp(), loss=loss)


def a_second_loader_in_the_steps(accelerator):
    """a second loader feeds the training steps"""
    other = iter(accelerator.prepare(DataLoader(table(99), 8)))
    fit(accelerator, mlp(), loss=lambda model, x, y: model(next(other)[0]).mean())


class Stopping(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) if index < 16 else next(iter(()))


def stop_iteration_in_the_data_set(accelerator):
    """the data set Stopping gave 2 batches, but its length is 4"""
    list(accelerator.prepare(DataLoader(Stopping(*table(32).tensors), 8)))


def gathering_after_the_loop(accelerator):
    """Call it inside the loop"""
    accelerator.gather_for_metrics(sum(len(y) for _, y in accelerator.prepare(DataLoader(table(24), 6))))


def evaluating_on_one_process(accelerator):
    """the processes are out of step"""
    test = accelerator.prepare(DataLoader(table(9), 8))
    fit(accelerator, mlp(), opening=lambda *_: accelerator.is_main_process and list(test))


def a_shuffle_that_each_process_seeds_otherwise(accelerator):
    """the processes are out of step"""
    generator = torch.Generator().manual_seed(accelerator.process_index)
    fit(accelerator, mlp(), DataLoader(table(25), 8, shuffle=True, generator=generator))


def the_losss_own_backward(accelerator):
    """without accelerator.backward"""
    accelerator.backward = torch.Tensor.backward
    fit(accelerator, mlp())


def no_call_of_epochs(accelerator):
    """belongs in `for epoch in accelerator.epochs"""
    accelerator.epochs = lambda loader, count: range(count)
    fit(accelerator, mlp())


def an_optimizer_that_is_not_prepared(accelerator):
    """SGD was not prepared"""
    net = mlp()
    fit(accelerator, net, optimizer=SGD(net[0].parameters()), after_step=SGD(net[2].parameters()).step)


def registering_too_late(accelerator):
    """before accelerator.epochs"""
    fit(accelerator, mlp(), opening=lambda *_: accelerator.register_for_checkpointing(nn.Linear(1, 1)))


def a_distributed_sampler(accelerator):
    """has a DistributedSampler"""
    accelerator.prepare(DataLoader(table(9), 2, sampler=torch.utils.data.DistributedSampler(table(9))))


def an_iterable_data_set(accelerator):
    """is iterable"""
    accelerator.prepare(DataLoader(torch.utils.data.ChainDataset([])))


REFUSED = {name: each for name, each in dict(globals()).items() if getattr(each, "__module__", "") == __name__}
del REFUSED["Stopping"]


def warned_of(accelerator):
    net = mlp()
    net.register_buffer("centre", torch.zeros(6))

    def loss(model, x, y):
        net.centre += x.sum(0)
        accelerator.log({"mine": x.sum()})
        return F.cross_entropy(model(x), y)

    fit(accelerator, net, shuffled(), loss=loss)
