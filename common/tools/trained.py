"""A run's weights, in the model that its script builds."""

import runpy
from argparse import Namespace
from pathlib import Path

import torch
from torch import Tensor

from common.accelerator import check_model, read_card, read_weights
from common.augment import preprocess
from common.errors import UserError


class TrainedModel:
    """The script of the run's name must lie in `scripts`. Nothing is run from the run's folder."""

    def __init__(
        self, run_dir: Path, scripts: Path, best: bool, allow_changed_model: bool, device: torch.device
    ) -> None:
        self.card = read_card(run_dir)
        self.device = device
        if not self.card["task"]:
            raise UserError(f"this run has data of its own, so load {run_dir / 'model.safetensors'} in your code.")
        self.task = self.card["task"]
        self.spec = self.card.get("spec", {})
        name = self.card["options"].get("script")
        if not (file := next((each.absolute() for each in scripts.glob("*.py") if each.stem == name), None)):
            raise UserError(f"{run_dir} was trained by {name}.py, which must lie beside this script.")
        script = runpy.run_path(str(file), run_name=name)
        try:
            self.args = Namespace(**vars(script["parse_args"]([])) | self.card["options"])
            self.network = script["build_model"](self.args, self.spec).to(device).eval()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{run_dir / 'model.json'} is damaged: {name}.py builds no model from it ({error!r})."
            ) from None
        check_model(self.card, self.network, file, run_dir, allow_changed_model)
        weights, self.which_weights = read_weights(run_dir, best)
        try:
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"the weights in {run_dir} are another model's: {str(error)[:400]}") from None

    def logits(self, pixels: Tensor) -> Tensor:
        return self.network(preprocess(pixels.to(self.device), self.args))
