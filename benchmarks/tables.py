"""Tables: the time to prepare one against pandas.read_csv, or --recipe table against gradient boosting.

python benchmarks/tables.py
python benchmarks/tables.py "houses.csv --target price" "cars.csv --target mpg"
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from watch import ROOT, launcher

from common.data import Data, load_table
from common.tools import table

SHAPES = [(1_000_000, 20), (200, 5_000)]


def prepare(flags: list[str]) -> Data:
    with contextlib.redirect_stdout(io.StringIO()):
        return load_table(importlib.import_module("common.scripts.regression").parse_args(flags))


def preparation(rows: int, columns: int, scratch: Path) -> dict[str, Any]:
    path, times = scratch / f"{rows}.csv", []
    pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns)).round(4)).add_prefix("c").to_csv(
        path, index=False
    )
    for _ in range(3):
        path.touch()  # outdates the cache
        started = time.perf_counter()
        pd.read_csv(path)
        between = time.perf_counter()
        prepare(["--data", str(path), "--target", "c0"])
        times.append([between - started, time.perf_counter() - between])
    pandas, ours = np.median(times, axis=0)
    return {"table": f"{rows:,} × {columns:,}", "read_csv s": pandas, "ours s": ours, "ratio": f"{ours / pandas:.1f}"}


def against_boosting(source: str, output: Path) -> dict[str, Any]:
    """Both get the same random hold-out, and the same encoded features."""
    flags = ["--group-by", "none", "--data", *shlex.split(source)]
    started = time.perf_counter()
    command = [*launcher("cpu", 2), ROOT / "scripts/regression.py", *flags, "--output-dir", output]
    subprocess.run(command, check=True, capture_output=True)
    seconds, data = time.perf_counter() - started, prepare(flags)
    ours = json.loads((output / "results.json").read_text())[data.evaluation[-1].name]["r2"]
    train, scored = (
        [s.arrays[key][s.rows] for key in ("inputs", "targets")] for s in (data.train, data.evaluation[-1])
    )
    boosting = HistGradientBoostingRegressor(random_state=0).fit(*train).score(*scored)
    return {"table": Path(flags[3]).name, "ours R²": ours, "boosting R²": boosting, "whole launch": f"{seconds:.0f} s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help="each a file, then its flags")
    sources = parser.parse_args().tables
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DDP_RECIPES_CACHE"] = f"{scratch}/cache"
        rows = [against_boosting(source, Path(scratch, str(number))) for number, source in enumerate(sources)]
        print(table(rows or [preparation(*shape, Path(scratch)) for shape in SHAPES]))


if __name__ == "__main__":
    main()
