"""A table, or a folder of them, into the cache, scaled by the training rows."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from common.data import decisions, hold_out, hub
from common.data.cache import Writer
from common.data.read_options import ReadOptions
from common.data.splits import Arrays, cut_splits
from common.data.tables import cells, columns, doubts, encoding, files, grouping, numbers
from common.data.tables.columns import Column, Values
from common.data.tables.spec import Spec, first_readers_spec, fit_spec
from common.errors import UserError, a_few, refuse_if_any

TOTALS = re.compile(r"(?:grand |sub)?totals?:?|sum|summe|gesamt")
MOST_NOTES = 8

Part = tuple[str, columns.Typing]  # a split's name, and some of its rows


@dataclass
class Rows:
    columns: dict[str, Values]
    numbers: np.ndarray  # of each row in its file, from 0
    lines: np.ndarray
    key: Values = None  # each one's group or time

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Rows":
        picked = {name: values[chosen] for name, values in self.columns.items()}
        return Rows(picked, self.numbers[chosen], self.lines[chosen], None if self.key is None else self.key[chosen])

    @classmethod
    def joined(cls, pieces: list["Rows"]) -> "Rows":
        return cls(
            {name: concatenated([each.columns[name] for each in pieces]) for name in pieces[0].columns},
            concatenated([each.numbers for each in pieces]),
            concatenated([each.lines for each in pieces]),
            None if pieces[0].key is None else concatenated([each.key for each in pieces]),
        )


def concatenated(pieces: list[Values]) -> Values:
    return union_categoricals(pieces) if isinstance(pieces[0], pd.Categorical) else np.concatenate(pieces)


def decode(writer: Writer, source: hub.Source, options: ReadOptions) -> None:
    if not options.target:
        raise UserError(f"say which column of {source} to predict, with --target COLUMN.")
    target = cells.key(options.target)
    spec = options.model_spec
    problems: list[str] = []
    notes: list[str] = []
    parts = [
        (split, columns.Typing(table, decimal, options.missing or [], problems, options.date_format))
        for split, table, decimal in files.read_parts(source, options, writer)
    ]
    if not parts:
        raise UserError(f"{source} holds no CSV, TSV, Parquet or .xlsx file with the column {options.target}.")
    for _, typing in parts:
        typing.table.refuse_repeated([target, *doubts.once_named(spec)])
        writer.notes += typing.table.notes()
    target_kind = spec["target"] | {"name": target} if spec else number_kind(parts[0][1], target)
    key = hold_out_key(parts, options)
    kinds = spec["columns"] if spec else column_kinds(parts, options, key, notes)
    splits = typed_splits(parts, [*kinds, target_kind], key, writer)
    refuse_if_any(problems, "fix these cells, or pass --missing COLUMN=VALUE, --categorical COLUMN or --drop COLUMN:")
    traits = traits_of(splits["train"], kinds, target, key) if "train" in splits else {}
    if key.order:
        writer.origins["hold-out"] = f" by {key.order}"
    if spec is None:
        train = training_rows(splits, traits, target, options).columns
        if options.first_reader:
            spec = first_readers_spec(train, kinds, target_kind, notes)
        else:
            spec = fit_spec(train, kinds, target_kind, key.order, options.log_scale, notes)
        if repeated := parts[0][1].table.repeated:
            spec["repeated_names"] = repeated
        writer.skipped += sorted(parts[0][1].table.columns.keys() - {target, *(c["name"] for c in spec["columns"])})
        if not spec["columns"]:
            raise UserError(
                " ".join([f"{source} has no column to predict {options.target} from.", *notes[:MOST_NOTES]])
            )
    traits.pop("trait_hash", None)  # the cache makes its own, of the features
    writer.doubts += doubts.sentinels([rows.columns for rows in splits.values()], [target, *doubts.amounts(spec)])
    for split, rows in splits.items():
        writer.doubts += doubts_about(rows, spec, target, is_new=split != "train" or bool(options.model_spec))
        store(writer, split, rows, spec, target, traits | category_codes(rows, spec) if split == "train" else {})
    if (more := len(notes) - MOST_NOTES) > 0:
        notes[MOST_NOTES:] = [f"and {more:,} more about single columns: data.json lists those that are used."]
    writer.close(spec, notes)


def training_rows(splits: dict[str, Rows], traits: Arrays, target: str, options: ReadOptions) -> Rows:
    """Those that remain once the hold-out is cut."""
    stored = {split: {"targets": rows.columns[target]} for split, rows in splits.items()}
    if traits:
        stored["train"] |= traits
    cut = decisions.random_cut if options.first_reader else cut_splits
    chosen = cut(stored, replace(options, limit_eval=None))[0].rows
    return splits["train"][chosen]


def category_codes(train: Rows, spec: Spec) -> Arrays:
    """For `effects.cross_fit`."""
    codes = [encoding.codes(train.columns[each["name"]], each) for each in spec["columns"] if "effects" in each]
    return {"trait_codes": np.column_stack(codes).astype(np.int32)} if codes else {}


def store(writer: Writer, split: str, rows: Rows, spec: Spec, target: str, traits: Arrays) -> None:
    for start in range(0, len(rows), cells.CHUNK_ROWS):
        piece = slice(start, start + cells.CHUNK_ROWS)
        chunk = rows[piece]
        targets = (chunk.columns[target] - spec["target"]["mean"]) / spec["target"]["std"]
        writer.add(
            split,
            chunk.numbers.tolist(),
            inputs=encoding.features(chunk.columns, spec["columns"]),
            targets=targets.astype(np.float32),
            **{name: values[piece] for name, values in traits.items()},
        )


def hold_out_key(parts: list[Part], options: ReadOptions) -> grouping.Key:
    training = [typing for split, typing in parts if split == "train"]
    if not training or options.first_reader:
        return grouping.Key()
    may_ask = hold_out.is_needed([split for split, _ in parts], options) and not options.is_scoring
    tables = [each.table for each in training if each.table.header == training[0].table.header]
    joined = columns.Typing(cells.Table.joined(tables), training[0].decimal, [], [], options.date_format)
    return grouping.find_key(joined, options, may_ask)


def traits_of(train: Rows, kinds: list[Column], target: str, key: grouping.Key) -> Arrays:
    """What the hold-out goes by. Rows are equal if the columns that a model would get are."""
    used = [kind["name"] for kind in kinds if encoding.fit(kind, train.columns[kind["name"]], False, [])]
    frame = pd.DataFrame({name: train.columns[name] for name in (*used, target)})
    traits = dict.fromkeys(["trait_hash", "trait_equal"], pd.util.hash_pandas_object(frame, index=False).to_numpy())
    if key.order:
        traits["trait_order"] = np.nan_to_num(train.key, nan=-np.inf)  # a row without a time is not among the latest
    elif key.column:
        traits["trait_group"] = train.key.codes.astype(np.int64)
    return traits


def doubts_about(rows: Rows, spec: Spec, target: str, is_new: bool) -> list[doubts.Doubt]:
    found = doubts.wild_target(target, rows.columns[target], rows.lines)
    if is_new:
        drift = doubts.Drift(spec)
        drift.add(rows.columns)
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


def column_kinds(parts: list[Part], options: ReadOptions, key: grouping.Key, notes: list[str]) -> list[Column]:
    """Whether each column holds numbers, dates or categories, going by the first part."""
    first = parts[0][1]
    dropped = first.table.called([*options.drop, options.target, options.group_by or ""])
    for split, other in parts[1:]:
        if split == parts[0][0] and (
            odd := sorted((other.table.columns.keys() ^ first.table.columns.keys()) - dropped)
        ):
            raise UserError(
                f"{first.table.origin} and {other.table.origin} are different tables: only one has {a_few(odd)}. "
                "Give --data the one to use."
            )
    cells.check_header(first.table.header, first.table.origin, list(first.given_formats))
    codes = {*first.table.called(options.categorical), key.subject}
    kinds: list[Column] = []
    for name in (name for name in first.table.columns if name not in dropped):
        is_numeric = first.is_numeric(name)
        is_code = name in codes or is_numeric and first.has_leading_zeros(name)
        if options.first_reader:
            kinds.append({"name": name} if is_numeric and name not in codes else {"name": name, "categories": []})
        elif name not in (*codes, key.order) and "row-numbers" not in options.accept and first.is_id(name):
            notes.append(f"the column {name} looks like an id, so it is left out. --accept row-numbers keeps it.")
        elif name not in codes and options.dates and (date_format := first.date_format(name)):
            kinds.append({"name": name, "date_format": date_format})
        elif is_numeric and not is_code:
            kinds.append({"name": name})
        elif not is_code and (unit := first.unit(name)):
            kinds.append({"name": name, "unit": unit})
        else:
            kinds.append({"name": name, "categories": [], "whole_numbers": True})
            if not is_numeric:
                kinds[-1]["words_are_values"] = True
    return kinds


def typed_splits(parts: list[Part], kinds: list[Column], key: grouping.Key, writer: Writer) -> dict[str, Rows]:
    """The last of `kinds` is the target."""
    pieces: dict[str, list[Rows]] = {}
    target = kinds[-1]["name"]
    for split, typing in parts:
        table = typing.table
        if absent := [kind["name"] for kind in kinds if kind["name"] not in table.columns]:
            raise UserError(f"{table.origin} has no column {a_few(absent)}.")
        first_column = next(iter(table.columns.values()))
        for row in table.last_rows():
            if TOTALS.fullmatch(cells.key(first_column[row].as_py())):
                typing.problems.append(f"{table.place(row)}: a row of totals is not a sample")
        rows = Rows({kind["name"]: typing.read(kind) for kind in kinds}, table.row_numbers(), table.lines)
        if split == "train":
            rows.key = key.read(typing)
        if (unlabelled := np.isnan(rows.columns[target])).any():
            writer.notes.append(f"{table.origin}: {unlabelled.sum():,} rows have no {target} and are left out.")
            rows = rows[~unlabelled]
        if len(rows):
            pieces.setdefault(split, []).append(rows)
    return {split: Rows.joined(some) for split, some in pieces.items()}
