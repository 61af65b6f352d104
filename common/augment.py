"""From uint8 batches to model input, with augmentation, on the device.

A sample's key fixes its random numbers, so it looks the same in whichever batch and process it lands.
"""

import functools
from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import Tensor

from common.sampling import uniform_draws

_DRAWS = 11  # for each sample


def preprocess(images: Tensor, args: Namespace, keys: Tensor | None = None) -> Tensor:
    """Turns uint8 (N, H, W, C) into channels-last floats (N, C, H, W). With `keys`, augments them."""
    images = images.permute(0, 3, 1, 2) / 255
    if keys is not None and (_moves(args) or args.jitter or args.erase):
        images = _augment(images, uniform_draws(keys, args.seed, _DRAWS), args)
    if args.mean or args.std:
        mean, std = (_per_channel(images.device, *values) for values in (args.mean or [0], args.std or [1]))
        images = (images - mean) / std
    return images.contiguous(memory_format=torch.channels_last)


def move_masks(masks: Tensor, args: Namespace, keys: Tensor) -> Tensor:
    """Moves masks (N, H, W) as `preprocess` moves their images. Ids are picked, never blended."""
    if _moves(args):
        masks = _resample(masks[:, None].float(), uniform_draws(keys, args.seed, _DRAWS), args, "nearest")[:, 0]
    return masks.long()


def flip_in_turn(images: Tensor, keys: Tensor, samples: int) -> Tensor:
    """Mirrors each image in every other epoch, so that it is seen both ways equally often (Keller Jordan, 2024)."""
    epoch = keys // samples
    index = keys % samples
    return torch.where(((epoch + index) % 2 == 1).view(-1, 1, 1, 1), images.flip(3), images)


def start_small(images: Tensor, progress: float) -> Tensor:
    """Early steps learn coarse shapes, for which 5/8 and then 3/4 of the size will do."""
    if progress >= 0.5:
        return images
    size = [round(side * (5 / 8 if progress < 0.15 else 3 / 4)) for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bilinear", antialias=True).contiguous(memory_format=torch.channels_last)


@functools.cache  # a copy to a GPU in every step would make the host wait
def _per_channel(device: torch.device, *values: float) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1)


def _augment(images: Tensor, draws: Tensor, args: Namespace) -> Tensor:
    if _moves(args):
        images = _resample(images, draws, args, "bilinear")
    signed = (2 * draws - 1)[:, :, None, None, None]
    if args.jitter:
        brightness, contrast, saturation = (1 + args.jitter * signed[:, 4:7]).unbind(1)
        grey = images.mean(1, keepdim=True)
        images = grey.lerp(images, saturation)
        images = (grey.mean((2, 3), keepdim=True).lerp(images, contrast) * brightness).clamp(0, 1)
    if args.erase:
        ys, xs = (_pixel_centres(size, images.device) for size in images.shape[2:])
        inside = ((ys[:, None] - signed[:, 7]).abs() < args.erase) & ((xs - signed[:, 8]).abs() < args.erase)
        images = images.masked_fill(inside, 0.5)
    return images


def _moves(args: Namespace) -> bool:
    return bool(args.flip or args.rotate or args.shift or args.zoom or args.crop < 1)


def _pixel_centres(size: int, device: torch.device) -> Tensor:
    return (2 * torch.arange(size, device=device) + 1) / size - 1


def _resample(planes: Tensor, draws: Tensor, args: Namespace, mode: str) -> Tensor:
    flip, zoom, down, right = (2 * draws[:, :4, None] - 1).unbind(1)
    magnification = (1 + args.zoom) ** zoom

    def positions(size: int, offset: Tensor) -> Tensor:
        kept = max(1, round(size * args.crop))
        span = kept / magnification
        room = (size - span).clamp(min=0)
        # Whole pixels, so that a plain shift or crop does not blur.
        start = (room / 2 + offset * (room / 2 + args.shift * size)).round() + (size - span).clamp(max=0) / 2
        return (2 * start + (_pixel_centres(kept, planes.device) + 1) * span) / size - 1

    ys = positions(planes.shape[2], down)
    xs = positions(planes.shape[3], right)
    if args.flip or args.rotate:
        xs = torch.where(flip < 0, xs.flip(1), xs)
    if args.rotate:
        ys = torch.where(draws[:, 9, None] < 0.5, ys.flip(1), ys)
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=-1)
    if args.rotate and xs.shape == ys.shape:  # a quarter turn would change any other shape
        grid = torch.where(draws[:, 10, None, None, None] < 0.5, grid.transpose(1, 2), grid)
    return F.grid_sample(planes, grid, mode, padding_mode="reflection", align_corners=False)
