"""python make_runs.py CODE NAME: a release's own code stores a small run in its default folder, and predicts.

It also leaves `unfinished`, a copy of that folder as a kill after the first checkpoint would have left it.
"""

import importlib
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from made_data import class_folders, mask_folders, noise, save, stripes
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

SAVED = "--epochs 3 --checkpoint-period 1 --keep-checkpoints 9 --log-every 1"
BATCHES = f"{SAVED} --schedule cosine --global-batch-size 4 --batch-size 2"
# Name: script, flags, and what to predict. Today's recipe, hold-out or preprocessing differs for each.
EARLY_RUNS = {
    "table": ("regression", f"{SAVED} --target y --drop fixed --data table.csv", "table.csv"),
    "codes": ("regression", f"{BATCHES} --target y --categorical code --data table.csv", "table.csv"),
    "photos": ("cifar100", f"{BATCHES} --recipe fast --image-size 8 --val-fraction 0.2 --data photos", "photos"),
    "rare": ("fashion_mnist", f"{BATCHES} --flip --image-size 6 --data rare", "rare"),
    "grey": ("fashion_mnist", f"{SAVED} --recipe fast --batch-size 3 --image-size 6 --data photos", "photos"),
    "deep": ("fashion_mnist", f"{BATCHES} --image-size 6 --data deep", "deep"),
    "masks": ("segmentation", f"{SAVED} --global-batch-size 4 --class-balance 0.5 --data masks", "masks/images"),
}
# What format 4 was the first to decide: a trend, a log scale, the latest rows, neighbours by name.
LATER_RUNS = {
    "trend": ("regression", "--checkpoint-period 30 --target y --data trend.csv", "trend.csv"),
    "skewed": ("regression", f"{BATCHES} --target y --data skewed.csv", "skewed.csv"),
    "limited": ("regression", f"{BATCHES} --target y --limit-train 20 --limit-eval 3 --data trend.csv", "trend.csv"),
    "frames": ("cifar100", f"{BATCHES} --recipe fast --image-size 8 --data frames", "frames"),
    "stretched": ("fashion_mnist", f"{BATCHES} --image-size 6 --limit-eval 3 --data frames", "frames"),
    "fold": ("segmentation", f"{BATCHES} --recipe reference --fold 2/3 --data masks", "masks/images"),
}
# Formats 2 and 3 took Cat for cat, and format 2 took NA for no label.
LABELLED = {"labelled": ("fashion_mnist", f"{BATCHES} --image-size 6 --data frames --labels labels.csv", "frames")}
# Each script as format 5 ran it, a forecast on a line, and a head that is fitted to frozen features.
TRANSFER = "--checkpoint-every-steps 1 --pretrained source --image-size 32 --data photos"
FORMAT_5_RUNS = {name: LATER_RUNS[name] for name in ("skewed", "frames", "stretched", "fold")} | {
    "forecast": LATER_RUNS["trend"],
    "head": ("cifar100", f"{SAVED} {TRANSFER} --head only", "photos"),
    "head-first": ("cifar100", f"{SAVED} {TRANSFER}", "photos"),
}
RUNS = EARLY_RUNS | LATER_RUNS | LABELLED | FORMAT_5_RUNS


def call(name, words):
    module = importlib.import_module(f"common.scripts.{name}")
    module.main(module.parse_args(words.split()))


def write_data():
    class_folders(Path("photos"), each=5)
    class_folders(class_folders(Path("rare"), ["a", "b"], each=6), ["c", "d"], each=2)
    for index in range(10):
        save(Path(f"deep/{index % 2}/{index}.png"), noise(index)[..., 0].astype(np.uint16) * 250 + 7)
    for index in range(24):
        save(Path(f"frames/{index % 2}/clip{index // 6}_{index}.png"), noise(index, width=24))
    rows = (f"clip{n // 6}_{n}.png,{['cat', 'dog', 'Cat', 'NA'][n % 4]}\n" for n in range(24))
    Path("labels.csv").write_text("file,label\n" + "".join(rows))
    mask_folders(Path("masks"), [stripes(0, 1, 255, 3, width=16 + index) for index in range(10)])
    rows = (f"{n * 0.7:.1f},{'üv'[n % 2]},{n % 3}.0,5,2020-01-{n + 1:02d},{n},{n * n}\n" for n in range(25))
    Path("table.csv").write_text("a,kind,code,fixed,day,id,y\n" + "".join(rows), encoding="cp1252")
    amounts = np.random.default_rng(0).normal(size=60)
    rows = (f"{np.datetime64('2020-01-01') + n},{x:.3f},{n + x:.3f}\n" for n, x in enumerate(amounts))
    Path("trend.csv").write_text("day,a,y\n" + "".join(rows))
    Path("skewed.csv").write_text("a,y\n" + "".join(f"{x:.3f},{np.exp(1.5 * x):.4f}\n" for x in amounts))


def write_backbone():
    import timm

    torch.manual_seed(0)
    Path("source").mkdir()
    save_file(timm.create_model("test_convnext").state_dict(), "source/model.safetensors")
    Path("source/config.json").write_text('{"architecture": "test_convnext"}')


def copy_once_saved(*_):
    saved = next(Path("runs").glob("*/checkpoints/step-*"), None)
    if saved and not Path("unfinished").exists():
        shutil.copytree(saved.parents[1], "unfinished", ignore=shutil.ignore_patterns(".partial*"))


if __name__ == "__main__":
    import common

    code, name = sys.argv[1:]
    assert Path(common.__file__).is_relative_to(code)
    write_data()
    register_optimizer_step_pre_hook(copy_once_saved)
    if name in RUNS:
        script, flags, source = RUNS[name]
        if "--pretrained" in flags:
            write_backbone()
        call(script, flags)
        (folder,) = Path("runs").iterdir()
        call("predict", f"{folder} {source} --output predicted")
    else:
        ports = {"template": [f"{code}/common/scripts/template.py", "--epochs", "2"]}
        sys.argv = ports.get(name, [str(Path(__file__).with_name(f"{name}.py"))])
        del sys.modules["made_data"]  # or it would count as a part of the port's code
        runpy.run_path(sys.argv[0], run_name="__main__")
