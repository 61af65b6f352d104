"""Whatever is drawn from torch, NumPy or `random` is a function of the seed and of its place in the run.

A seed key is a tuple of numbers, and its hash seeds the generators. Each random stream has a function here that gives
its key. Stored runs go on from these very numbers, so they must not change. Two streams can share a key: an epoch's
sample order, and micro-batch 3 of the batch whose number is the epoch's. One shuffles and the other is dropout's.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from .seeding import scripts_seeds, seed_unseeded_generators

T = TypeVar("T")
SeedKey = tuple[int, ...]

seed_unseeded_generators()  # on import, since a script may split its data before it makes an accelerator


def epoch_opening(seed: int, epoch: int) -> SeedKey:
    return seed, epoch + 1, 0, 2


def epoch_closing(seed: int, epoch: int) -> SeedKey:
    return seed, epoch + 1, 1, 2


def after_epochs(seed: int) -> SeedKey:
    return seed, 0, 3, 2


def after_run(seed: int) -> SeedKey:
    return seed, 0, 4, 2


def training_body(seed: int, batches_done: int, micro_batch: int) -> SeedKey:
    return seed, batches_done, micro_batch


def training_loop(seed: int, epoch: int) -> SeedKey:
    return seed, epoch + 1


def evaluation_loop(seed: int, updates: int, earlier_loops: int) -> SeedKey:
    return seed, updates, earlier_loops, 4


def seeded_evaluation_loop(*seeds: int) -> SeedKey:
    return *seeds, 0, 0, 0, 6


def evaluation_body(loop: SeedKey, batch: int, micro_batch: int) -> SeedKey:
    return *loop, batch, micro_batch, 5


def sample_order(loop: SeedKey, *after_batch: int) -> SeedKey:
    return *loop, *after_batch, 3


def sample(loop: SeedKey, batch: int, offset: int) -> SeedKey:
    return *loop, batch, offset, 1


def loader_workers(loop: SeedKey, rank: int) -> SeedKey:
    return *loop, rank, 0, 0, 7


class LastSeeding:
    """The latest seeding that is not the script's own: a key of ours, or the seeds that the run has adopted."""

    key: SeedKey | None = None
    seeds: list[Any] = scripts_seeds()


def hashed(key: SeedKey) -> int:
    """CPython 3.11's hash of a tuple (after xxHash), spelt out, since no later version promises to keep it."""
    total = 2870177450012600261
    for number in key:
        total = (total + hash(number) * 14029467366897019727) % 2**64
        total = (total << 31 | total >> 33) * 11400714785074694791 % 2**64
    total += len(key) ^ 2870177450012600261 ^ 3527539
    return (total + 2**63) % 2**64 - 2**63


def reseed(*key: int, device: torch.device | None = None) -> None:
    LastSeeding.key = key
    seed = hashed(key)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes far longer
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    np.random.seed((seed >> 32) & 0xFFFFFFFF)  # other bits than torch's: it is the same kind of generator
    random.seed(seed)


def adopt_seed() -> int:
    """The script's seed, which from now on is the run's."""
    LastSeeding.key = None
    LastSeeding.seeds = scripts_seeds()
    return torch.initial_seed()


def seeds_set_since() -> SeedKey:
    """A number for each generator that the script has seeded since we last did. It is drawn from that generator, so
    that a second evaluation after one seeding has other noise, as in plain PyTorch."""
    known = LastSeeding.seeds
    if (key := LastSeeding.key) is not None:
        with undisturbed(torch.device("cpu")):
            reseed(*key)
            known = scripts_seeds()
    torch_seed, *fresh_states = scripts_seeds()
    seeded = [now is not None and now != before for now, before in zip(fresh_states, known[1:])]
    seeded[0] |= torch_seed != known[0]
    draws: list[Callable[[], float]] = [draw_from_torch, np.random.random, random.random]
    return tuple(hash(draw()) for draw, is_seeded in zip(draws, seeded) if is_seeded)


def draw_from_torch() -> float:
    return torch.rand((), dtype=torch.float64, device="cpu").item()


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Leaves the generators as they were."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    key = LastSeeding.key
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        LastSeeding.key = key


def watching_for_draws(work: Callable[[], T], key: SeedKey) -> tuple[T, bool]:
    """The result, and whether it drew. For NumPy and `random`, drawing is far quicker than comparing states."""
    expected = first_draws()
    reseed(0)
    torch_state = torch.default_generator.manual_seed(hashed(key)).get_state()  # a data set may read this seed
    result = work()
    drew = (np.random.random(), random.random()) != expected
    return result, drew or not torch.default_generator.get_state().equal(torch_state)


@functools.cache
def first_draws() -> tuple[float, float]:
    reseed(0)
    return np.random.random(), random.random()
