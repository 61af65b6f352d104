"""Before weights are saved: are they finite, and does every process hold the same? No list of habits covers that."""

import torch
from torch import Tensor

from ..errors import UserError, warn_once
from ..processes.exchange import exchange
from ..steps.batchnorm import tracking_layers
from .state import TrainingState, fingerprint

KEPT = "Nothing was saved, so the last good checkpoint stands."


class OutcomeCheck:
    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.masks = {each for each in state.parameters() if not is_finite(each)}  # infinite on purpose

    def __call__(self, step: int) -> None:
        state = self.state
        names: dict[Tensor, str] = {}
        for number, module in enumerate(state.modules):
            for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
                names.setdefault(tensor, f"{name} (of the {type(module).__name__})" if number else name)
        parameters = {names.get(each, "a parameter outside the models"): each for each in state.parameters()}
        saved = {name for module in state.modules for name in module.state_dict()}
        buffers = {n: each for each, n in names.items() if n not in parameters and n.split(" (")[0] in saved}
        statistics = {names[each]: each for layer in tracking_layers(state.modules) for each in layer.buffers()}

        broken = [n for n, each in (parameters | statistics).items() if each not in self.masks and not is_finite(each)]
        everyone = exchange((broken, {name: fingerprint(each) for name, each in (parameters | buffers).items()}))
        if broken := [name for theirs, _ in everyone for name in theirs]:
            raise UserError(
                f"{broken[0]} is NaN or infinite at step {step}. {KEPT} Likely causes: a learning rate that is too "
                "high, a sample that holds NaN, or a loss that hides NaN from the log but not from the gradient."
            )
        differing = [name for name in everyone[0][1] if len({theirs.get(name) for _, theirs in everyone}) > 1]
        if differing and differing[0] in parameters:
            raise UserError(
                f"the processes hold different weights at step {step}, first in {differing[0]}. {KEPT} Likely causes: "
                "a learning rate or a decision that follows one process's own loss or score (gather it first), or "
                "weights that only some processes change, or change from their own samples or random numbers."
            )
        if differing:
            warn_once(
                f"the buffer {differing[0]} differs between the processes: each has learnt it from its own samples, "
                "and the main process's is saved. The result depends on the number of processes, and on resuming."
            )


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack([tensor.detach().amin(), tensor.detach().amax()]).isfinite().all())  # with no copy
