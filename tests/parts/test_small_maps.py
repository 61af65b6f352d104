"""Convolutions as matrix products."""

import copy

import pytest
import torch
import torchvision
from helpers import script

from common.small_maps import MatmulConv2d, resize, use_matmul_convolutions


@pytest.mark.parametrize(("size", "is_tuned"), [((32, 32), False), ((32, 32), True), ((64, 20), True), ((7, 40), True)])
def test_matmul_convolutions_give_the_plain_resnets_outputs_and_gradients(size, is_tuned):
    torch.manual_seed(0)
    plain = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 2, 2], 5).double()
    ours, images = use_matmul_convolutions(copy.deepcopy(plain), is_tuned), torch.rand(4, 3, *size).double()
    assert sum(isinstance(layer, MatmulConv2d) for layer in ours.modules()) == 22
    outputs = [model(images) for model in (plain, ours)]
    torch.testing.assert_close(*outputs)
    sum(output.square().sum() for output in outputs).backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in (plain, ours)))


@pytest.mark.parametrize("size", [(34, 66), (33, 66)])
def test_resizing_gives_torchs_outputs_and_gradients(size):
    maps = torch.randn(4, 16, 17, 33).contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = resize(maps, size), torch.nn.functional.interpolate(maps, size, mode="bilinear")
    gradient = torch.randn_like(theirs)
    assert ours.equal(theirs) and ("Doubling" in ours.grad_fn.name()) == (size == (34, 66))
    torch.testing.assert_close(*(torch.autograd.grad(each, maps, gradient)[0] for each in (ours, theirs)))


def test_the_tuned_unet_gives_the_plain_ones_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # so that it takes the images in two parts
    torch.manual_seed(0)
    plain, tuned = (script("segmentation").UNet(3, (4, 8), is_tuned).double() for is_tuned in (False, True))
    tuned.load_state_dict(plain.state_dict())
    images = torch.rand(3, 3, 192, 256).double()
    outputs = [model(images) for model in (plain, tuned)]
    torch.testing.assert_close(*outputs)
    sum(output.square().mean() for output in outputs).backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in (plain, tuned)))
