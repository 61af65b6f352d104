"""Ordinary training loops. Each runs under `common.Accelerator`, and under `Plain`, which says what it means."""

import contextlib
import random

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import DistributedDataParallelKwargs
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from common.accelerator.record import lookup
from common.accelerator.run.run import Run

HABITS = {}


class Plain:
    """PyTorch on one process."""

    sync_gradients = is_main_process = True
    clip_grad_norm_ = staticmethod(nn.utils.clip_grad_norm_)

    def __init__(self, **_):
        self.updates, self.logged = 0, []

    def prepare(self, *objects):
        for optimizer in [each for each in objects if isinstance(each, torch.optim.Optimizer)][:1]:
            optimizer.register_step_post_hook(lambda *_: setattr(self, "updates", self.updates + 1))
        return objects

    def epochs(self, loader, epochs, weights=None):
        return range(epochs) if isinstance(epochs, int) else epochs

    def backward(self, loss, count=None, reduction=None, **options):
        loss.backward(**options)

    def accumulate(self, model):
        return contextlib.nullcontext()

    def gather_for_metrics(self, values):
        return values

    def log(self, values):
        self.logged.append(values)

    def register_for_checkpointing(self, *objects):
        pass

    def end_training(self):
        pass


def habit(function=None, **traits):
    """`as_plain=False` where draws differ from plain PyTorch's; `several_passes=False` where those are refused."""
    if function is None:
        return lambda function: habit(function, **traits)
    HABITS[function.__name__] = function
    vars(function).update({"as_plain": True, "several_passes": True} | traits)
    return function


@contextlib.contextmanager
def a_launch():
    """It may be killed, and leaves nothing in this process."""
    try:
        with contextlib.suppress(InterruptedError):
            yield
    finally:
        if Run.open_run:
            Run.open_run.close()
        lookup.Launch.finished.clear()


def table(count, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] + inputs[:, 1] * inputs[:, 2] > 0).long())


def shuffled(dataset=None, **options):
    """Batches of 8, 8, 8 and 1. With a generator of its own, the order is plain PyTorch's."""
    return DataLoader(dataset or table(25), 8, shuffle=True, generator=torch.Generator().manual_seed(1), **options)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def fit(
    accelerator, net, loader=None, optimizer=None, loss=None, opening=None, after_step=None, schedulers=(), **backward
):
    optimizer = optimizer or AdamW(net.parameters(), 0.02, eps=1e-3, weight_decay=0.3)
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader or shuffled())
    schedulers = [accelerator.prepare(each) for each in schedulers]
    for epoch in accelerator.epochs(loader, 3):
        if opening:
            opening(epoch, optimizer)
        for x, y in loader:
            accelerator.backward(loss(model, x, y) if loss else F.cross_entropy(model(x), y), **backward)
            optimizer.step()
            optimizer.zero_grad()
            for scheduler in schedulers:
                scheduler.step()
            if after_step:
                after_step()
    accelerator.end_training()
    return net


def mean_loss(accelerator, model, loader):
    model.eval()
    with torch.no_grad():
        losses = [accelerator.gather_for_metrics(F.cross_entropy(model(x), y, reduction="none")) for x, y in loader]
    model.train()
    return torch.cat(losses).mean().item()


@habit
def clipping_and_a_scheduler(make):
    accelerator, net, loader = make(), mlp(), shuffled()
    optimizer = SGD(net.parameters(), 0.3, momentum=0.9)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=3 * len(loader))
    model, optimizer, loader, scheduler = accelerator.prepare(net, optimizer, loader, scheduler)
    for _ in accelerator.epochs(loader, range(1, 4)):
        for x, y in loader:
            optimizer.zero_grad(set_to_none=False)
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                scheduler.step()
        assert loss.isfinite(), "the closing code of a resumed epoch finds its batch loop's variables"
    accelerator.end_training()
    return net


@habit
def torchs_own_clipping_and_the_models_zero_grad(make):
    accelerator, net = make(), mlp()
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.3), shuffled(drop_last=True))
    for _ in accelerator.epochs(loader, 3):
        for x, y in loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            model.zero_grad()
    accelerator.end_training()
    return net


