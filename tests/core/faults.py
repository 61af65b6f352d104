"""Loops that would give a wrong result. Each function's docstring is part of the message that it must get."""

import itertools

import torch
import torch.nn.functional as F
from habits import fit, mlp, table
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

    def evaluate(*_):
        torch.distributed.all_reduce(torch.tensor(len(list(test)) if accelerator.is_main_process else 0))

    fit(accelerator, mlp(), opening=evaluate)


def a_shuffle_that_each_process_seeds_otherwise(accelerator):
    """the processes hold different data"""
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


def with_a_loss(loss):
    return lambda accelerator: fit(accelerator, mlp(), loss=lambda model, x, y: loss(model(x), y))


def a_masked_loss_beside_another(accelerator):
    """backward for each term is exact"""
    with_a_loss(lambda z, y: F.cross_entropy(z, y, ignore_index=0) + z.square().mean())(accelerator)


def a_sum_beside_a_mean(accelerator):
    """backward for each term is exact"""
    with_a_loss(lambda z, y: F.cross_entropy(z, y, reduction="sum") + z.square().mean())(accelerator)


def a_count_for_terms_that_disagree(accelerator):
    """backward for each term is exact"""

    def loss(model, x, y):
        return F.cross_entropy(logits := model(x), y, torch.tensor([1.0, 9])) + logits.square().mean()

    fit(accelerator, mlp(), loss=loss, count=1)


def a_sum_over_a_count_of_the_scripts(accelerator):
    """is divided by a number of the script's"""
    with_a_loss(lambda z, y: (z[:, 0] * y).sum() / y.sum())(accelerator)


def a_compiled_loss(accelerator):
    """a compiled or custom function"""
    with_a_loss(torch.compile(F.cross_entropy, backend="aot_eager"))(accelerator)


def an_unprepared_optimizer_that_lasts(accelerator):
    """would learn from each micro-batch by itself"""
    shift = torch.zeros(2, requires_grad=True)
    fit(accelerator, mlp(), loss=lambda model, x, y: (model(x) + shift).mean(), after_step=SGD([shift]).step)


def a_buffer_of_each_processs_own(accelerator):
    """the buffer centre differs"""
    (net := mlp()).register_buffer("centre", torch.zeros(6))
    fit(accelerator, net, loss=lambda model, x, y: model(x - net.centre.lerp_(x.mean(0), 0.5)).mean())


def logging_an_own_score(accelerator, everywhere):
    test = accelerator.prepare(DataLoader(table(16), 8))

    def score(*_):
        own = sum(x.sum().item() for x, _ in test)
        accelerator.wait_for_everyone()
        if everywhere or accelerator.is_main_process:
            accelerator.log({"own": own})

    fit(accelerator, mlp(), opening=score)


def an_unshared_score_on_the_main_process(accelerator):
    """nothing was gathered from it"""
    logging_an_own_score(accelerator, everywhere=False)


def an_unshared_score_on_every_process(accelerator):
    """nothing was gathered from it"""
    logging_an_own_score(accelerator, everywhere=True)


def a_printed_score_of_one_share(accelerator, read=list, where="opening"):
    """nothing was gathered from it"""
    test = accelerator.prepare(DataLoader(table(24), 6))
    fit(accelerator, mlp(), **{where: lambda *_: print(len(read(test)))})


def a_printed_score_of_some_batches(accelerator):
    """nothing was gathered from it"""
    a_printed_score_of_one_share(accelerator, read=lambda test: list(itertools.islice(test, 3)))


def a_printed_score_before_the_runs_own_sync_and_checkpoint(accelerator):
    """nothing was gathered from it"""
    test = accelerator.prepare(DataLoader(table(24), 6))
    fit(accelerator, mlp(), after_step=lambda: accelerator.updates == 12 and print(len(list(test))))


def a_score_whose_name_has_a_word_of_time(accelerator):
    """the logged 'wind_speed_mae' differs"""
    fit(accelerator, mlp(), opening=lambda *_: accelerator.log({"wind_speed_mae": accelerator.process_index}))


def a_loss_that_is_nan_for_a_whole_epoch(accelerator):
    """the loss is nan at step 4"""
    with_a_loss(lambda z, y: z.mean() + torch.nan)(accelerator)


def an_unprepared_loader_within_a_step(accelerator):
    """a loader that was not prepared"""

    @torch.no_grad()
    def score():
        return [accelerator.gather_for_metrics(y) for _, y in DataLoader(table(9), 4)]

    fit(accelerator, mlp(), after_step=score)


def a_count_of_an_unprepared_loader_within_a_step(accelerator):
    """a loader that was not prepared"""
    net = mlp()
    fit(accelerator, net, after_step=lambda: accelerator.gather_for_metrics(net.eval()(table(4).tensors[0]).sum()))


def a_sum_with_a_padding_sample(accelerator):
    """some were fed a padding sample"""
    loader = accelerator.prepare(DataLoader(torch.arange(9.0), 4))
    accelerator.reduce(sum(accelerator.gather_for_metrics(x).sum() * 0 + x.sum() for x in loader))


def a_mean_of_unequal_means(accelerator):
    """only their sum is exact"""
    loader = accelerator.prepare(DataLoader(torch.arange(9.0), 9))
    torch.cat([accelerator.gather_for_metrics(x.mean()) for x in loader]).cpu().mean()


def a_list_that_reads_two_ways(accelerator):
    """use_gather_object=True"""
    for x in accelerator.prepare(DataLoader(torch.arange(4.0), 4)):
        accelerator.gather_for_metrics([x, 2 * x])


REFUSED = {name: each for name, each in dict(globals()).items() if getattr(each, "__module__", "") == __name__}
REFUSED = {name: each for name, each in REFUSED.items() if name[0].islower() and each.__doc__}
