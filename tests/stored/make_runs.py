"""python make_runs.py CODE NAME: a release's own code stores a small run in its default folder, and predicts."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
from made_data import class_folders, mask_folders, noise, save, stripes

SAVED = "--epochs 3 --keep-checkpoints 9 --log-every 1"
BATCHES = f"{SAVED} --schedule cosine --global-batch-size 4 --batch-size 2"
# Name: script, flags, and what to predict. Today's recipe, hold-out or preprocessing differs for each.
RUNS = {
    "table": ("regression", f"{SAVED} --target y --drop fixed --data table.csv", "table.csv"),
    "codes": ("regression", f"{BATCHES} --target y --categorical code --data table.csv", "table.csv"),
    "photos": ("cifar100", f"{BATCHES} --recipe fast --image-size 8 --val-fraction 0.2 --data photos", "photos"),
    "rare": ("fashion_mnist", f"{BATCHES} --flip --image-size 6 --data rare", "rare"),
    "grey": ("fashion_mnist", f"{SAVED} --recipe fast --batch-size 3 --image-size 6 --data photos", "photos"),
    "deep": ("fashion_mnist", f"{BATCHES} --image-size 6 --data deep", "deep"),
    "masks": ("segmentation", f"{SAVED} --global-batch-size 4 --class-balance 0.5 --data masks", "masks/images"),
}


def call(name, words):
    module = importlib.import_module(f"common.scripts.{name}")
    module.main(module.parse_args(words.split()))


def write_data():
    class_folders(Path("photos"), each=5)
    class_folders(class_folders(Path("rare"), ["a", "b"], each=6), ["c", "d"], each=2)
    for index in range(10):
        save(Path(f"deep/{index % 2}/{index}.png"), noise(index)[..., 0].astype(np.uint16) * 250 + 7)
    mask_folders(Path("masks"), [stripes(0, 1, 255, 3, width=16 + index) for index in range(10)])
    rows = (f"{n * 0.7:.1f},{'üv'[n % 2]},{n % 3}.0,5,2020-01-{n + 1:02d},{n},{n * n}\n" for n in range(25))
    Path("table.csv").write_text("a,kind,code,fixed,day,id,y\n" + "".join(rows), encoding="cp1252")


if __name__ == "__main__":
    import common

    assert Path(common.__file__).is_relative_to(sys.argv[1])
    write_data()
    name = sys.argv[2]
    if name == "template":
        subprocess.run([sys.executable, Path(sys.argv[1], "common/scripts/template.py"), "--epochs", "2"], check=True)
    elif name == "three_lines":
        subprocess.run([sys.executable, Path(__file__).with_name("three_lines.py")], check=True)
    else:
        script, flags, source = RUNS[name]
        call(script, flags)
        (folder,) = Path("runs").iterdir()
        call("predict", f"{folder} {source} --output predicted")