@habit
def summed_loss(make):
    return fit(make(), mlp(), loss=lambda model, x, y: F.cross_entropy(model(x), y, reduction="sum"), reduction="sum")


@habit
def token_losses(make):
    accelerator, net, data = make(), mlp(), table(24 * 5)
    tokens, targets = data.tensors[0].view(24, 5, 6), data.tensors[1].view(24, 5)
    targets[torch.arange(5) >= (torch.arange(24) * 7 % 9 - 3)[:, None]] = -100  # many samples have no target
    model, optimizer, loader = accelerator.prepare(
        net, SGD(net.parameters(), 0.3), shuffled(TensorDataset(tokens, targets))
    )
    for _ in accelerator.epochs(loader, 3):
        for x, y in loader:
            count = (y >= 0).sum()
            accelerator.backward(F.cross_entropy(model(x).transpose(1, 2), y, reduction="sum") / count, count=count)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
    return net


@habit
def weighted_sampler(make):
    sampler = WeightedRandomSampler(torch.arange(1.0, 26), 29, generator=torch.Generator().manual_seed(2))
    return fit(make(), mlp(), DataLoader(table(25), 8, sampler=sampler))


class Buckets:
    def __init__(self):
        self.batches, self.random = [[0], [1, 2], list(range(3, 14)), list(range(14, 25))], random.Random(3)

    def __len__(self):
        return 4

    def __iter__(self):
        self.random.shuffle(self.batches)
        return iter(self.batches)


@habit
def batch_sampler_with_state(make):
    return fit(make(), mlp(), DataLoader(table(25), batch_sampler=Buckets()))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + (index % 3 == 0) * (torch.randn(6) + np.random.rand() + random.random()), y


@habit(as_plain=False)
def default_shuffle_and_augmentation(make):
    workers = int(torch.distributed.is_initialized() and torch.distributed.get_world_size() == 3)
    return fit(make(), mlp(), DataLoader(Subset(Noisy(*table(25).tensors), range(25)), 8, True, num_workers=workers))


@habit
def ema(make):
    accelerator, net = make(), mlp()
    average = AveragedModel(net)
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.3), shuffled())
    for _ in accelerator.epochs(loader, 3, weights=average):
        for x, y in loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.update_parameters(model)
    accelerator.end_training()
    return average.module


@habit
def auc_before_within_and_after_training(make):
    accelerator, net, whole = make(), mlp(), DataLoader(table(21, seed=2), 4)
    model, optimizer, loader, test = accelerator.prepare(
        net, SGD(net.parameters(), 0.3), shuffled(), DataLoader(table(17, 1), 8)
    )

    @torch.no_grad()
    def score():
        pairs = [accelerator.gather_for_metrics((y, model(x)[:, 1])) for x, y in test]
        labels, scores = map(torch.cat, zip(*pairs))
        assert labels.equal(test.dataset.tensors[1])
        accelerator.log({"auc": roc_auc_score(labels, scores)})

    score()
    for _ in accelerator.epochs(loader, 3):
        for x, y in loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients and accelerator.updates % 5 == 0:
                score()
        accelerator.log({"unprepared": sum(len(accelerator.gather_for_metrics(y)) for _, y in whole)})
    score()
    accelerator.end_training()
    return net


class Patience:
    def __init__(self):
        self.best, self.bad = 9.0, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@habit
def plateau_and_early_stopping(make):
    accelerator, net, patience = make(best="min:loss"), mlp(), Patience()
    optimizer = SGD(net.parameters(), 1.0)
    model, optimizer, loader, test, scheduler = accelerator.prepare(
        net, optimizer, shuffled(), DataLoader(table(17, 1), 8), lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    )
    accelerator.register_for_checkpointing(patience)
    for epoch in accelerator.epochs(loader, 30):
        assert epoch < 20
        for x, y in loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step(loss := mean_loss(accelerator, model, test))
        if accelerator.is_main_process:
            accelerator.log({"loss": loss})
        patience.best, patience.bad = min(loss, patience.best), patience.bad + (loss > patience.best)
        if patience.bad == 2:
            break
    accelerator.end_training()
    return net


