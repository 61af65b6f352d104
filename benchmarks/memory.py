"""Preparation time and peak private memory for image folders of 1× and 10× CIFAR-100's size."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from watch import ROOT, launcher, watch

from common.tools import table

CLASSES, IMAGES_PER_CLASS = 100, 600
ORIGINALS = 100  # in a class. Equal images stay on one side of the hold-out, so it needs several.
SHORT_RUN = "--recipe reference --model compact --batch-size 16 --max-steps 20 --limit-eval 32"


def grow_folder(root: Path, scale: int) -> None:
    """Links to a few generated 32×32 PNGs per class: each is still opened and decoded, and they take no room."""
    for label in range(CLASSES):
        (folder := root / f"class-{label}").mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(label)
        for index in range(len(os.listdir(folder)), scale * IMAGES_PER_CLASS):
            if index < ORIGINALS:
                Image.fromarray(rng.integers(0, 64, (32, 32, 3), dtype=np.uint8)).save(folder / f"{index}.png")
            else:
                (folder / f"{index}.png").hardlink_to(folder / f"{index % ORIGINALS}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DDP_RECIPES_CACHE"] = f"{scratch}/cache"
        for scale in (1, 10):
            grow_folder(photos := Path(scratch, "photos"), scale)
            for cache in ("empty", "filled"):
                command = [*launcher("cpu", args.processes), ROOT / "scripts/cifar100.py", "--data", photos]
                command += [*SHORT_RUN.split(), "--output-dir", f"{scratch}/{scale}-{cache}"]
                seconds, memory = watch(command, lambda text: "global batch" in text)
                row = {
                    "images": scale * CLASSES * IMAGES_PER_CLASS,
                    "cache": cache,
                    "until training": f"{seconds:.0f} s",
                }
                rows.append(row | {"peak private MB by process": ", ".join(f"{peak:.0f}" for peak in memory)})
    print(table(rows))


if __name__ == "__main__":
    main()
