"""Write a run's model as one ONNX file, with its normalisation and class names inside.

python scripts/export.py runs/pets --output pets.onnx
"""

import argparse
import gc
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("run_dir", type=Path, help="a training run's output folder")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.onnx", help="the file to write")
    parser.add_argument("--best", action="store_true", help="use the best weights by validation score, not the last")
    parser.add_argument("--allow-changed-model", action="store_true", help="go on although the model was edited")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is no earlier export")
    args = parser.parse_args(argv)
    if args.output.suffix.lower() != ".onnx":
        parser.error("--output must end in .onnx")
    return args


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports
    gc.set_threshold(200_000)  # the exporter's imports are most of the time, and leave little to collect

import importlib.util
import json
import logging
import warnings

import torch
from torch import Tensor, nn

from common.augment import preprocess
from common.errors import UserError
from common.small_maps import MatmulConv2d
from common.tools import TrainedModel, refuse_foreign, write_output

NEEDED = ("onnx", "onnxscript", "onnxruntime")
TOLERANCE = 1e-3  # of the outputs' size


class Standalone(nn.Module):
    """From pixels to logits, or from encoded features to the target in its own units."""

    def __init__(self, network: nn.Module, args: Namespace, spec: dict[str, Any]) -> None:
        super().__init__()
        self.network = network
        self.args = args
        self.target = spec.get("target")

    def forward(self, input: Tensor) -> Tensor:
        if self.target:
            return self.network(input) * self.target["std"] + self.target["mean"]
        return self.network(preprocess(input, self.args))


def examples(spec: dict[str, Any], count: int) -> Tensor:
    generator = torch.Generator().manual_seed(count)
    if "columns" in spec:
        return torch.randn(count, spec["features"], generator=generator)
    shape = count, *spec["image_size"][::-1], spec["channels"]
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8)


def describe(spec: dict[str, Any]) -> dict[str, str]:
    """Two sentences, and each entry of `spec` as JSON."""
    if "columns" in spec:
        takes = (
            f"float32 (N, {spec['features']}), following 'columns'. A number is (value - mean) / std, or 0 if it is "
            "missing, 'constant' or outside 'wild_beyond'. A date is such a number in days since 1970, then "
            "its place from -1 to 1 in the year, week and day, each times its 'cycles' entry. With "
            "'has_missing', a 1 for a gap or a 0 follows. Lower-cased text is one-hot over its 'categories'. Where "
            "these have 'effects', it is one number instead: its effect, or 0 if it has none."
        )
        gives = f"float32 (N, 1): {spec['target']['name']}, in its own units."
    else:
        width, height = spec["image_size"]
        masks = "mask_ids" in spec
        fitted = "stretched" if masks or spec.get("resize") == "stretch" else "cut at the centre and resized"
        takes = (
            f"uint8 (N, {height}, {width}, {spec['channels']}): upright {'RGB' if spec['channels'] == 3 else 'grey'}"
        )
        takes += f" images, {fitted} (bicubic)."
        if "pixel_range" in spec:
            takes += " 0 and 255 stand for 'pixel_range'."
        sides = f", {height}, {width}" if masks else ""
        gives = f"float32 logits (N, {len(spec['classes'])}{sides}), in the order of 'classes'."
    return {"input": takes, "output": gives} | {key: json.dumps(v, ensure_ascii=False) for key, v in spec.items()}


def convert(module: nn.Module, spec: dict[str, Any]) -> bytes:
    for layer in module.modules():
        if isinstance(layer, MatmulConv2d):  # runtimes do better with plain convolutions
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        names: dict[str, Any] = {"input_names": ["input"], "output_names": ["output"]}
        program: Any = torch.onnx.export(
            module, (examples(spec, 2),), dynamic_shapes=[{0: "N"}], verbose=False, **names
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(describe(spec))
    return program.model_proto.SerializeToString()


@torch.no_grad()
def main(args: Namespace) -> None:
    if not all(map(importlib.util.find_spec, NEEDED)):
        raise UserError(f"exporting needs more packages. Run: pip install {' '.join(NEEDED)}")
    import onnxruntime

    refuse_foreign([args.output], args.overwrite)
    model = TrainedModel(args.run_dir, Path(__file__).parent, args.best, args.allow_changed_model, torch.device("cpu"))
    print(model.which_weights)
    module = Standalone(model.network, model.args, model.spec).eval()
    checks = [(inputs, module(inputs)) for inputs in (examples(model.spec, 1), examples(model.spec, 5))]
    content = convert(module, model.spec)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    gaps = [(torch.tensor(session.run(None, {"input": x.numpy()})[0]) - y).abs().max() for x, y in checks]
    outputs = checks[-1][1]
    gap = torch.stack(gaps).max().item()
    size = model.spec["target"]["std"] if model.task == "regression" else outputs.abs().max().item()
    if not gap <= TOLERANCE * size + 1e-6 * outputs.abs().max():
        raise UserError(f"ONNX Runtime's outputs differ from PyTorch's by {gap:.3g}, so nothing was written.")
    write_output(args.output, content)
    print(
        f"Wrote {args.output}. ONNX Runtime agrees with PyTorch to {gap:.1e}.\ninput: {describe(model.spec)['input']}"
    )


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
    gc.freeze()  # or the exit would search them all once more