@habit
def breaking_out_of_each_epoch(make):
    accelerator, net = make(), mlp()
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.3), DataLoader(table(40), 8))
    next(iter(loader))
    for _ in accelerator.epochs(loader, 3):
        next(iter(loader))
        for x, y in loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients and accelerator.updates % 4 == 0:
                break
    accelerator.end_training()
    return net


@habit
def freezing_after_prepare_and_thawing(make):
    net = mlp()
    return fit(make(), net, opening=lambda epoch, _: epoch < 2 and net[0].requires_grad_(epoch == 1))


@habit
def thawing_within_an_epoch_what_ddp_does_not_know(make):
    accelerator, net = make(), mlp()
    net[0].requires_grad_(False)
    return fit(accelerator, net, after_step=lambda: accelerator.updates == 5 and net[0].requires_grad_(True))


@habit
def adding_a_parameter_group(make):
    net = mlp()

    def opening(epoch, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.8
        if epoch == 1:
            optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.1})
            net.zero_grad()

    return fit(make(), net, optimizer=SGD(net[2].parameters(), 0.3, momentum=0.9), opening=opening)


@habit
def frozen_batchnorm(make):
    net = nn.Sequential(*mlp()[:2], nn.BatchNorm1d(8), mlp()[2])
    return fit(make(), net, opening=lambda epoch, _: epoch or net[2].eval())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.rare, self.unused = mlp(), nn.Linear(6, 2), nn.Linear(2, 2)

    def forward(self, x):
        chosen = x[:, :1] > 1.2
        return self.body(x) + (self.rare(x) * chosen if chosen.any() else 0)


@habit
def unused_parameters(make):
    return fit(make(), Branching())


@habit
def a_parameter_outside_the_model(make):
    net, scale = mlp(), nn.Parameter(torch.ones(()))
    optimizer = SGD([*net.parameters(), scale], 0.3)
    return fit(make(), net, optimizer=optimizer, loss=lambda model, x, y: F.cross_entropy(scale * model(x), y))


@habit
def reentrant_checkpointing_round_the_wrapper(make):
    net = mlp()
    return fit(make(), net, loss=lambda _, x, y: F.cross_entropy(checkpoint(net[1:], net[0](x), use_reentrant=True), y))


@habit
def sparse_embedding(make):
    torch.manual_seed(0)
    net, data = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 2)), torch.arange(25)
    return fit(make(), net, shuffled(TensorDataset(data % 20, data % 2)), SGD(net.parameters(), 0.3))


@habit
def two_backward_passes_for_two_optimizers(make):
    accelerator, net = make(), mlp()
    first, second = SGD(net[0].parameters(), 0.3), SGD(net[2].parameters(), 0.1)
    model, first, second, loader = accelerator.prepare(net, first, second, shuffled())
    for _ in accelerator.epochs(loader, 3):
        for x, y in loader:
            first.zero_grad()
            accelerator.backward(F.cross_entropy(logits := model(x), y), retain_graph=True)
            second.zero_grad()
            accelerator.backward(logits.square().mean())
            first.step()
            second.step()
    accelerator.end_training()
    return net


@habit(several_passes=False)
def accumulating_by_hand(make):
    accelerator, net = make(), mlp()
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.3), DataLoader(table(33), 4))
    for _ in accelerator.epochs(loader, 3):
        for index, (x, y) in enumerate(loader):
            accelerator.backward(F.cross_entropy(model(x), y) / 2)
            if index % 2 == 1:  # each epoch's ninth batch is carried into the next
                optimizer.step()
                optimizer.zero_grad()
    accelerator.end_training()
    return net


