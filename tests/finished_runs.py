"""A short run of each script, and the tools that use it."""

import csv
import json

import pytest
from helpers import parse, script

RUNS = {
    "cifar100": ("photos", "--model compact --image-size 16 --lr 0.01 --mean 0.4 --std 0.3 --batch-size 3"),
    "fashion_mnist": ("photos", "--image-size 8x6 --lr 0.1 --batch-size 3"),
    "segmentation": ("masks", "--batch-size 2 --ignore-index 255"),
    "regression": ("table", "--recipe table --target y"),
}


every_script = pytest.mark.parametrize("name", RUNS)


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def score(folder, data, output, *flags):
    script("score").main(parse("score", folder, "--data", data, "--output", output, *flags))
    return json.loads((output / "scores.json").read_text()), read(output / "samples.csv")


def export(folder, output):
    onnxruntime = pytest.importorskip("onnxruntime")
    script("export").main(parse("export", folder, "--output", output))
    return onnxruntime.InferenceSession(output)
