"""Runs that several files of tests share."""

import pytest
from finished_runs import RUNS
from helpers import train
from made_data import class_folders, mask_folders, stripes


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    (root / "table").mkdir()
    for split, size in ("train", 6), ("val", 3), ("test", 5):
        class_folders(root / "photos" / split, ["=ant", "bee", "cat"], size)
        mask_folders(root / "masks" / split, [stripes(0, 1 + n % 2, 255, width=16 + n) for n in range(size)])
        rows = (f"{n % size},{'uv'[n % 2]},{500 + n * size}\n" for n in range(9 * size))
        (root / "table" / f"{split}.csv").write_text("a,kind,y\n" + "".join(rows))
    for name, (data, flags) in RUNS.items():
        train(name, root / name, flags, "--epochs 5 --keep-checkpoints 9 --checkpoint-period 1 --data", root / data)
    return root
