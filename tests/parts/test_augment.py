"""Keyed random numbers, and augmentation."""

from argparse import Namespace

import torch
from helpers import parse

from common.augment import move_masks, preprocess
from common.sampling import uniform_draws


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


def test_rotate_gives_all_eight_views_and_moves_masks_alike():
    args = Namespace(**vars(parse("segmentation", "--rotate")))
    mask, keys = torch.arange(16).view(4, 4), torch.arange(100)
    moved = move_masks(mask.expand(100, 4, 4), args, keys)
    images = preprocess(mask.byte().view(1, 4, 4, 1).expand(100, 4, 4, 1), args, keys)
    views = {str(each.rot90(turns).tolist()) for each in (mask, mask.T) for turns in range(4)}
    assert {str(each.tolist()) for each in moved} == views and (255 * images[:, 0]).round().equal(moved.float())
