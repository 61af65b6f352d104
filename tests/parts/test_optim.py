"""Optimizers, schedules and class weights."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import parse, refusal, script, train
from made_data import class_folders
from safetensors.torch import load_file

from common.data import Split, load_images
from common.optim import Muon, build_optimizer, build_scheduler, orthogonalise


def test_the_rate_warms_up_and_falls():
    args = parse("regression", "--lr 2 --warmup 0.2 --schedule cosine")
    optimizer = build_optimizer(torch.nn.Linear(1, 1), args)
    scheduler, rates = build_scheduler(optimizer, args, 10), []
    for _ in range(11):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [rates[step] for step in (0, 1, 2, 6, 10)] == pytest.approx([1, 2, 2, 1, 0])


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_orthogonalising_brings_singular_values_near_one(shape):
    values = torch.linalg.svdvals(orthogonalise(100 * torch.randn(shape, generator=torch.Generator().manual_seed(0))))
    assert values.min() > 0.6 and values.max() < 1.3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.3)])
@pytest.mark.parametrize("rank", [1, 8, 64])
def test_orthogonalising_is_stable_on_low_rank_gradients(dtype, tolerance, rank):
    torch.manual_seed(0)
    matrix = ((torch.randn(64, rank) * torch.logspace(0, -4, rank)) @ torch.randn(rank, 288)).to(dtype)
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.norm()
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert torch.linalg.matrix_norm(orthogonalise(matrix) - left * values @ right, 2) < tolerance


def test_adam_takes_torchs_own_steps_on_channels_last_kernels():
    plain = torch.nn.Conv2d(3, 3, 3).to(memory_format=torch.channels_last)
    ours, images = copy.deepcopy(plain), torch.rand(2, 3, 5, 5)
    optimizers = [torch.optim.Adam(plain.parameters(), fused=True), build_optimizer(ours, parse("cifar100"))]
    for model, optimizer in [*zip([plain, ours], optimizers)] * 3:
        optimizer.zero_grad()
        model(images).square().sum().backward()
        optimizer.step()
    expected = optimizers[0].state[plain.weight]["exp_avg"]
    assert ours.weight.equal(plain.weight) and ours.weight.stride() == plain.weight.stride()
    assert optimizers[1].state[ours.weight]["exp_avg"].equal(expected)


def test_muon_steps_kernels_along_their_orthogonalised_momentum_and_the_rest_as_adamw():
    torch.manual_seed(0)
    kernel, bias = torch.randn(4, 2, 3, 3, requires_grad=True), torch.randn(4, requires_grad=True)
    expected, momentum, twin = kernel.detach().double(), 0, bias.detach().clone().requires_grad_()
    muon, adamw = Muon([kernel, bias], 0.1, weight_decay=0.5), torch.optim.AdamW([twin], 0.1, weight_decay=0.5)
    for _ in range(3):
        kernel.grad, bias.grad = torch.randn_like(kernel), torch.randn_like(bias)
        twin.grad, momentum = bias.grad.clone(), 0.85 * momentum + 0.15 * kernel.grad.double()
        left, values, right = torch.linalg.svd((0.15 * kernel.grad + 0.85 * momentum).flatten(1), full_matrices=False)
        values /= values.norm()
        for _ in range(4):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected = 0.95 * expected - 0.1 * 0.2 * 18**0.5 * (left * values @ right).view_as(kernel)
        muon.step()
        adamw.step()
    torch.testing.assert_close(kernel.double(), expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(bias, twin)


def test_class_weights_fall_with_frequency_and_average_one_per_pixel():
    masks = np.array([[[0] * 16 + [1] * 4 + [-1] * 5]] * 2, np.int16)
    split = Split("train", {"inputs": masks, "targets": masks}, np.arange(2))
    assert script("segmentation").class_weights(split, 2, 1).tolist() == pytest.approx([0.625, 2.5])
    assert script("segmentation").class_weights(split, 2, 0.5).tolist() == pytest.approx([5 / 6, 5 / 3])


def test_class_balance_gives_plain_pytorchs_weighted_mean(tmp_path, capsys):
    class_folders(class_folders(tmp_path / "photos/train", ["a"], 20), ["b"], 2)
    class_folders(tmp_path / "photos/val", ["a", "b"], 1)
    flags = "--lr 1 --max-steps 1 --global-batch-size 22 --batch-size 5 --class-balance 1 --data", tmp_path / "photos"
    train("fashion_mnist", tmp_path / "run", *flags)
    assert "far from even" in capsys.readouterr().err
    data = load_images(args := parse("fashion_mnist", *flags), 1, 10)
    torch.manual_seed(0)
    model, (images, labels, _) = (
        script("fashion_mnist").build_model(args, data.spec),
        data.train.__getitems__(range(22)),
    )
    F.cross_entropy(model(images / 255), labels, weight=torch.tensor([1 / 20, 1 / 2])).backward()
    expected = {name: parameter - parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), expected)


def test_muon_needs_kernels(tmp_path):
    assert "has none" in refusal(train, "regression", tmp_path, "--optimizer muon")
