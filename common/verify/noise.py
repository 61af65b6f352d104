"""Sets aside what follows the micro-batches by its nature, so that a split batch can be compared with a whole one."""

import random
import re
import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share
from torch.utils._python_dispatch import TorchDispatchMode  # documented, despite its name

DRAW = re.compile(r"(rand|randn|randint|normal|uniform|bernoulli|multinomial|exponential|random)(_like|_)?\.")


def silence(layers: list[nn.Module]) -> None:
    """Dropout is off, and BatchNorm normalises each sample by itself."""
    for layer in layers:
        for name, value in vars(layer).items():
            if isinstance(value, float) and ("drop" in name or name == "p" and "Drop" in type(layer).__name__):
                setattr(layer, name, 0.0)
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(lambda each, _: setattr(each, "training", False))
    nn.functional.dropout = lambda input, *_, **__: input  # type: ignore[assignment]
    nn.functional.batch_norm = by_sample  # type: ignore[assignment]


def by_sample(input: Tensor, _: Any, __: Any, weight: Any = None, bias: Any = None, *more: Any, **named: Any) -> Tensor:
    return torch.group_norm(input.contiguous(), 1, weight, bias)


class SameNoise(TorchDispatchMode):
    """Within a micro-batch, every row of a draw gets the same numbers, whichever rows the micro-batch has."""

    def __init__(self) -> None:
        super().__init__()
        self.samples = 0  # in the current micro-batch
        self.draws = 0

    def begin(self, samples: int) -> None:
        self.samples = samples
        self.draws = 0
        np.random.seed(0)
        random.seed(0)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not (self.samples and isinstance(result, Tensor)):
            return result
        if not DRAW.match(function.__name__) or (kwargs or {}).get("generator") or is_loading():
            return result
        self.draws += 1

        def draw(row: int) -> Tensor:
            torch.default_generator.manual_seed(self.draws)
            return function(*(one_row(each, result, row) for each in args), **kwargs or {})

        has_chances = function.__name__.startswith(("bernoulli", "multinomial", "normal.")) and result.ndim > 0
        return result.copy_(torch.cat(list(map(draw, range(len(result))))) if has_chances else draw(0))


def one_row(argument: Any, result: Tensor, row: int) -> Any:
    if result.ndim and isinstance(argument, Tensor) and argument.shape[:1] == result.shape[:1]:
        return argument[row : row + 1].clone()
    return [1, *argument[1:]] if result.ndim and isinstance(argument, list) else argument


def is_loading() -> bool:
    """Samplers and data sets are seeded by the run."""
    return any(frame.f_code.co_filename.endswith("batches/loader.py") for frame, _ in traceback.walk_stack(None))
