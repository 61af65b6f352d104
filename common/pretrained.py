"""Pretrained ResNet weights from the Hub or a file, with the normalisation that they were trained under."""

import contextlib
import json
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from common._system.leader import on_main
from common.data.hub import _reason, within_patience
from common.errors import UserError

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
RESNETS = {(2, False): "resnet18", (6, False): "resnet34", (6, True): "resnet50"}  # by third stage's depth, bottleneck

Weights = dict[str, Tensor]


def fetch(args: Namespace) -> Weights | None:
    """Returns the weights without their classifier, and fills in `args.model`, `args.mean` and `args.std`."""
    if args.pretrained in (None, "", "none"):
        return None
    weights, normalisation = on_main(lambda: _read(args.pretrained))
    depth = len({name.split(".")[1] for name in weights if name.startswith("layer3.")})
    found = RESNETS.get((depth, "layer1.0.conv3.weight" in weights))
    if found is None:
        raise UserError(
            f"--pretrained {args.pretrained} is not a ResNet-18, 34 or 50 with torchvision's or timm's names."
        )
    if "model" in args.given and args.model != found:
        raise UserError(f"--pretrained {args.pretrained} is a {found}, but --model is {args.model}. Leave --model out.")
    args.model = found
    for name, values in normalisation.items():
        if name not in args.given:
            setattr(args, name, values)
    return weights


def load_into(resnet: nn.Module, weights: Weights) -> None:
    own = resnet.state_dict()
    kept = {name: tensor for name, tensor in own.items() if name.startswith("fc.") or "num_batches" in name}
    try:
        resnet.load_state_dict(kept | weights)
    except RuntimeError as error:
        raise UserError(f"the --pretrained weights do not fit the model: {str(error)[:400]}") from None


def _read(source: str) -> tuple[Weights, dict[str, list[float]]]:
    path = Path(source).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or path.suffix in (".safetensors", ".pt", ".pth", ".bin"):
            raise UserError(f"--pretrained {source}: no such file.")
        path = _download(source)
    try:
        if path.suffix == ".safetensors":
            content: dict[str, Any] = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        named = {re.sub(r"^(module\.|_orig_mod\.)+", "", k): v for k, v in content.get("state_dict", content).items()}
        weights = {name: tensor.clone() for name, tensor in named.items() if not name.startswith("fc.")}
    except Exception as error:
        raise UserError(f"--pretrained {path} is not a file of plain weights ({type(error).__name__}).") from None
    return weights, _normalisation(path.parent)


def _download(name: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "model.safetensors")
    try:
        within_patience(lambda: get_hf_file_metadata(hf_hub_url(name, "model.safetensors")))
        with contextlib.suppress(OSError):  # optional: it holds the normalisation
            hf_hub_download(name, "config.json")
        return Path(hf_hub_download(name, "model.safetensors"))
    except Exception as error:
        if isinstance(cached, str):
            return Path(cached)
        raise UserError(f"cannot get {name} from the Hub ({_reason(error)}). Give a file: --pretrained FILE.") from None


def _normalisation(folder: Path) -> dict[str, list[float]]:
    """From the model.json of one of our runs, or timm's config.json; otherwise ImageNet's."""
    for file, section in ("model.json", "options"), ("config.json", "pretrained_cfg"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            settings = json.loads((folder / file).read_bytes())[section]
            return {"mean": settings["mean"], "std": settings["std"]}
    return IMAGENET
