"""A prepared optimizer."""

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer


class Optimizer(AcceleratedOptimizer):
    """Accelerate's, without its search for a package and a signature in every call, which costs a small model a
    tenth of its step. Under fp16 the scale changes only after the loop's body, so that it holds for each optimizer."""

    stepped_early = False  # in a pass that does not close its update
    awaits_new_scale = False
    overflowed = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            self.stepped_early = True
        elif self.scaler is None:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        else:
            self.overflowed = True
            with self.optimizer.register_step_post_hook(lambda *_: setattr(self, "overflowed", False)):
                self.scaler.step(self.optimizer, closure)
            self.awaits_new_scale = True

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Harmless in any pass: the gradients of an update's earlier passes are kept aside."""
        self.optimizer.zero_grad() if set_to_none is None else self.optimizer.zero_grad(set_to_none)

    @property
    def step_was_skipped(self) -> bool:
        return self.overflowed
