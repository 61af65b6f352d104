"""Whether the script has seeded torch, NumPy or `random`. None of them says so, but their states do."""

import random
from typing import Any

import numpy as np
import torch

WORDS = 624  # in the state of a Mersenne Twister, which all three are
TOP_BIT = 2**31  # the first word of a state that was made from a list of numbers, until the first draw

our_notes: list[Any] = []  # torch's, of the seed that it got from us


def seed_unseeded_generators() -> None:
    """Left alone, each process would have a seed of its own from the system."""
    # Private: torch.manual_seed leaves a note for CUDA. A seed from the system has 64 bits.
    if torch.initial_seed() >= 2**32 and not any(torch.cuda._lazy_seed_tracker.get_calls()):
        torch.manual_seed(0)
        our_notes.extend(seeding_notes())
        random.seed(0)  # its own state does not tell
    if numpy_words()[0] == TOP_BIT and numpy_words()[-1] != WORDS:
        np.random.seed(0)


def seeding_notes() -> list[Any]:
    """Private: torch.manual_seed leaves one for each kind of GPU that is not in use, and none uses both of these."""
    return [*torch.cuda._lazy_seed_tracker.get_calls(), *torch.xpu._lazy_seed_tracker.get_calls()]


def has_script_seeded_torch() -> bool:
    return our_notes != seeding_notes()


def scripts_seeds() -> list[Any]:
    """torch's seed. Then each generator's state if nothing was drawn from it since it was seeded, or else None."""
    seed = torch.initial_seed()
    torch_is_fresh = torch.get_rng_state().equal(torch.Generator().manual_seed(seed).get_state())
    of_numpy = numpy_words()
    numpy_is_fresh = of_numpy[-1] == WORDS and of_numpy[1] == (1812433253 * mixed(of_numpy[0]) + 1) % 2**32
    of_python = random.getstate()[1]
    return [
        seed,
        seed if torch_is_fresh else None,
        of_numpy if numpy_is_fresh else None,
        of_python if of_python[0] == TOP_BIT else None,
    ]


def numpy_words() -> tuple[int, ...]:
    """As `random` gives its own: the words, and then how many of them are used up."""
    state: Any = np.random.get_state()
    return *state[1].tolist(), state[2]


def mixed(word: int) -> int:
    return word ^ (word >> 30)
