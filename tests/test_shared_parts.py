"""The pieces of a step: options, sampler, augmentation, optimizer and the faster convolutions."""

import copy
import json

import numpy as np
import pytest
import torch
import torchvision
from helpers import parse, refusal, script, train

from common import options
from common.augment import move_masks, preprocess
from common.data import Split
from common.metrics import RegressionMetrics
from common.optim import Muon, build_optimizer, build_scheduler, orthogonalise
from common.sampling import uniform_draws
from common.small_maps import MatmulConv2d, use_matmul_convolutions


@pytest.mark.parametrize(
    ("name", "flags", "sizes"),
    [
        ("cifar100", "", (100, 200)), ("cifar100", "--global_batch_size=512", (100, 512)),
        ("regression", "", (8, 16)), ("segmentation", "", (8, 16)),
        ("cifar100", "--recipe fast --batch-size 8", (8, 256)),
        ("fashion_mnist", "", (None, 64)), ("fashion_mnist", "--batch_size 8", (8, None)),
        ("fashion_mnist", "--batch-size 8 --global-batch-size 50", (8, 50)),
    ],
)  # fmt: skip
def test_batch_flags_override_the_recipe(name, flags, sizes):
    args = parse(name, flags)
    assert (args.batch_size, args.global_batch_size) == sizes


@pytest.mark.parametrize("flags", ["--epochs 0", "--lr nan", "--batch-size -1", "--image-size 3x", "--recipe best"])
def test_impossible_values_name_their_flag(flags, capsys):
    with pytest.raises(SystemExit):
        parse("cifar100", flags)
    assert flags.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "steps"), [("--max-steps 13", 13), ("--max-steps 13 --epochs 2", 4), ("--max-steps 3", 3)]
)
def test_max_steps_sets_the_length_unless_the_epochs_given_end_first(tmp_path, flags, steps):
    assert train("regression", tmp_path, "--limit-train 32", flags)["steps"] == steps


def test_draws_are_uniform_and_independent():
    draws = torch.cat([uniform_draws(torch.arange(20000), seed, 9) for seed in (0, 1)], dim=1)
    assert (draws.histc(10, 0, 1) / draws.numel() - 0.1).abs().max() < 0.003
    assert (torch.cat([draws[1:], draws[:-1]], dim=1).T.corrcoef() - torch.eye(36)).abs().max() < 0.035


def test_flips_and_shifts_only_move_pixels():
    images = torch.randint(256, (1, 8, 8, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8).expand(
        64, -1, -1, -1
    )
    plain = preprocess(images, parse("cifar100", "--flip"))
    flipped = preprocess(images, parse("cifar100", "--flip"), torch.arange(64))
    same, mirrored = ((flipped - other).abs().amax((1, 2, 3)) < 1e-5 for other in (plain, plain.flip(3)))
    assert (same ^ mirrored).all() and 20 < same.sum() < 44
    shifted = preprocess(images, parse("cifar100", "--shift 0.25"), torch.arange(64)) * 255
    assert (shifted - shifted.round()).abs().max() < 1e-3 and len(shifted.round().unique(dim=0)) > 10


def test_a_mask_moves_with_its_image():
    masks = (torch.arange(48)[:, None] // 16 * 2 + torch.arange(64) // 40).expand(32, -1, -1) * 7
    args, keys = parse("segmentation", "--flip --shift 0.2 --zoom 0.5 --crop 0.5"), torch.arange(32)
    moved, images = move_masks(masks, args, keys), preprocess(masks[..., None].byte(), args, keys)[:, 0] * 255
    assert moved.shape == (32, 24, 32) and set(moved.unique().tolist()) == {0, 7, 14, 21, 28, 35}
    assert ((images - moved).abs() < 0.01).float().mean() > 0.9  # all but the blended borders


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


@pytest.mark.parametrize("size", [(32, 32), (64, 20), (7, 40)])
def test_matmul_convolutions_give_the_plain_resnets_outputs_and_gradients(size):
    torch.manual_seed(0)
    plain = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 2, 2], 5).double()
    ours, images = use_matmul_convolutions(copy.deepcopy(plain)), torch.rand(4, 3, *size).double()
    assert sum(isinstance(layer, MatmulConv2d) for layer in ours.modules()) == 22
    outputs = [model(images) for model in (plain, ours)]
    torch.testing.assert_close(*outputs)
    sum(output.square().sum() for output in outputs).backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in (plain, ours)))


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


RECIPES = [
    (name, recipe)
    for name in ("cifar100", "fashion_mnist", "segmentation")
    for recipe in script(name).RECIPES
    if recipe != "reference"
]


@pytest.mark.parametrize(("name", "recipe"), RECIPES)
def test_every_recipe_trains_with_a_last_batch_of_one(tmp_path, name, recipe):
    source = parse(name, "--recipe", recipe).__dict__.get("pretrained")
    offline = f"--pretrained none --model {source.removeprefix('timm/').split('.')[0]}" if source else ""
    flags = f"--recipe {recipe} --data synthetic --limit-train 5 --limit-eval 3 --global-batch-size 4 --epochs 1"
    assert train(name, tmp_path, flags, offline)["steps"] == 2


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


def test_plain_flags_yield_to_the_recipe_and_unknown_recipe_keys_are_reported(capsys, tmp_path):
    parser = options.Parser("mine.py", "", {"only": {"hidden_size": 7, "batch_size": 2}})
    parser.add_argument("--hidden_size", type=int, default=3)
    parser.add_argument("--vocabulary", type=type(tmp_path), default="words.txt")
    parser.flag("--workers", 4, "a flag of the script's own, by the name of one of ours", type=int)
    args = parser.resolve([])
    assert (args.hidden_size, args.given, parser.resolve(["--hidden-size=9"]).hidden_size) == (7, [], 9)
    assert {"vocabulary": "words.txt", "workers": 4}.items() <= json.loads(json.dumps(options.experiment(args))).items()
    with pytest.raises(SystemExit):
        options.Parser("mine.py", "", {"only": {"learning_rate": 1}}).resolve([])
    assert "learning_rate" in capsys.readouterr().err


def test_a_mistyped_score_is_found_at_once_and_an_idle_flag_is_named(capsys, tmp_path):
    with pytest.raises(SystemExit):
        parse("cifar100", "--best-by max:acuracy")
    assert "the scores are accuracy" in capsys.readouterr().err
    train("regression", tmp_path, "--max-steps 1 --model linear --hidden 3")
    assert "--hidden has no effect" in capsys.readouterr().err


def test_muon_needs_kernels_and_regression_scores_take_a_column(tmp_path):
    assert "has none" in refusal(train, "regression", tmp_path, "--optimizer muon")
    metrics = RegressionMetrics({"target": {"std": 1}})
    metrics.add(torch.arange(9.0)[:, None], torch.arange(9.0))
    assert metrics.scores()["r2"] == 1
