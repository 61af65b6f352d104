"""Tables: the time to prepare one against pandas.read_csv, or --recipe table against ridge and boosting.

python benchmarks/tables.py
python benchmarks/tables.py "houses.csv --target price" "cars.csv --target mpg"
python benchmarks/tables.py FOLDER

FOLDER's index.tsv has the columns file, target, drop (as a|b) and hold-out (random, time:COLUMN or group:COLUMN).
"""

import argparse
import contextlib
import io
import json
import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common.scripts import regression
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

from common.data import Data, load_table
from common.errors import UserError
from common.tools import table

SHAPES = [(1_000_000, 20), (200, 5_000)]


def prepare(flags: list[str]) -> Data:
    with contextlib.redirect_stdout(io.StringIO()):
        return load_table(regression.parse_args(flags))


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


def against_libraries(flags: list[str], hold_out: str, output: Path) -> dict[str, Any]:
    """All get the same hold-out and the same encoded features. A stop is answered as the table's owner would."""
    row = {"table": Path(flags[1]).name, "right hold-out": hold_out, "outcome": "trained"}
    try:
        data = prepare(flags)
    except UserError as stop:
        kind, _, column = hold_out.partition(":")
        answer = {"group": ["--group-by", column], "time": ["--order-by", column]}.get(kind, ["--group-by", "none"])
        if word := re.search(r"column (.+?): '.*' is not a number", stop.message):
            answer = ["--categorical", word[1]]
        print(f"{row['table']}: {stop.message}")
        row["outcome"] = f"asked: {shlex.join(answer)}"
        flags = [*flags, *answer]
        data = prepare(flags)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        regression.main(regression.parse_args([*flags, "--output-dir", str(output)]))
    split = data.evaluation[-1]
    train, scored = ([each.arrays[key][each.rows] for key in ("inputs", "targets")] for each in (data.train, split))
    return row | {
        "held out": data.summary["origins"][split.name].removeprefix("held out of train, "),
        "ours": json.loads((output / "results.json").read_text())[split.name]["r2"],
        "ridge": Ridge().fit(train[0].astype(float), train[1]).score(*scored),
        "boosting": HistGradientBoostingRegressor(random_state=0).fit(*train).score(*scored),
    }


def tables_in(source: str) -> Iterator[tuple[list[str], str]]:
    """Each one's flags and its right hold-out."""
    if not Path(source).is_dir():
        yield ["--data", *shlex.split(source), "--group-by", "none"], "random"
        return
    for entry in pd.read_csv(Path(source, "index.tsv"), sep="\t", keep_default_na=False).to_dict("records"):
        dropped = ["--drop", *entry["drop"].split("|")] if entry["drop"] else []
        yield ["--data", str(Path(source, entry["file"])), "--target", entry["target"], *dropped], entry["hold-out"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help="each a folder with an index.tsv, or a file and its flags")
    tables = [each for source in parser.parse_args().tables for each in tables_in(source)]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DDP_RECIPES_CACHE"] = f"{scratch}/cache"
        rows = [against_libraries(*each, Path(scratch, str(number))) for number, each in enumerate(tables)]
        print(table(rows or [preparation(*shape, Path(scratch)) for shape in SHAPES]))
    if gaps := [max(row["ridge"], row["boosting"]) - row["ours"] for row in rows]:
        print(f"Over 0.05 below the better one: {sum(gap > 0.05 for gap in gaps)}. The widest gap: {max(gaps):.3f}.")


if __name__ == "__main__":
    main()
