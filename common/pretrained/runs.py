"""--pretrained RUN: training one of our own runs further."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.accelerator import on_main, read_card, read_weights, weights_fingerprint
from common.data import trained_on
from common.errors import UserError

# What a run's model, and what it is fed, depend on. Each is the run's unless it is given.
INHERITED = "model mean std small_stem fine magnify hidden target drop categorical missing".split()
TASKS = {"target": "regression", "mask_threshold": "segmentation", "labels": "classification"}  # by a flag of each


class Run(dict[str, Tensor]):
    """A run's weights."""

    classes: list[str] | None = None

    def load_into(self, model: nn.Module, spec: dict[str, Any], build: Callable[[dict[str, Any]], nn.Module]) -> None:
        """With its head if the classes are the same. Otherwise `build` shows which weights depend on them."""
        weights = dict(self)
        if spec.get("classes") != self.classes:
            with torch.random.fork_rng([]):
                wider = build(spec | {"classes": [*spec["classes"], ""]}).state_dict()
            weights |= {name: each for name, each in model.state_dict().items() if each.shape != wider[name].shape}
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"the --pretrained run's weights do not fit the model: {str(error)[:400]}") from None


def is_of_same_task(args: Namespace) -> bool:
    folder = Path(args.pretrained).expanduser()
    task = next(task for flag, task in TASKS.items() if flag in args)
    return (folder / "model.json").exists() and read_card(folder)["task"] == task


def start_from(args: Namespace, is_gone: bool) -> Run | None:
    """Sets the run's options in `args`. If the source is gone, the run that is resumed has all of this already."""
    folder = args._stored if is_gone else Path(args.pretrained).expanduser()
    card, seen = on_main(lambda: (read_card(folder), trained_on(folder)))
    inherited = {name: card["options"][name] for name in INHERITED if name in card["options"] and name in args}
    if card["task"] == "classification" and not is_gone:
        inherited |= {"image_size": card["spec"]["image_size"], "resize": card["spec"].get("resize", "crop")}
    elif is_gone:
        inherited |= {name: card["options"].get(name) for name in ("image_size", "resize") if name in args}
    vars(args).update({name: value for name, value in inherited.items() if name not in args.given})
    if card["options"].get("starts_from_run") or not is_gone:
        args.starts_from_run = True
        args._seen_before = seen
        args._table_spec = card["spec"] if card["task"] == "regression" else None
    if is_gone:
        vars(args).update({name: x for name, x in card["options"].items() if name == "pretrained_checksum"})
        return None
    run = Run(on_main(lambda: {name: each.clone() for name, each in read_weights(folder, best=False)[0].items()}))
    run.classes = card["spec"].get("classes")
    args.pretrained_checksum = weights_fingerprint(run)  # other weights under the same name make another run
    return run
