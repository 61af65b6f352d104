"""Run by test_release.py on the released code: records its interface, its default folders and some small runs."""

import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import numpy as np
from helpers import parse, predict, train
from made_data import class_folders, mask_folders, noise, save, stripes

SAVED = "--epochs 3 --keep-checkpoints 9 --log-every 1 --schedule cosine --global-batch-size 4 --batch-size 2"
# Name: script, flags, and what to predict. Today's reading of `rare`, `deep` and `codes` differs.
RUNS = {
    "photos": ("cifar100", f"{SAVED} --recipe fast --image-size 8 --val-fraction 0.2 --data photos", "photos"),
    "rare": ("fashion_mnist", f"{SAVED} --flip --image-size 6 --data rare", "rare"),
    "grey": ("fashion_mnist", f"{SAVED} --flip --image-size 6 --data photos", "photos"),
    "deep": ("fashion_mnist", f"{SAVED} --image-size 6 --data deep", "deep"),
    "masks": ("segmentation", f"{SAVED} --class-balance 0.5 --data masks", "masks/images"),
    "table": ("regression", f"{SAVED} --target y --drop fixed --data table.csv", "table.csv"),
    "codes": ("regression", f"{SAVED} --target y --categorical code --data table.csv", "table.csv"),
}
COMMANDS = [
    (name, flags)
    for name in ("cifar100", "fashion_mnist", "segmentation", "regression")
    for flags in ("", "--lr 0.5 --epochs 2 --seed 3", "--data synthetic --schedule cosine --batch_size 7")
] + [
    *(("cifar100", f"--recipe {recipe}") for recipe in ("fast", "finetune", "accurate")),
    ("fashion_mnist", "--recipe fast"),
    ("segmentation", "--recipe fast --ignore-index 11"),
    ("regression", "--recipe small-table --data table.csv --target y --drop a b"),
]


def write_data():
    class_folders(Path("photos"), each=5)
    class_folders(class_folders(Path("rare"), ["a", "b"], each=6), ["c", "d"], each=2)
    for index in range(10):
        save(Path(f"deep/{index % 2}/{index}.png"), noise(index)[..., 0].astype(np.uint16) * 250 + 7)
    mask_folders(Path("masks"), [stripes(0, 1, 255, 3, width=16 + index) for index in range(10)])
    rows = (f"{n * 0.7:.1f},{'uv'[n % 2]},{n % 3}.0,5,2020-01-{n + 1:02d},{n * n}\n" for n in range(15))
    Path("table.csv").write_text("a,kind,code,fixed,day,y\n" + "".join(rows))


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, each.default is not each.empty] for each in parameters]


def interface():
    """Each module's own public names, with the arguments of its functions, classes and methods."""
    import common

    found = {}
    for module in pkgutil.walk_packages(common.__path__, "common."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if name.startswith("_") or getattr(value, "__module__", None) != module.name:
                continue
            if inspect.isfunction(value) or (inspect.isclass(value) and "__init__" in vars(value)):
                found[f"{module.name}:{name}"] = arguments(value)
            if inspect.isclass(value):
                found.setdefault(f"{module.name}:{name}", None)
                for member, method in vars(value).items():
                    if not member.startswith("_") and (inspect.isfunction(method) or isinstance(method, property)):
                        found[f"{module.name}:{name}.{member}"] = arguments(method) if callable(method) else None
    return found


if __name__ == "__main__":
    import common

    assert Path(common.__file__).is_relative_to(sys.argv[1])
    write_data()
    for name, (script, flags, source) in RUNS.items():
        train(script, Path("runs", name), flags)
        predict(Path("runs", name), Path(source), Path("predicted", name))
    folders = [parse(name, flags).output_dir for name, flags in COMMANDS]
    Path("release.json").write_text(json.dumps({"interface": interface(), "folders": folders}))
