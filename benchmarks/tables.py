"""Tables: the time to prepare one against pandas.read_csv, or --recipe table against CatBoost and ridge.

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
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from common.scripts import regression
from sklearn.linear_model import RidgeCV

from common.data import Data, load_table
from common.data.tables import cells, columns, encoding
from common.errors import UserError
from common.tools import table

SEEDS = range(3)
TIE = 0.02  # in R²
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


def answered(flags: list[str], hold_out: str) -> list[str]:
    """The flags with which the table's owner would answer its stops."""
    try:
        prepare(flags)
    except UserError as stop:
        print(f"{Path(flags[1]).name}: {stop.message}")
        kind, _, column = hold_out.partition(":")
        answer = {"group": ["--group-by", column], "time": ["--order-by", column]}.get(kind, ["--group-by", "none"])
        if word := re.search(r"column (.+?): '.*' is not a number", stop.message):
            answer = ["--categorical", word[1]]
        if gaps := re.search(r"stands for a gap, pass (.+)", stop.message):
            answer = shlex.split(gaps[1])
        if shlex.join(answer) in shlex.join(flags):
            raise
        return [*answer, *answered([*flags, *answer], hold_out)]
    return []


def for_catboost(data: Data, flags: list[str]) -> tuple[pd.DataFrame, list[int]]:
    """The file's rows, with gaps and categories for it to treat as it likes, and which columns are categories."""
    args = regression.parse_args(flags)
    whole = cells.read_whole(Path(args.data), [args.target], args.encoding)
    typing = columns.Typing(whole, whole.decimal_mark(args.decimal), args.missing, [])
    parts = []
    for column in data.spec["columns"]:
        values = typing.read(column)
        if "date_format" in column:
            parts += list(encoding.features({column["name"]: values}, [column]).T)
        else:
            parts.append(np.asarray(values))
    return pd.DataFrame(dict(enumerate(parts))), [place for place, part in enumerate(parts) if part.dtype == object]


def catboost_score(data: Data, flags: list[str], seed: int) -> float:
    frame, categories = for_catboost(data, flags)
    train, scored = (
        (frame.iloc[each.names()], each.arrays["targets"][each.rows]) for each in (data.train, data.evaluation[-1])
    )
    model = CatBoostRegressor(random_seed=seed, cat_features=categories, verbose=False, allow_writing_files=False)
    return model.fit(*train).score(*scored)


def ridge_score(data: Data) -> float:
    train, scored = (
        (each.arrays["inputs"][each.rows].astype(float), each.arrays["targets"][each.rows])
        for each in (data.train, data.evaluation[-1])
    )
    return RidgeCV().fit(*train).score(*scored)


def our_score(split: str, flags: list[str], output: Path, seed: int) -> float:
    folder = output / str(seed)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        regression.main(regression.parse_args([*flags, "--seed", str(seed), "--output-dir", str(folder)]))
    return json.loads((folder / "results.json").read_text())[split]["r2"]


def over_seeds(score: Callable[[int], float]) -> tuple[float, float]:
    """The mean score, and the CPU seconds of one run without the imports."""
    started = time.process_time()
    return float(np.mean([score(seed) for seed in SEEDS])), (time.process_time() - started) / len(SEEDS)


def against_libraries(flags: list[str], hold_out: str, output: Path) -> dict[str, Any]:
    """All get the same hold-out and the same columns."""
    answers = answered(flags, hold_out)
    flags = [*flags, *answers]
    data = prepare(flags)
    split = data.evaluation[-1].name
    ours, our_seconds = over_seeds(partial(our_score, split, flags, output))
    catboost, catboost_seconds = over_seeds(partial(catboost_score, data, flags))
    return {
        "table": Path(flags[1]).name,
        "right hold-out": hold_out,
        "asked for": shlex.join(answers),
        "held out": data.summary["origins"][split].removeprefix("held out of train, "),
        "ours": ours,
        "CatBoost": catboost,
        "ridge": ridge_score(data),
        "our CPU s": f"{our_seconds:.1f}",
        "its CPU s": f"{catboost_seconds:.1f}",
    }


def verdict(rows: list[dict[str, Any]]) -> str:
    frame = pd.DataFrame(rows)
    leads = frame["ours"] - frame["CatBoost"]
    behind = frame[["CatBoost", "ridge"]].max(axis=1) - frame["ours"]
    ours, theirs = frame[["our CPU s", "its CPU s"]].astype(float).sum()
    return (
        f"Against CatBoost: {(leads > TIE).sum()} wins, {(leads.abs() <= TIE).sum()} ties, {(leads < -TIE).sum()} "
        f"losses. Over 0.05 behind the better of CatBoost and ridge: {(behind > 0.05).sum()}. "
        f"CPU seconds: ours {ours:.0f}, CatBoost {theirs:.0f}."
    )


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
    if rows:
        print(verdict(rows))


if __name__ == "__main__":
    main()
