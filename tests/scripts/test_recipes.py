"""The parts of the newer recipes, and the fast paths, against plain PyTorch."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import logged, script, train
from safetensors.torch import load_file, save_file
from torch import nn

from common import augment, optim, pretrained
from common.small_maps import matmul, use_matmul_convolutions


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("size", "side", "stride"), [(1, 4, 1), (1, 4, 2), (3, 1, 1), (3, 2, 1), (3, 3, 1)])
def test_fast_convolutions_have_torchs_values_and_gradients(size, side, stride, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch lacks oneDNN")
    torch.manual_seed(0)
    layer = use_matmul_convolutions(nn.Conv2d(256, 640, size, stride, size // 2, bias=False))
    inputs = torch.randn(64, 256, side, side, requires_grad=True)
    expected = F.conv2d(inputs, layer.weight, None, stride, size // 2)
    weights = torch.randn_like(expected)
    with mock.patch.object(matmul, "onednn_is_faster", return_value=onednn):
        ours = [outputs := layer(inputs), *torch.autograd.grad(outputs, [inputs, layer.weight], weights)]
    for value, plain in zip(ours, [expected, *torch.autograd.grad(expected, [inputs, layer.weight], weights)]):
        torch.testing.assert_close(value, plain, rtol=0, atol=1e-4 * plain.std().item())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch lacks oneDNN")
def test_a_transformer_backbone_has_the_same_maps_and_gradients_through_onednn():
    torch.manual_seed(0)
    backbone, images = pretrained.timm_backbone("test_vit", [160, 160]), torch.rand(8, 3, 160, 160)
    for parameter in backbone.parameters():
        parameter.data.add_(0.02 * torch.randn_like(parameter))  # biases start at zero

    def outcome(onednn):
        with (
            mock.patch.object(matmul, "onednn_is_faster", return_value=onednn),
            mock.patch.object(matmul, "onednn", wraps=matmul.onednn) as product,
        ):
            last = backbone(images)[-1]
            gradients = torch.autograd.grad(last.square().mean(), [x for x in backbone.parameters() if x.requires_grad])
        assert product.called == onednn
        return last, *gradients

    for ours, plain in zip(outcome(True), outcome(False)):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4 * plain.abs().max().item())


@pytest.mark.parametrize("model", ["test_convnext", "test_vit", "swin_tiny_patch4_window7_224"])
def test_a_backbone_that_magnifies_has_larger_maps(model):
    backbone = pretrained.timm_backbone(model, [64, 64], magnify=1.5)
    maps = backbone(torch.rand(1, 3, 64, 128))
    assert [each.shape[2:] for each in maps] == [(96 // stride, 192 // stride) for stride in backbone.strides]


@pytest.mark.parametrize(
    ("flags", "steps", "scored_epochs"),
    [
        ("--min-steps 30", 36, [6, 12, 18, 24, 30, 36]),
        ("--min-steps 12", 12, [3, 6, 9, 12]),
        ("--min-steps 30 --epochs 2", 2, [2]),
    ],
)
def test_a_small_data_set_is_repeated_unless_the_epochs_are_given(tmp_path, flags, steps, scored_epochs):
    small = "--recipe transfer --pretrained none --model unet --image-size 16 --limit-train 4 --limit-eval 2"
    assert train("segmentation", tmp_path, small, "--checkpoint-period 99", flags)["steps"] == steps
    assert [row["epoch"] for row in logged(tmp_path) if "split" in row] == scored_epochs


@pytest.mark.parametrize(("flags", "is_frozen"), [("", True), ("--backbone-lr-scale 0.1", False)])
def test_a_small_set_trains_only_the_decoder_on_whole_small_images(tmp_path, monkeypatch, flags, is_frozen):
    (source := tmp_path / "source").mkdir()
    save_file(weights := timm.create_model("test_vit").state_dict(), source / "model.safetensors")
    (source / "config.json").write_text('{"architecture": "test_vit"}')
    monkeypatch.setitem(script("segmentation").RECIPES["transfer"], "pretrained", str(source))
    outcome = train("segmentation", tmp_path / "run", "--recipe transfer --max-steps 2 --limit-eval 2", flags)
    trained = load_file(tmp_path / "run/model.safetensors")
    (patches,) = (each for name, each in trained.items() if name.endswith("patch_embed.proj.weight"))
    assert patches.equal(weights["patch_embed.proj.weight"]) == is_frozen and outcome["options"]["crop"] == 1


def test_check_data_draws_the_crops_that_the_run_takes(tmp_path, monkeypatch):
    crops = []
    monkeypatch.setattr("common.data.preview.draw", lambda _, args: crops.append(args.crop) or b"")
    with pytest.raises(SystemExit, match="^0$"):
        train("segmentation", tmp_path, "--recipe transfer --pretrained none --check-data")
    assert crops == [1]


def test_muon_sgd_moves_a_kernel_by_an_orthogonalised_step_and_the_rest_by_sgd():
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 5, 2)
    before, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    layer.weight.grad, layer.bias.grad = gradient, _ = torch.randn_like(before), torch.ones(5)
    optim._RenormalisingMuon(layer.parameters(), 0.5).step()
    left, values, right = torch.linalg.svd(gradient.flatten(1) / gradient.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = before * 5**0.5 / before.norm() - 0.5 * 0.13 * (left * values @ right).view_as(before)
    torch.testing.assert_close([layer.weight, layer.bias], [expected, bias - 0.5], atol=1e-4, rtol=0)


def test_the_stem_whitens_its_patches():
    images = F.avg_pool2d(torch.randn(50, 3, 20, 20, generator=torch.Generator().manual_seed(0)), 3, 1) * 9
    (model := script("cifar100").Speedrun(2)).whiten(images)
    outputs = model.stem(images).transpose(0, 1).flatten(1)
    torch.testing.assert_close(outputs[:12].cov(), torch.eye(12), atol=1e-3, rtol=0)
    assert outputs[12:].equal(-outputs[:12])


def test_each_image_is_mirrored_in_every_other_epoch():
    images, keys = torch.rand(5, 3, 2, 4), torch.arange(5)
    first, second, third = (augment.flip_in_turn(images, keys + 5 * epoch, 5) for epoch in range(3))
    assert second.equal(first.flip(3)) and third.equal(first) and not first.equal(images)
    assert [augment.start_small(torch.rand(1, 3, 32, 32), done).shape[2] for done in (0, 0.2, 0.5)] == [20, 24, 32]


def test_dice_loss_is_a_sum_over_samples_and_charges_for_an_absent_class():
    torch.manual_seed(0)
    logits, masks, expected = torch.randn(3, 4, 5, 6), torch.randint(-1, 3, (3, 5, 6)), 0
    masks[1] = -1
    for chances, mask in zip(logits.softmax(1)[::2], masks[::2]):
        for label, chance in enumerate(chances):  # no mask has the last
            true, predicted = (mask == label).sum(), chance[mask >= 0].sum()
            misses = (true + predicted - 2 * chance[mask == label].sum()) / (true + predicted + 0.005 * 30)
            expected += misses / 3 * (mask >= 0).sum()
    torch.testing.assert_close(script("segmentation").dice_loss(logits, masks), expected)


def test_the_table_recipe_learns_a_curve_from_a_skewed_column_and_dates(tmp_path):
    rng = np.random.default_rng(0)
    x, day, useless = rng.normal(size=1500), rng.integers(0, 700, 1500), rng.normal(size=1500)
    columns = {"x": np.exp(3 * x), "day": pd.to_datetime(day, unit="D"), "useless": useless}
    pd.DataFrame(columns | {"y": np.sin(2 * x) + day / 300 + (day % 7 == 2)}).to_csv(tmp_path / "t.csv", index=False)
    outcome = train("regression", tmp_path / "run", "--recipe table --target y --data", tmp_path / "t.csv")
    assert outcome["validation"]["r2"] > 0.95
    assert [row["epoch"] for row in logged(tmp_path / "run") if "r2" in row] == [8, 16, 24, 32, 40, 48]
