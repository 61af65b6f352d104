"""Run by test_release.py on a release's code: records its interface, its default folders and some small runs."""

import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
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
CUT = f"{SAVED} --bitwise --global-batch-size 5 --limit-train 11 --limit-eval 3"
SINCE_THE_SECOND = {
    "bitwise": ("cifar100", f"{CUT} --recipe fast --image-size 8 --data synthetic", None),
    "template": ("template", f"{CUT} --schedule constant", None),
}
# From the third release on, today's scripts keep the bytes too.
SINCE_THE_THIRD = {
    "bitwise": SINCE_THE_SECOND["bitwise"],
    "bitwise-grey": ("fashion_mnist", f"{CUT} --recipe fast --flip --class-balance 1 --data synthetic", None),
    "bitwise-masks": (
        "segmentation",
        f"{CUT} --global-batch-size 3 --crop 0.7 --dice 1 --data masks",
        None,
    ),
    "bitwise-table": ("regression", f"{CUT} --recipe table --score-period 1 --checkpoint-period 1", None),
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
LATER_COMMANDS = [
    ("cifar100", "--recipe speedrun --score-period 2 --best-by max:macro_f1 --workers 2"),
    ("segmentation", "--recipe accurate --bitwise --clip-grad 1"),
    ("regression", "--recipe table --missing -200"),
]


def call(name, words):
    module = importlib.import_module(f"common.scripts.{name}")
    module.main(module.parse_args(words.split()))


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


def interface(with_constants):
    """Each public module's own public names, with the arguments of its functions, classes and methods."""
    import common

    paths = [each.name for each in pkgutil.walk_packages(common.__path__, "common.") if "._" not in each.name]
    paths += getattr(sys.modules.get("common._moved"), "MOVED", [])
    found = {}
    if accelerator := getattr(common, "Accelerator", None):
        own = {name: each for name, each in vars(accelerator).items() if not name.startswith("_")}
        found = {f"common:Accelerator.{n}": arguments(each) if callable(each) else None for n, each in own.items()}
        found["common:Accelerator"] = [each for each in arguments(accelerator) if not each[0].startswith("_")]
    for path in paths:
        module = importlib.import_module(path)
        if with_constants:
            found |= {
                f"{path}:{name}": None for name in re.findall(r"(?m)^([A-Z]\w*) =", Path(module.__file__).read_text())
            }
        found |= {f"{path}:{name}": None for name in vars(module).get("__all__", [])}
        for name, value in vars(module).items():
            if name.startswith("_") or getattr(value, "__module__", None) != module.__name__:
                continue
            if inspect.isfunction(value) or (inspect.isclass(value) and "__init__" in vars(value)):
                found[f"{path}:{name}"] = arguments(value)
            if inspect.isclass(value):
                found.setdefault(f"{path}:{name}", None)
                for member, method in vars(value).items():
                    if not member.startswith("_") and (inspect.isfunction(method) or isinstance(method, property)):
                        found[f"{path}:{name}.{member}"] = arguments(method) if callable(method) else None
    return found


if __name__ == "__main__":
    import common

    assert Path(common.__file__).is_relative_to(sys.argv[1])
    first = not Path(sys.argv[1], "common/scripts/template.py").exists()
    third = Path(sys.argv[1], "common/_core").exists()
    write_data()
    runs = RUNS if first else RUNS | (SINCE_THE_THIRD if third else SINCE_THE_SECOND)
    if third:
        three_lines = [sys.executable, Path(__file__).with_name("three_lines.py")]
        subprocess.run([*three_lines, "runs/three-lines"], check=True)
        assert subprocess.run([*three_lines, "runs/three-lines-killed", "9"]).returncode == -9
        subprocess.run([sys.executable, Path(sys.argv[1], "common/scripts/template.py"), "--epochs", "1"], check=True)
    for name, (script, flags, source) in runs.items():
        with mock.patch("common.report.draw_report", return_value=b""):
            call(script, f"{flags} --output-dir runs/{name}")
        if source:
            call("predict", f"runs/{name} {source} --output predicted/{name}")
    folders = [
        (name, flags, importlib.import_module(f"common.scripts.{name}").parse_args(flags.split()).output_dir)
        for name, flags in (COMMANDS if first else COMMANDS + LATER_COMMANDS)
    ]
    Path("release.json").write_text(json.dumps({"interface": interface(not first), "folders": folders}))
