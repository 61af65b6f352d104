"""Before weights are saved: are they finite, and does every process hold the same? No list of habits covers that."""

import torch
from torch import Tensor

from ..errors import UserError
from ..processes.exchange import exchange
from .state import TrainingState, fingerprint, tracking_layers

KEPT = "Nothing was saved, so the last good checkpoint stands."


class OutcomeCheck:
    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.masks = {each for each in state.parameters() if not is_finite(each)}  # infinite on purpose

    def __call__(self, step: int) -> None:
        state = self.state
        names: dict[Tensor, str] = {}
        for number, module in enumerate(state.modules):
            saved = module.state_dict()
            for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
                if name in saved:
                    names.setdefault(tensor, f"{name} (of model {number + 1})" if number else name)
        for number, parameter in enumerate(state.parameters()):
            names.setdefault(parameter, f"parameter {number}, outside the models")
        learnt = {*state.parameters(), *(each for layer in tracking_layers(state.modules) for each in layer.buffers())}

        sums = {name: fingerprint(each) for each, name in names.items()}
        checked = learnt - self.masks
        everyone = exchange(([name for each, name in names.items() if each in checked and not is_finite(each)], sums))
        differing = [each for each, name in names.items() if len({theirs.get(name) for _, theirs in everyone}) > 1]
        broken = [name for theirs, _ in everyone for name in theirs]
        if broken:
            raise UserError(
                f"{broken[0]} is NaN or infinite at step {step}. {KEPT} Likely "
                "causes: a learning rate that is too high, a sample that holds NaN, or a loss that hides NaN from the "
                "log but not from the gradient."
            )
        if differing and isinstance(differing[0], torch.nn.Parameter):
            raise UserError(
                f"the processes hold different weights at step {step}, first in {names[differing[0]]}. {KEPT} Likely "
                "causes: a learning rate or a decision that follows one process's own loss or score (gather it first), "
                "weights that one process changes, or an optimizer that rounds otherwise on unlike machines."
            )
        if differing:
            raise UserError(
                f"the buffer {names[differing[0]]} differs between the processes at step {step}, since each has learnt "
                f"it from its own samples. {KEPT} Update it from values that accelerator.gather_for_metrics gives."
            )


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack([tensor.detach().amin(), tensor.detach().amax()]).isfinite().all())  # with no copy
