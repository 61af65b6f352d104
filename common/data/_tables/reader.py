"""A table's columns to model features, scaled by the training rows, the same way in training and prediction."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common.data import folders, hub
from common.data._tables import cells as tables
from common.data._tables import numbers
from common.data.cache import Writer
from common.data.splits import cut_splits
from common.errors import UserError, refuse_if_any

MOST_CATEGORIES = 100  # per column; rarer ones are encoded like those that training never saw
TOTALS = r"(?:grand |sub)?totals?:?|sum|summe|gesamt"

Column = dict[str, Any]  # name, and either categories or mean, std and has_missing
Part = tuple[str, str, pd.DataFrame]  # split, origin, text cells


def decode(writer: Writer, source: hub.Source, args: Namespace) -> None:
    if not args.target:
        raise UserError(f"say which column of {source} to predict, with --target COLUMN.")
    notes: list[str] = []
    target = tables.key(args.target)
    parts = _read_parts(source, [args.target, *args.drop, *args.categorical], writer.folder)
    names = [name for name in parts[0][2].columns if name not in map(tables.key, args.drop) or name == target]
    decimals = [numbers.decimal_mark(cells, origin, args.decimal) for _, origin, cells in parts]
    numeric = [
        name
        for name in names
        if name == target
        or (name not in map(tables.key, args.categorical) and _mostly_numbers(parts[0][2][name], decimals[0]))
    ]

    problems: list[str] = []
    typed: dict[str, list[pd.DataFrame]] = {}
    for (split, origin, cells), decimal in zip(parts, decimals):
        if absent := [name for name in names if name not in cells]:
            raise UserError(f"{origin} has no column {', '.join(absent)}.")
        if cells.iloc[-1:, 0].map(tables.key).str.fullmatch(TOTALS).any():
            problems.append(f"{origin}, line {cells.index[-1]}: a row of totals is not a sample")
        frame = typed_columns(cells[names], numeric, decimal, origin, problems)
        if unlabelled := frame[target].isna().sum():
            notes.append(f"{origin}: {unlabelled:,} rows have no {args.target} and are left out.")
        if unlabelled < len(frame):
            typed.setdefault(split, []).append(frame.reset_index(drop=True).dropna(subset=target))
    refuse_if_any(problems, "fix these cells, or name their column in --drop or --categorical:")

    frames = {split: pd.concat(pieces) for split, pieces in typed.items()}
    unlimited_evaluation = Namespace(**vars(args) | {"limit_eval": None})
    train, _ = cut_splits(
        {split: {"targets": f[target].to_numpy()} for split, f in frames.items()}, unlimited_evaluation
    )
    training_rows = frames["train"].iloc[train.rows]
    columns = [column for name in names if name != target and (column := _fit(training_rows[name], notes))]
    if not columns:
        raise UserError(" ".join([f"{source} has no column to predict {args.target} from.", *notes]))
    scale = _scale(training_rows[target])
    for split, frame in frames.items():
        for start in range(0, len(frame), tables.CHUNK_ROWS):
            rows = frame.iloc[start : start + tables.CHUNK_ROWS]
            targets = ((rows[target] - scale["mean"]) / scale["std"]).to_numpy(np.float32)
            writer.add(split, rows.index.tolist(), inputs=features(rows, columns), targets=targets)
    writer.close(
        {"columns": columns, "features": features(training_rows[:1], columns).shape[1], "target": scale}, notes
    )


def typed_columns(
    cells: pd.DataFrame, numeric: list[str], decimal: str, origin: str, problems: list[str]
) -> pd.DataFrame:
    """Numbers as floats and categories as keys, with NaN and "" for gaps. Stray words go to `problems`."""
    columns = {}
    for name, column in cells.items():
        missing = numbers.is_missing(column)
        if name in numeric:
            columns[name] = numbers.parse(column, decimal)
            stray = column[np.isnan(columns[name]) & ~missing]
            unit = "line" if cells.attrs["delimiter"] else "row"
            problems += [
                f"{origin}, {unit} {line}, column {name}: '{cell}' is not a number" for line, cell in stray.items()
            ]
        else:
            columns[name] = column.map(tables.key).where(~missing, "")
    return pd.DataFrame(columns, index=cells.index)


def features(frame: pd.DataFrame, columns: list[Column]) -> np.ndarray:
    """A gap in a number becomes the mean, and is flagged. A category never seen in training is all zeros."""
    blocks = []
    for column in columns:
        values = frame[column["name"]]
        if "categories" in column:
            blocks.append(
                pd.Index(column["categories"]).get_indexer(values)[:, None] == np.arange(len(column["categories"]))
            )
        else:
            blocks.append(((values - column["mean"]) / column["std"]).fillna(0).to_numpy()[:, None])
            if column["has_missing"]:
                blocks.append(values.isna().to_numpy()[:, None])
    return np.hstack(blocks, dtype=np.float32)


def _mostly_numbers(cells: pd.Series, decimal: str) -> bool:
    filled = cells[~numbers.is_missing(cells)]
    return 2 * numbers.plain_numbers(filled, decimal).notna().sum() >= len(filled)


def _scale(values: pd.Series) -> Column:
    deviation = float(values.std(ddof=0)) if values.nunique() > 1 else 1.0
    return {"name": values.name, "mean": float(values.mean()), "std": deviation}


def _fit(values: pd.Series, notes: list[str]) -> Column | None:
    if values.dtype.kind == "f":
        if values.notna().any():
            return _scale(values) | {"has_missing": bool(values.isna().any())}
        notes.append(f"the column {values.name} is empty, so it is left out.")
        return None
    counts = values[values != ""].value_counts()
    if len(counts) > max(10, counts.sum() / 2):
        notes.append(f"the column {values.name} is left out: with {len(counts):,} different texts it looks like an id.")
        return None
    if len(counts) > MOST_CATEGORIES:
        notes.append(
            f"the column {values.name} has {len(counts):,} categories; the commonest {MOST_CATEGORIES} are used."
        )
    commonest = sorted(counts.items(), key=lambda entry: (-entry[1], entry[0]))[:MOST_CATEGORIES]
    return {"name": values.name, "categories": sorted(category for category, _ in commonest)}


def _read_parts(source: hub.Source, wanted: list[str], scratch: Path) -> list[Part]:
    """The training split comes first."""
    parts = []
    if isinstance(source, hub.HubDataset):
        with hub.open_splits(source, scratch) as splits:
            for split, rows in sorted(splits.items(), key=lambda item: item[0] != "train"):
                origin = f"{source} ({split})"
                parts.append((split, origin, tables.by_key(tables.from_arrow(rows.data.table, origin, wanted))))
        return parts
    files = list(folders.walk(source, {".csv", ".tsv", ".parquet"} if source.is_dir() else None))
    for split, paths in folders.files_by_split(source, files).items():
        for path in paths:
            if not (chunks := list(tables.read_chunks(path, wanted))):
                raise UserError(f"{path} has a header and no rows.")
            parts.append((split, str(path), tables.by_key(pd.concat(chunks))))
    if not parts:
        raise UserError(f"{source} holds no CSV, TSV or Parquet file.")
    return parts
