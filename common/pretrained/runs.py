"""--pretrained RUN: training one of our own runs further."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import options
from common.accelerator import on_main, read_card, read_weights, weights_fingerprint
from common.data import trained_on
from common.errors import UserError, a_few, warn

# What a run's model, and what it is fed, depend on. Each is the run's unless it is given.
INHERITED = "model mean std small_stem fine magnify hidden target drop categorical missing".split()


class Run(dict[str, Tensor]):
    """A run's weights."""

    classes: list[str] | None = None

    def load_into(self, model: nn.Module, spec: dict[str, Any], build: Callable[[dict[str, Any]], nn.Module]) -> None:
        """With its head if the classes are the same. Otherwise `build` shows which weights depend on them."""
        weights = dict(self)
        if spec.get("classes") != self.classes:
            lost = [name for name in self.classes or [] if name not in spec["classes"]]
            warn(f"the data has new classes, so the head starts afresh. These classes go: {a_few(lost) or 'none'}.")
            with torch.random.fork_rng([]):
                wider = build(spec | {"classes": [*spec["classes"], ""]}).state_dict()
            weights |= {name: each for name, each in model.state_dict().items() if each.shape != wider[name].shape}
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"the --pretrained run's weights do not fit the model: {str(error)[:400]}") from None


def is_of_same_task(args: Namespace) -> bool:
    folder = Path(args.pretrained).expanduser()
    return (folder / "model.json").exists() and read_card(folder)["task"] == options.context_of(args).task


def start_from(args: Namespace) -> Run:
    """Sets the run's options in `args`."""
    folder = Path(args.pretrained).expanduser()
    card, hashes = on_main(lambda: (read_card(folder), trained_on(folder, args.accept)))
    inherited = {name: card["options"][name] for name in INHERITED if name in card["options"] and name in args}
    if card["task"] == "classification":
        inherited |= {"image_size": card["spec"]["image_size"], "resize": card["spec"].get("resize", "crop")}
    options.adapt(args, inherited)
    args.starts_from_run = True
    options.context_of(args).base_run = options.BaseRun(card["spec"], hashes)
    run = Run(on_main(lambda: {name: each.clone() for name, each in read_weights(folder, best=False)[0].items()}))
    run.classes = card["spec"].get("classes")
    args.pretrained_checksum = weights_fingerprint(run)  # other weights under the same name make another run
    return run
