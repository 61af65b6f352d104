"""A table, or a folder of them, into the cache, scaled by the training rows."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from common.accelerator import Progress
from common.data import folders, hub
from common.data.cache import Writer
from common.data.read_options import ReadOptions
from common.data.splits import cut_splits
from common.data.tables import cells, columns
from common.data.tables.columns import Column, Values, features
from common.errors import UserError, a_few, refuse_if_any

TOTALS = r"(?:grand |sub)?totals?:?|sum|summe|gesamt"
MOST_NOTES = 8

Typed = dict[str, Values]  # by column; "" holds each row's number in its file


def decode(writer: Writer, source: hub.Source, options: ReadOptions) -> None:
    if not options.target:
        raise UserError(f"say which column of {source} to predict, with --target COLUMN.")
    target = cells.key(options.target)
    spec = options.model_spec
    problems: list[str] = []
    notes: list[str] = []
    parts = [
        (split, columns.Typing(table, table.decimal_mark(options.decimal), options.missing or [], problems))
        for split, table in read_parts(source, options, writer)
    ]
    if not parts:
        raise UserError(f"{source} holds no CSV, TSV or Parquet file with the column {options.target}.")
    kinds = spec["columns"] if spec else column_kinds(parts, options, notes)
    splits = typed_splits(parts, [*kinds, {"name": target}], writer)
    refuse_if_any(problems, "fix these cells, or name them in --missing, or their column in --drop or --categorical:")
    if spec is None:
        unlimited = replace(options, limit_eval=None)
        rows = cut_splits({split: {"targets": typed[target]} for split, typed in splits.items()}, unlimited)[0].rows
        spec = fit_spec(splits["train"], rows, kinds, target, not options.strict, notes)
        writer.skipped += sorted(parts[0][1].table.columns.keys() - {target, *(c["name"] for c in spec["columns"])})
        if not spec["columns"]:
            raise UserError(
                " ".join([f"{source} has no column to predict {options.target} from.", *notes[:MOST_NOTES]])
            )
    for split, typed in splits.items():
        notes += columns.mostly_unseen(typed, spec["columns"], f"the {split} split")
        for start in range(0, len(typed[""]), cells.CHUNK_ROWS):
            chunk = {name: values[start : start + cells.CHUNK_ROWS] for name, values in typed.items()}
            targets = ((chunk[target] - spec["target"]["mean"]) / spec["target"]["std"]).astype(np.float32)
            writer.add(split, chunk[""].tolist(), inputs=features(chunk, spec["columns"]), targets=targets)
    more = [f"and {len(notes) - MOST_NOTES:,} more about single columns: data.json lists those that are used."]
    writer.close(spec, notes[:MOST_NOTES] + more * (len(notes) > MOST_NOTES))


def column_kinds(parts: list[tuple[str, columns.Typing]], options: ReadOptions, notes: list[str]) -> list[Column]:
    """Whether each column holds numbers, dates or categories, going by the first file."""
    first = parts[0][1]
    dropped = {cells.key(name) for name in [*options.drop, options.target]}
    for split, other in parts[1:]:
        if split == parts[0][0] and (
            odd := sorted((other.table.columns.keys() ^ first.table.columns.keys()) - dropped)
        ):
            raise UserError(
                f"{first.table.origin} and {other.table.origin} are different tables: only one has {a_few(odd)}. "
                "Give --data the one to use."
            )
    codes = set(map(cells.key, options.categorical))
    kinds: list[Column] = []
    for name in (name for name in first.table.columns if name not in dropped):
        if name not in codes and first.is_numeric(name):
            kinds.append({"name": name})
        elif name not in codes and options.dates and (date_format := first.date_format(name)):
            kinds.append({"name": name, "date_format": date_format})
        else:
            kinds.append({"name": name, "categories": []})
            if options.strict:
                kinds[-1]["whole_numbers"] = True
            if options.words_are_values and not first.is_numeric(name):
                kinds[-1]["words_are_values"] = True
            if name not in codes and cells.looks_like_date(first.table.columns[name][0].as_py()):
                notes.append(
                    f"the column {name} seems to hold dates. --recipe table, or --dates, reads them as numbers."
                )
    return kinds


def typed_splits(parts: list[tuple[str, columns.Typing]], kinds: list[Column], writer: Writer) -> dict[str, Typed]:
    """The last of `kinds` is the target."""
    pieces: dict[str, list[Typed]] = {}
    progress = Progress(len(parts) * len(kinds), unit="column")
    for split, typing in parts:
        table = typing.table
        target = kinds[-1]["name"]
        typed = {}
        if absent := [kind["name"] for kind in kinds if kind["name"] not in table.columns]:
            raise UserError(f"{table.origin} has no column {a_few(absent)}.")
        if pd.Series([cells.key(next(iter(table.columns.values()))[-1].as_py())]).str.fullmatch(TOTALS).any():
            typing.problems.append(f"{table.origin}, line {table.lines[-1]}: a row of totals is not a sample")
        for kind in kinds:
            typed[kind["name"]] = typing.read(kind)
            progress.advance()
            progress.status("reading")
        typed[""] = np.arange(len(table.lines))
        if (unlabelled := np.isnan(typed[target])).any():
            writer.notes.append(f"{table.origin}: {unlabelled.sum():,} rows have no {target} and are left out.")
            typed = {name: values[~unlabelled] for name, values in typed.items()}
        if not unlabelled.all():
            pieces.setdefault(split, []).append(typed)
    progress.close()
    return {split: {name: joined([each[name] for each in some]) for name in some[0]} for split, some in pieces.items()}


def joined(pieces: list[Values]) -> Values:
    if len(pieces) == 1:
        return pieces[0]
    return union_categoricals(pieces) if isinstance(pieces[0], pd.Categorical) else np.concatenate(pieces)


def fit_spec(
    train: Typed, rows: np.ndarray, kinds: list[Column], target: str, keep_constant: bool, notes: list[str]
) -> dict:
    fitted = []
    suspects = [columns.suspect_code(target, train[target])]
    for kind in kinds:
        values = train[kind["name"]][rows]
        if column := columns.fit(kind, values, keep_constant, notes):
            fitted.append(column | ({"cycles": columns.cycles(values)} if "date_format" in column else {}))
            suspects += [columns.suspect_code(kind["name"], values)] if len(kind) == 1 else []
    notes[:0] = filter(None, suspects)
    return {
        "columns": fitted,
        "features": sum(columns.widths(fitted)),
        "target": columns.scale(target, train[target][rows]),
    }


def read_parts(source: hub.Source, options: ReadOptions, writer: Writer) -> Iterator[tuple[str, cells.Table]]:
    """The training split comes first."""
    if isinstance(source, hub.HubDataset):
        with hub.open_splits(source, writer.folder, writer) as splits:
            for split, rows in sorted(splits.items(), key=lambda item: item[0] != "train"):
                if split == "train" or cells.key(options.target) in map(cells.key, rows.column_names):
                    yield split, cells.Table.of_arrow(rows.data.table, f"{source} ({split})", [options.target])
                else:
                    writer.skip(split, f"the {split} split has no column {options.target}, so it is left out.")
        return
    everything = list(folders.walk(source))
    files = [file for file in everything if file.suffix.lower() in (".csv", ".tsv", ".parquet") or file == source]
    writer.skipped += [str(file.relative_to(source)) for file in everything if file not in files]
    for split, paths in hub.grouped(source, files, writer).items():
        named = [*options.drop, *options.categorical] if split == "train" and not options.model_spec else []
        for path in paths:
            print(f"Reading {path} ({Path(path).stat().st_size / 1e6:,.1f} MB)", flush=True)
            try:
                yield split, cells.read_whole(path, [options.target, *named], options.encoding)
            except cells.NoColumn:
                if split == "train":
                    raise
                writer.skip(str(path.relative_to(source)), f"{path} has no column {options.target}, so it is left out.")
