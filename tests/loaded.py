"""Data in the working folder, as a script loads it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import parse, script

from common.data import load_images, load_segmentation, load_table

RNG = np.random.default_rng(0)


X = RNG.normal(size=400).round(3)


RUN = Path("run")


QUICK = "--recipe small-table --epochs 8 --target y --data t.csv"


def table(flags="", **columns):
    pd.DataFrame({"x": X, "y": 3 * X} | columns).to_csv("t.csv", index=False)
    return load_table(parse("regression", "--data t.csv --target y", flags))


def photos(flags=""):
    return load_images(parse("fashion_mnist", "--data photos", flags), 1, 10)


def colour_photos(flags=""):
    return load_images(parse("cifar100", "--data photos", flags), 3, 10)


def masks(flags=""):
    return load_segmentation(parse("segmentation", "--data masks", flags))


def score(data, *flags):
    script("score").main(parse("score", RUN, "--data", data, "--output scores", *flags))
    return json.loads(Path("scores/scores.json").read_text())
