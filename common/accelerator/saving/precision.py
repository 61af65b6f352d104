"""Scoring a model as its saved weights will score."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..processes.group import copy_from_main


@contextlib.contextmanager
def as_saved(modules: Sequence[nn.Module]) -> Iterator[None]:
    """In evaluation mode, with the main process's buffers, and without autocast, which saved weights won't have."""
    with contextlib.ExitStack() as undo, torch.no_grad(), full_float32():
        for module in modules:
            for layer in module.modules():
                undo.callback(setattr, layer, "training", layer.training)
            for buffer in module.buffers():
                copy_from_main(buffer)
            module.eval()
            if hasattr(module, "_original_forward"):  # private: Accelerate's own way back cannot be undone
                undo.callback(setattr, module, "forward", module.forward)
                module.forward = module._original_forward  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """torch has an older and a newer set of switches, and reading the older raises unless they agree."""
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [each.fp32_precision for each in operations]
    of_gpu, of_cpu, of_convolutions, _ = before
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for each in operations:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        if of_gpu == "tf32":
            torch.set_float32_matmul_precision("medium" if of_cpu == "bf16" else "high")
        backends.cudnn.allow_tf32 = of_convolutions == "tf32"
        for each, precision in zip(operations, before):
            each.fp32_precision = precision
