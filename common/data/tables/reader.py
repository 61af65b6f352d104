"""A table, or a folder of them, into the cache, scaled by the training rows."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from common.accelerator import say
from common.data import decisions, folders, hold_out, hub
from common.data.cache import Writer
from common.data.read_options import ReadOptions
from common.data.splits import cut_splits
from common.data.tables import cells, columns, doubts, encoding, grouping, numbers
from common.data.tables.columns import Column, Values
from common.errors import UserError, a_few, refuse_if_any

TOTALS = re.compile(r"(?:grand |sub)?totals?:?|sum|summe|gesamt")
MOST_NOTES = 8
LINE = " line"
KEY = " key"

Spec = dict[str, Any]
Typed = dict[str, Values]  # by column; "" holds each row's number in its file, LINE its line, and KEY its group or time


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
    target_kind = spec["target"] | {"name": target} if spec else number_kind(parts[0][1], target)
    key = hold_out_key(parts, options)
    order = key[1]["name"] if key and key[0] == "order" else None
    kinds = spec["columns"] if spec else column_kinds(parts, options, order, notes)
    splits = typed_splits(parts, [*kinds, target_kind], key and key[1], writer)
    refuse_if_any(problems, "fix these cells, or pass --missing COLUMN=VALUE, --categorical COLUMN or --drop COLUMN:")
    traits = {
        split: traits_of(typed, kinds, target, key) if split == "train" else {} for split, typed in splits.items()
    }
    if order:
        writer.origins["hold-out"] = f" by {order}"
    if spec is None:
        stored = {split: {"targets": typed[target]} | traits[split] for split, typed in splits.items()}
        cut = decisions.random_cut if options.first_reader else cut_splits
        rows = cut(stored, replace(options, limit_eval=None))[0].rows
        fit = first_readers_spec if options.first_reader else fit_spec
        spec = fit(splits["train"], rows, kinds, target_kind, notes)
        if order:  # the model builds on a line, which a logarithm would bend into a curve that runs away
            spec["order"] = order
        elif options.log_scale:
            spec["target"] |= log_scale(splits["train"][target][rows], spec["target"]["std"])
        writer.skipped += sorted(parts[0][1].table.columns.keys() - {target, *(c["name"] for c in spec["columns"])})
        if not spec["columns"]:
            raise UserError(
                " ".join([f"{source} has no column to predict {options.target} from.", *notes[:MOST_NOTES]])
            )
    for split, typed in splits.items():
        writer.doubts += doubts_about(typed, spec, target, is_new=split != "train" or bool(options.model_spec))
        for start in range(0, len(typed[""]), cells.CHUNK_ROWS):
            piece = slice(start, start + cells.CHUNK_ROWS)
            chunk = {name: values[piece] for name, values in typed.items()}
            targets = ((chunk[target] - spec["target"]["mean"]) / spec["target"]["std"]).astype(np.float32)
            own = {name: values[piece] for name, values in traits[split].items() if name != "trait_hash"}
            writer.add(
                split, chunk[""].tolist(), inputs=encoding.features(chunk, spec["columns"]), targets=targets, **own
            )
    if (more := len(notes) - MOST_NOTES) > 0:
        notes[MOST_NOTES:] = [f"and {more:,} more about single columns: data.json lists those that are used."]
    writer.close(spec, notes)


def hold_out_key(parts: list[tuple[str, columns.Typing]], options: ReadOptions) -> tuple[str, Column] | None:
    training = [typing for split, typing in parts if split == "train"]
    if not training or options.first_reader:
        return None
    may_ask = hold_out.is_needed([split for split, _ in parts], options) and not options.is_scoring
    tables = [each.table for each in training if each.table.header == training[0].table.header]
    joined = columns.Typing(cells.Table.joined(tables), training[0].decimal, [], [])
    return grouping.key_column(joined, options, may_ask)


def traits_of(train: Typed, kinds: list[Column], target: str, key: tuple[str, Column] | None) -> dict[str, np.ndarray]:
    """What the hold-out goes by. Rows are equal if the columns that a model would get are."""
    used = [kind["name"] for kind in kinds if encoding.fit(kind, train[kind["name"]], False, [])]
    hashes = pd.util.hash_pandas_object(pd.DataFrame({name: train[name] for name in (*used, target)}), index=False)
    traits = dict.fromkeys(["trait_hash", "trait_equal"], hashes.to_numpy())
    if key and key[0] == "group":
        traits["trait_group"] = train[KEY].codes.astype(np.int64)
    elif key:
        traits["trait_order"] = np.nan_to_num(train[KEY], nan=-np.inf)  # a row without a time is not among the latest
    return traits


def doubts_about(typed: Typed, spec: dict[str, Any], target: str, is_new: bool) -> list[doubts.Doubt]:
    amounts = [column["name"] for column in spec["columns"] if not column.keys() & {"categories", "date_format"}]
    found = [doubt for name in (target, *amounts) for doubt in doubts.sentinel(name, typed[name])]
    found += doubts.wild_target(target, typed[target], typed[LINE])
    if is_new:
        (drift := doubts.Drift(spec)).add(typed)
        found += drift.doubts()
    return found


def number_kind(typing: columns.Typing, name: str) -> Column:
    """Of the target."""
    if typing.is_numeric(name):
        return {"name": name}
    if unit := typing.unit(name):
        return {"name": name, "unit": unit}
    texts, gaps, _ = typing.distinct(name)
    word = texts[~gaps & np.isnan(numbers.parse(texts, typing.decimal))].iloc[0]
    raise UserError(
        f"{typing.table.origin}: the target {name} holds words, such as '{word}'. This script "
        "predicts numbers, and cannot classify a table. For that, start from scripts/template.py."
    )


def column_kinds(
    parts: list[tuple[str, columns.Typing]], options: ReadOptions, order: str | None, notes: list[str]
) -> list[Column]:
    """Whether each column holds numbers, dates or categories, going by the first file."""
    first = parts[0][1]
    dropped = {cells.key(name) for name in [*options.drop, options.target, options.group_by or ""]}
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
        is_numeric = first.is_numeric(name)
        is_code = name in codes or is_numeric and first.has_leading_zeros(name)
        if options.first_reader:
            kinds.append({"name": name} if is_numeric and name not in codes else {"name": name, "categories": []})
        elif name not in (*codes, order) and "row-numbers" not in options.accept and first.is_id(name):
            notes.append(f"the column {name} looks like an id, so it is left out. --accept row-numbers keeps it.")
        elif is_numeric and not is_code:
            kinds.append({"name": name})
        elif not is_code and options.dates and (date_format := first.date_format(name)):
            kinds.append({"name": name, "date_format": date_format})
        elif not is_code and (unit := first.unit(name)):
            kinds.append({"name": name, "unit": unit})
        else:
            kinds.append({"name": name, "categories": [], "whole_numbers": True})
            if not is_numeric:
                kinds[-1]["words_are_values"] = True
    return kinds


def typed_splits(
    parts: list[tuple[str, columns.Typing]], kinds: list[Column], key: Column | None, writer: Writer
) -> dict[str, Typed]:
    """The last of `kinds` is the target."""
    pieces: dict[str, list[Typed]] = {}
    for split, typing in parts:
        table = typing.table
        target = kinds[-1]["name"]
        if absent := [kind["name"] for kind in kinds if kind["name"] not in table.columns]:
            raise UserError(f"{table.origin} has no column {a_few(absent)}.")
        first_column = next(iter(table.columns.values()))
        if TOTALS.fullmatch(cells.key(first_column[-1].as_py())):
            typing.problems.append(f"{table.origin}, line {table.lines[-1]}: a row of totals is not a sample")
        typed = {kind["name"]: typing.read(kind) for kind in kinds}
        typed[""] = np.arange(len(table.lines))
        typed[LINE] = table.lines
        if key and split == "train":
            typed[KEY] = typing.read(key)
        if (unlabelled := np.isnan(typed[target])).any():
            writer.notes.append(f"{table.origin}: {unlabelled.sum():,} rows have no {target} and are left out.")
            typed = {name: values[~unlabelled] for name, values in typed.items()}
        if not unlabelled.all():
            pieces.setdefault(split, []).append(typed)
    return {split: {name: joined([each[name] for each in some]) for name in some[0]} for split, some in pieces.items()}


def joined(pieces: list[Values]) -> Values:
    return union_categoricals(pieces) if isinstance(pieces[0], pd.Categorical) else np.concatenate(pieces)


def first_readers_spec(train: Typed, rows: np.ndarray, kinds: list[Column], target: Column, notes: list[str]) -> Spec:
    fitted = [column for kind in kinds if (column := encoding.fit(kind, train[kind["name"]][rows], True, notes))]
    scaled = encoding.scale(target["name"], train[target["name"]][rows])
    return {"columns": fitted, "features": sum(encoding.widths(fitted)), "target": scaled}


def fit_spec(train: Typed, rows: np.ndarray, kinds: list[Column], target: Column, notes: list[str]) -> Spec:
    fitted = []
    for kind in kinds:
        values = train[kind["name"]][rows]
        if not (column := encoding.fit(kind, values, False, notes)):
            continue
        if "date_format" in column:
            column["cycles"] = encoding.cycles(values)
        elif "categories" in column:
            column["known_share"] = float((encoding.codes(values, column) >= 0).mean())
        else:
            column["range"] = [float(np.nanmin(values)), float(np.nanmax(values))]
        fitted.append(column)
    scaled = encoding.scale(target["name"], train[target["name"]][rows]) | target
    return {"columns": fitted, "features": sum(encoding.widths(fitted)), "target": scaled}


def log_scale(values: np.ndarray, deviation: float) -> Column:
    """A skewed target is only divided, so that float32 keeps the digits of its small values."""
    if not doubts.is_skewed(values):
        return {}
    logarithms = np.log(values / deviation)
    return {"mean": 0.0, "log": {"mean": float(logarithms.mean()), "std": float(logarithms.std())}, "adds_up": True}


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
            say(f"Reading {path} ({Path(path).stat().st_size / 1e6:,.1f} MB)")
            try:
                yield split, cells.read_whole(path, [options.target, *named], options.encoding)
            except cells.NoColumn:
                if split == "train":
                    raise
                writer.skip(str(path.relative_to(source)), f"{path} has no column {options.target}, so it is left out.")
