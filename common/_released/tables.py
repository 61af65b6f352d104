"""`common.data.tables`, `.numbers` and `.tabular`, whose tables are DataFrames of text."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa

from common.data import hub
from common.data._options import ReadOptions
from common.data._tabular import cells, numbers, reader
from common.data._tabular.cells import CHUNK_ROWS, DELIMITERS, HEADER_WITHIN_ROWS, key  # noqa: F401
from common.data._tabular.columns import MOST_CATEGORIES, Column, Typing, Values, features, mostly_unseen  # noqa: F401
from common.data._tabular.numbers import DECORATION, MISSING, is_missing, parse, plain_numbers  # noqa: F401
from common.data._tabular.reader import MOST_NOTES, TOTALS, Typed  # noqa: F401
from common.data.cache import Writer


class _Table:
    @staticmethod
    def of(frame: pd.DataFrame, origin: str) -> cells.Table:
        texts = [pa.chunked_array([pa.array(column, pa.string())]) for _, column in frame.items()]
        return cells.Table(origin, list(frame.columns), texts, frame.index.to_numpy(), frame.attrs["delimiter"])


def as_frame(table: cells.Table) -> pd.DataFrame:
    frame = pd.concat([column.to_pandas() for column in table.cells], axis=1)
    frame.index = table.lines
    frame.columns = table.header
    frame.attrs["delimiter"] = table.delimiter
    return frame


def read_chunks(path: Path, wanted: list[str], encoding: str | None = None) -> Iterator[pd.DataFrame]:
    return map(as_frame, cells.read_chunks(path, wanted, encoding))


def from_arrow(table: pa.Table | pa.RecordBatch, origin: str, wanted: list[str], first_row: int = 1) -> pd.DataFrame:
    return as_frame(cells.Table.of_arrow(pa.table(table), origin, wanted, first_row))


def by_key(frame: pd.DataFrame) -> pd.DataFrame:
    keyed = frame.set_axis([key(name) for name in frame.columns], axis=1)
    return keyed.loc[:, [cells.is_named(name) for name in keyed.columns]]


def decimal_mark(frame: pd.DataFrame, origin: str, given: str | None) -> str:
    if given or frame.attrs["delimiter"] is None:
        return given or "."
    texts = pd.concat([column for _, column in frame.head(2000).items()])
    return numbers.likelier_mark(texts, frame.attrs["delimiter"], origin)


def typed_columns(
    cells: pd.DataFrame, numeric: list[str], decimal: str, origin: str, problems: list[str]
) -> pd.DataFrame:
    typing = Typing(_Table.of(cells, origin), decimal, [], problems)
    typed = {name: typing.numbers(name) if name in numeric else list(typing.categories(name, False)) for name in cells}
    return pd.DataFrame(typed, index=cells.index)


def decode(writer: Writer, source: hub.Source, args: Namespace) -> None:
    reader.decode(writer, source, ReadOptions.of(args))
