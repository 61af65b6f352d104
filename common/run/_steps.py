"""Feeding a script its passes, so that each is a function of the seed, the step and its own number."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from common.data import Split
from common.errors import UserError
from common.run._bitwise import BitwiseUpdates
from common.run._passes import PassSampler
from common.run._state import TrainingState
from common.run._updates import Updates
from common.sampling import _reseed

FOREIGN_LOADER = (
    "the training loop must be `for batch, share in run.batches(loader)`, to its end, with the loader from "
    "accelerator.prepare(run.train_loader()). Any other loader shuffles, shards and pads in its own way, so the same "
    "result on any number of processes and exact resume would be lost. "
    "Give your Dataset and collate_fn to Data.from_datasets instead."
)


class Steps:
    def __init__(
        self, accelerator: Accelerator, state: TrainingState, model: nn.Module, sampler: PassSampler, split: Split
    ) -> None:
        self.accelerator, self.state, self.sampler, self.split = accelerator, state, sampler, split
        self.compiled = hasattr(model, "_orig_mod")
        self.updates = (BitwiseUpdates if sampler.bitwise else Updates)(accelerator, state, sampler.accumulation)
        sampler.batchnorm = any(isinstance(layer, _BatchNorm) for each in state.modules for layer in each.modules())
        sampler.synced_batchnorm = self.updates.synced
        if sampler.bitwise and self.updates.synced:
            raise UserError("--bitwise cannot go with SyncBatchNorm, whose batches depend on the number of processes.")

    def check(self, loader: Any) -> None:
        sampler = getattr(loader, "batch_sampler", None)
        sharded = getattr(sampler, "batch_sampler", None)
        if (sampler if self.sampler.processes == 1 else sharded) is not self.sampler:
            raise UserError(FOREIGN_LOADER)

    def passes(self, step: int, keys: np.ndarray, batches: Iterator[Any]) -> Iterator[tuple[Any, float]]:
        sampler, rank = self.sampler, self.accelerator.process_index
        passes = sampler.passes(keys)
        real = sum(each.weight > 0 for each in passes)
        share = self.updates.parts(real) / max(1, self.split.count_targets(keys))
        if self.compiled and sampler.accumulation > 1 and not sampler.bitwise:
            # Left to the backward pass, gradients would lie in a CUDA graph's memory, which the next pass reuses.
            for parameter in self.state.models[0].parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        with self._eager_if(len(keys) < min(sampler.global_batch, sampler.samples)):
            for turn, batch in enumerate(itertools.islice(batches, sampler.accumulation)):
                number = turn * sampler.processes + rank
                _reseed(sampler.seed or 0, step, number, device=self.accelerator.device)  # for dropout and the like
                self.updates.begin_pass(number, real)
                yield batch, share * passes[number].weight
                self.updates.end_pass()

    def _eager_if(self, short: bool) -> contextlib.AbstractContextManager[Any]:
        """Running an epoch's short last step eagerly saves compiling the model again.

        Not under CUDA graphs: an eager step would need its own memory, beside the graphs' pool.
        """
        graphs = self.accelerator.state.dynamo_plugin.mode in ("reduce-overhead", "max-autotune")
        eager = self.compiled and short and not (graphs and self.accelerator.device.type == "cuda")
        return torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext()
