"""A prepared optimizer, and clipping under fp16's loss scale."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState

from ..saving.state import parameters_of


class Optimizer(AcceleratedOptimizer):
    """Accelerate's, without its search for a package and a signature in every call, which costs a small model a
    tenth of its step. Under fp16 the scale changes only after the loop's body, so that it holds for each optimizer."""

    stepped_early = False  # in a micro-batch that is not its update's last
    before_step: Callable[[], None] | None = None  # in any micro-batch
    awaits_new_scale = False
    overflowed = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.before_step:
            self.before_step()
        if not self.gradient_state.sync_gradients:
            self.stepped_early = True
        elif self.scaler is None:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        else:
            is_unscaled(self)  # or the scaler might unscale twice
            self.overflowed = True
            with self.optimizer.register_step_post_hook(lambda *_: setattr(self, "overflowed", False)):
                self.scaler.step(self.optimizer, closure)
            self.awaits_new_scale = True

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Harmless in any micro-batch: the gradients of an update's earlier ones are kept aside."""
        if set_to_none is None:
            self.optimizer.zero_grad()
        else:
            self.optimizer.zero_grad(set_to_none)

    @property
    def step_was_skipped(self) -> bool:
        return self.overflowed


def is_unscaled(optimizer: AcceleratedOptimizer) -> bool:
    """A script may call `scaler.unscale_` itself, with the wrapper or with the optimizer inside."""
    states = optimizer.scaler._per_optimizer_states  # private: nothing else tells
    inner = id(optimizer.optimizer)
    if id(optimizer) in states:
        states[inner] = states.pop(id(optimizer))
    return inner in states and states[inner]["stage"] is not OptState.READY


def by_loss_scale(accelerator: Any, parameters: list[Tensor], optimizers: Iterable[Any]) -> list[Any]:
    """The gradients that have been unscaled and those that have not, each list with the scale that it still has."""
    parameters = [each for each in parameters if each.grad is not None and accelerator.sync_gradients]
    if not (accelerator.scaler and accelerator.scaler.is_enabled()):
        groups = [(parameters, 1)]
    else:
        unscaled = {each for optimizer in optimizers if is_unscaled(optimizer) for each in parameters_of(optimizer)}
        scale = accelerator.scaler.scale(torch.ones((), device=accelerator.device))
        groups = [([each for each in parameters if each in unscaled], 1)]
        groups += [([each for each in parameters if each not in unscaled], scale)]
    return [([each.grad for each in group], scale) for group, scale in groups if group]


def clip_norm(parameters: list[Tensor], groups: list[Any], max_norm: float, norm_type: float) -> Tensor:
    """The gradients stay scaled, since unscaling them for one optimizer spoils the others' steps."""
    norms = [nn.utils.get_total_norm(gradients, norm_type) / scale for gradients, scale in groups]
    norm = norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms, norm_type)
    nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def clip_values(groups: list[Any], limit: float) -> None:
    for gradients, scale in groups:
        for gradient in gradients:
            clipped = gradient.clamp(-limit * scale, limit * scale)
            if isinstance(scale, Tensor):  # an overflow is left for the scaler to see
                clipped = clipped.where(gradient.isfinite(), gradient)
            gradient.copy_(clipped)
