"""Pretrained weights from the Hub or a file, with the normalisation that they were trained under."""

import contextlib
import json
import re
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from common.accelerator import on_main, weights_fingerprint
from common.data.hub import reason, within_patience
from common.errors import UserError
from common.options import context_of
from common.pretrained import runs
from common.pretrained.backbone import Backbone
from common.pretrained.head import Fit, fit_head, freeze_all_but_head, linear_head, load_head
from common.pretrained.runs import Run

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
__all__ = [
    "Fit",
    "Run",
    "fetch",
    "fit_head",
    "freeze_all_but_head",
    "linear_head",
    "load_head",
    "load_into",
    "timm_backbone",
    "timm_model",
    "with_sync_batchnorm",
]

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
RESNETS = {(2, False): "resnet18", (6, False): "resnet34", (6, True): "resnet50"}  # by third stage's depth, bottleneck

Weights = dict[str, Tensor]


def fetch(args: Namespace, timm: bool = False) -> Weights | None:
    """The weights of --pretrained. It sets the --model, --mean and --std that go with them in `args`.

    Only with `timm` may they be for another architecture than torchvision's ResNets.
    """
    if args.pretrained in (None, "", "none"):
        return None
    context = context_of(args)
    goes_on = context.stored_run and not context.stored_run.may_be_replaced
    if goes_on and on_main(lambda: is_missing_file(str(args.pretrained))):  # the run has its weights already
        return None
    if on_main(lambda: runs.is_of_same_task(args)):
        return runs.start_from(args)
    if context.models is None:
        raise UserError(f"--pretrained {args.pretrained} is no run of this script.")
    if "model" in args.given and "pretrained" not in args.given and "recipe" not in args.given:
        args.pretrained = _usual_weights(args.model)  # the recipe was chosen for the user, and the model by the user
        if not args.pretrained:
            return None
    weights, normalisation, named = on_main(lambda: _read(args.pretrained))
    args.pretrained_checksum = weights_fingerprint(weights)
    depth = len({name.split(".")[1] for name in weights if name.startswith("layer3.")})
    found = RESNETS.get((depth, "layer1.0.conv3.weight" in weights))
    # A name counts for more than the weights' shapes, which many of timm's models share with a ResNet.
    named = named or (args.model if "model" in args.given else None)
    if timm and named and named not in (*RESNETS.values(), *context.models):
        found = named
    if found is None:
        advice = " If it is another of timm's models, name it with --model." if timm else ""
        raise UserError(
            f"--pretrained {args.pretrained} is not a ResNet-18, 34 or 50 with torchvision's or timm's names.{advice}"
        )
    if "model" in args.given and args.model.split(".")[0] != found.split(".")[0]:
        raise UserError(f"--pretrained {args.pretrained} is a {found}, but --model is {args.model}. Leave --model out.")
    args.model = found
    vars(args).update({name: each for name, each in normalisation.items() if name not in args.given})
    return weights


def is_missing_file(source: str) -> bool:
    is_hub_id = (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        and not source.endswith(SUFFIXES)
        and not source.startswith("runs/")
    )
    return not (source == "none" or is_hub_id or Path(source).expanduser().exists())


def _usual_weights(model: str) -> str | None:
    import timm  # slow to import

    defaults = timm.get_pretrained_cfg(model) if timm.is_model(model) else None
    return defaults.hf_hub_id if defaults else None


def with_sync_batchnorm(model: nn.Module) -> nn.Module:
    """torch's conversion would drop the activations that timm keeps inside its BatchNorm layers."""
    if timm := sys.modules.get("timm"):
        return timm.layers.convert_sync_batchnorm(model)
    return nn.SyncBatchNorm.convert_sync_batchnorm(model)


def timm_model(name: str, classes: int, size: list[int]) -> nn.Module:
    timm = _import_timm(name)
    fixed_size = timm.get_pretrained_cfg(name.split(".")[0])
    details = {"img_size": tuple(size[::-1])} if fixed_size and fixed_size.fixed_input_size else {}
    model = timm.create_model(name.split(".")[0], num_classes=classes, **details)
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            model.eval()(torch.zeros(1, 3, *size[::-1]))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{name} cannot take {size[0]}×{size[1]} images ({error}). Raise --image-size.") from None
    return model.train()


def timm_backbone(name: str, smallest: list[int], magnify: float = 1.0) -> Backbone:
    """It gives feature maps, and has their `channels` and `strides`. It is tried on the `smallest` image size."""
    return Backbone(_import_timm(name), name, smallest, magnify)


def _import_timm(model: str) -> ModuleType:
    import timm  # slow to import

    if not timm.is_model(model):
        raise UserError(f"--model {model} is none of this script's (see --help), and is not in timm.list_models().")
    return timm


def load_into(resnet: nn.Module, weights: Weights) -> None:
    """All but the classifier. The model may also be one of timm's."""
    heads = getattr(resnet, "pretrained_cfg", {}).get("classifier") or "fc"
    heads = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    kept = {
        name: value for name, value in resnet.state_dict().items() if name.startswith(heads) or "num_batches" in name
    }
    try:
        # timm's own adapter, which also resizes a transformer's position embeddings
        if adapt := getattr(sys.modules.get(type(resnet).__module__), "checkpoint_filter_fn", None):
            weights = adapt(weights, resnet)
        resnet.load_state_dict(kept | {name: value for name, value in weights.items() if not name.startswith(heads)})
    except RuntimeError as error:
        raise UserError(f"the --pretrained weights do not fit the model: {str(error)[:400]}") from None


def _read(source: str) -> tuple[Weights, dict[str, list[float]], str | None]:
    """Also gives the architecture, where something names it."""
    path = Path(source).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.exists():
        if is_missing_file(source):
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
    on_hub = re.fullmatch(r"timm/([\w-]+)(\..+)?", source) if not Path(source).exists() else None
    return weights, _normalisation(path.parent), _architecture(path.parent) or (on_hub and on_hub[1])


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
        raise UserError(
            f"cannot get {name} from the Hub ({reason(error)}). Download its model.safetensors and config.json on "
            "another machine, and give the file: --pretrained FILE."
        ) from None


def _architecture(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return json.loads((folder / "model.json").read_bytes())["options"]["model"]
    with contextlib.suppress(OSError, ValueError, KeyError):
        return json.loads((folder / "config.json").read_bytes())["architecture"]
    return None


def _normalisation(folder: Path) -> dict[str, list[float]]:
    """From the model.json of one of our runs, or timm's config.json; otherwise ImageNet's."""
    for file, section in ("model.json", "options"), ("config.json", "pretrained_cfg"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            settings = json.loads((folder / file).read_bytes())[section]
            return {"mean": settings["mean"], "std": settings["std"]}
    return IMAGENET