@habit
def gradient_accumulation_steps(make):
    accelerator, net = make(gradient_accumulation_steps=2), mlp()
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.3), DataLoader(table(33), 5))
    plain = isinstance(accelerator, Plain)
    for _ in accelerator.epochs(loader, 3):
        for index, (x, y) in enumerate(loader):
            accelerator.backward(F.cross_entropy(model(x), y) / (2 if plain else 1))
            if not plain or index % 2 == 1 or index == 6:
                optimizer.step()
                optimizer.zero_grad()
    accelerator.end_training()
    return net


@habit(several_passes=False)
def skipping_a_batch_together(make):
    accelerator, net = make(), mlp()
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.3), shuffled())
    for _ in accelerator.epochs(loader, 3):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            if len(accelerator.gather_for_metrics(y)) > 1:
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.end_training()
    return net


@habit(as_plain=False)
def k_fold(make):
    torch.manual_seed(5)
    for fold in range(2):
        net, rows = nn.Linear(6, 2), [row for row in range(50) if row % 2 != fold]
        fit(make(fold=fold), net, DataLoader(Subset(table(50), rows), 8, shuffle=True))
    return net


@habit
def a_penalty_and_a_learnt_weight_beside_a_masked_loss(make):
    net = mlp()
    net.register_parameter("log_variance", nn.Parameter(torch.zeros(())))
    anchors = [each.detach().clone() for each in net.parameters()]

    def loss(model, x, y):
        masked = F.cross_entropy(model(x), y.masked_fill((x[:, 3] > 0.3) & (x[:, 4] > 0), -100))
        penalty = sum((each - anchor).square().sum() for each, anchor in zip(net.parameters(), anchors))
        return (-net.log_variance).exp() * masked + net.log_variance + 0.1 * penalty + 0.1 * net[0].weight.norm()

    return fit(make(), net, DataLoader(table(48), 12), SGD(net.parameters(), 0.1), loss)


class WithItsLoss(nn.Sequential):
    def forward(self, x, y):
        logits = super().forward(x)
        return {"logits": logits, "loss": F.cross_entropy(logits, some_ignored(x, y))}


@habit
def a_model_that_returns_its_loss_through_ddps_sink(make):
    accelerator = make(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
    net = WithItsLoss(*mlp())
    return fit(accelerator, net, optimizer=SGD(net.parameters(), 0.05), loss=lambda model, x, y: model(x, y)["loss"])


def torchs_own_loss(name, loss):
    def function(make):
        return fit(make(), net := mlp(), optimizer=SGD(net.parameters(), 0.05), loss=lambda m, x, y: loss(m(x), x, y))

    function.__name__ = name
    habit(function)


def some_ignored(x, y):
    return y.masked_fill((x[:, 3] > 0.3) & (x[:, 4] > -1), -100)


for name, loss in {
    "class_weights": lambda z, x, y: F.cross_entropy(z, y, torch.tensor([0.2, 3]), label_smoothing=0.1) / 2,
    "ignored_targets": lambda z, x, y: F.cross_entropy(z, some_ignored(x, y)),
    "two_heads": lambda z, x, y: F.cross_entropy(z, some_ignored(x, y)) + F.nll_loss(z, some_ignored(x, y)),
    "sums": lambda z, x, y: F.l1_loss(z, x[:, :2], reduction="sum") + F.cross_entropy(z, y, reduction="sum"),
    "a_mean_of_one_number": lambda z, x, y: F.cross_entropy(z, some_ignored(x, y)).mean(),
    "stacked_terms": lambda z, x, y: torch.stack([F.cross_entropy(s * z, some_ignored(x, y)) for s in (1, 2)]).mean(),
    "a_composed_sum": lambda z, x, y: F.triplet_margin_loss(z, x[:, :2], x[:, 2:4], reduction="sum"),
    "soft_labels": lambda z, x, y: F.cross_entropy(z, x[:, :2].softmax(1), label_smoothing=0.1),
    "a_zero_for_no_targets": lambda z, x, y: (
        F.cross_entropy(z[x[:, 3] > 0], y[x[:, 3] > 0]) if (x[:, 3] > 0).any() else z.sum() * 0
    ),
}.items():
    torchs_own_loss(name, loss)
