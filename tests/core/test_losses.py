"""Each spelling of a loss is recognised for what it is, or asked about."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from common.accelerator.steps import losses
from common.accelerator.steps.losses import Kind

SAMPLES = 4
LAYER = nn.Linear(5, 3)
LABELS = torch.tensor([0, 1, 2, 1])
MASKED = torch.tensor([0, -100, 2, 1])
KEEP = MASKED >= 0
SOFT = torch.full((SAMPLES, 3), 1 / 3)


def each(z):
    return F.cross_entropy(z, LABELS, reduction="none")


RECOGNISED = {
    Kind.MEAN: [
        lambda z: each(z).mean(),
        lambda z: F.l1_loss(z, SOFT) / 3,
        lambda z: z.square().sum(1).mean() * torch.tensor(0.3),
        lambda z: F.cross_entropy(z, SOFT),
        lambda z: 2 * F.cross_entropy(z, SOFT, label_smoothing=0.1),
        lambda z: 0.25 * F.mse_loss(z, SOFT) + 100 * z.abs().mean() / 4,
        lambda z: F.mse_loss(z.flatten(), SOFT.flatten()),
        lambda z: z.T.square().mean(),
        lambda z: torch.cat([z, -z]).exp().mean(),
        lambda z: sum((z[:, 0] * step).square() for step in range(2000)).mean(),
        lambda z: F.cross_entropy(z, LABELS, label_smoothing=0.1) + z.square().mean(),
        lambda z: each(z).mean() + LAYER.weight.abs().sum(),
        lambda z: (LAYER.weight @ LAYER.weight.T - torch.eye(3)).norm(),
    ],
    Kind.SUM: [
        lambda z: each(z).sum(),
        lambda z: F.poisson_nll_loss(z, SOFT, reduction="sum"),
        lambda z: F.cross_entropy(z, MASKED, reduction="sum", label_smoothing=0.1),
        lambda z: z.mean(1).sum(),
        lambda z: -(z * SOFT).sum() + z.abs().sum(),
        lambda z: each(z).sum().mean(),
    ],
    Kind.TARGETS: [
        lambda z: F.cross_entropy(z, MASKED).mean(),
        lambda z: F.cross_entropy(z, MASKED).unsqueeze(0).mean().double(),
        lambda z: F.cross_entropy(z, MASKED, torch.tensor([0.1, 0.7, 3]), label_smoothing=0.1),
        lambda z: F.cross_entropy(z, MASKED) + 0 * z.sum(),
        lambda z: F.cross_entropy(z, MASKED) + 1e-3 * sum(p.square().mean() for p in LAYER.parameters()),
        lambda z: checkpoint(F.cross_entropy, z, MASKED, use_reentrant=False),
        lambda z: F.cross_entropy(z, LABELS) + F.cross_entropy(z.repeat(2, 1), LABELS.repeat(2)),
    ],
    Kind.EMPTY: [lambda z: z.sum() * 0, lambda z: 0.0 * z.mean()],
}
ASKED = {
    "a sum with a factor": [
        lambda z: 0.25 * F.mse_loss(z, SOFT, reduction="sum"),
        lambda z: z.square().sum() * (1 / z.numel()),
        lambda z: (z.square() * (1 / len(z))).sum(),
        lambda z: F.binary_cross_entropy_with_logits(z, SOFT, reduction="sum") - 0.5 * (1 + z - z.exp()).sum(),
    ],
    "the micro-batch's size": [
        lambda z: F.cross_entropy(z, LABELS) * len(z),
        lambda z: (z.square() * len(z)).mean(),
        lambda z: z.square().mean() * z.numel(),
        lambda z: each(z).mean() * torch.tensor(len(z)),
    ],
    "divided by a number": [
        lambda z: z.square().sum() / len(z),
        lambda z: (z.square() / 2).sum(),
        lambda z: F.kl_div(z, SOFT, reduction="batchmean"),
        lambda z: torch.stack([row.sum() for row in z]).mean(),
        lambda z: (each(z) * KEEP).sum() / KEEP.sum(),
        lambda z: (each(z) * KEEP).sum() / KEEP.sum().item(),
        lambda z: (each(z) * KEEP / KEEP.sum()).sum(),
        lambda z: (each(z) * KEEP).mean() / KEEP.float().mean(),
        lambda z: each(z).sum() / KEEP.sum().double(),
    ],
    "rows are not the samples": [
        lambda z: z.flatten()[:8].mean(),
        lambda z: each(z)[KEEP].mean(),
        lambda z: F.mse_loss(z[KEEP], SOFT[KEEP]),
    ],
    "in a row": [lambda z: z.square().mean(0).sum(), lambda z: z.square().sum(0).mean()],
    "a root, a ratio": [
        lambda z: F.mse_loss(z, SOFT).sqrt(),
        lambda z: 1 - (z * SOFT).sum() / z.abs().sum(),
        lambda z: (z - SOFT).norm(),
        lambda z: checkpoint(F.cross_entropy, z, MASKED, use_reentrant=True),
    ],
    "for each term": [
        lambda z: each(z).sum() + z.mean(),
        lambda z: each(z).sum() + LAYER.weight.abs().sum(),
        lambda z: F.cross_entropy(z, MASKED) + z.mean(),
        lambda z: F.cross_entropy(z, MASKED) + F.cross_entropy(z, LABELS),
        lambda z: F.cross_entropy(z, LABELS) + (each(z) * KEEP).sum() / KEEP.sum(),
    ],
}


def cases(table):
    return [pytest.param(key, form, id=f"{key}-{n}") for key in table for n, form in enumerate(table[key])]


def read(form):
    found = losses.read(form(LAYER(torch.ones(SAMPLES, 5))), SAMPLES, is_first=True)
    return found.kind, found.question or (losses.TERMS_DISAGREE if found.disagrees else "")


@pytest.mark.parametrize(("kind", "form"), cases(RECOGNISED))
def test_a_loss_is_recognised(kind, form):
    assert read(form) == (kind, "")


@pytest.mark.parametrize(("words", "form"), cases(ASKED))
def test_a_loss_is_asked_about(words, form):
    assert words in read(form)[1]


def test_a_constant_that_a_later_batchs_size_equals_is_no_question():
    loss = 2 * LAYER(torch.ones(2, 5)).square().mean()
    assert 'accelerator.backward(loss, reduction="mean")' in losses.read(loss, 2, is_first=True).question
    assert losses.read(loss, 2, is_first=False) == losses.Reduction(Kind.MEAN)


def test_a_selection_within_one_sample_is_asked_about():
    predictions = LAYER(torch.ones(1, 6, 5))[..., 0]
    assert losses.read(predictions[torch.arange(6)[None] < 4].square().mean(), 1, is_first=False).question


def test_the_mean_of_one_number_leaves_one_samples_sum_a_sum():
    assert losses.read(LAYER(torch.ones(1, 5)).sum().mean(), 1, is_first=True).kind is Kind.SUM


def test_a_count_suits_terms_over_the_same_targets():
    z = LAYER(torch.ones(SAMPLES, 5))
    assert not losses.disagrees_with_count(F.cross_entropy(z, MASKED) + z[KEEP].square().mean())
    assert losses.disagrees_with_count(F.cross_entropy(z, MASKED) + z.square().mean())
