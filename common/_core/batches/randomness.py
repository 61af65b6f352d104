"""Whatever is drawn from torch, NumPy or `random` is a function of the seed and of its place in the run."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from accelerate.utils import set_seed

T = TypeVar("T")
Place = tuple[int, ...]

# Left alone, torch picks a 64-bit seed of its own in each process. This is done on import, since a script may split
# its data or build its model before it makes an accelerator. A seed of the script's own comes later, and wins.
if torch.initial_seed() >= 2**32:
    set_seed(0)


def reseed(*place: int, device: torch.device | None = None) -> None:
    seed = hash(place)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes far longer
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    np.random.seed((seed >> 32) & 0xFFFFFFFF)  # other bits than torch's: it is the same kind of generator
    random.seed(seed)


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Leaves the generators as they were."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def watching_for_draws(work: Callable[[], T]) -> tuple[T, bool]:
    """The result, and whether it drew. Seeding and drawing is far quicker than comparing the generators' states."""
    expected = first_draws()
    reseed(0)
    return work(), next_draws() != expected


def next_draws() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64, device="cpu").item(), np.random.random(), random.random()


@functools.cache
def first_draws() -> tuple[float, ...]:
    reseed(0)
    return next_draws()
