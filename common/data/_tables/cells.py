"""Table files as people save them, read as chunks of text cells."""

import csv
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from common.data.text import open_text
from common.errors import UserError, refuse_if_any

CHUNK_ROWS = 20_000
HEADER_WITHIN_ROWS = 100
DELIMITERS = ",;\t|"

csv.field_size_limit(2**24)


def key(text: str) -> str:
    """What column names and categories are compared by: spacing, letter case and Unicode form aside."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").split()).casefold()


def read_chunks(path: Path, wanted: list[str]) -> Iterator[pd.DataFrame]:
    """The header is the row that has the `wanted` names. Each chunk's index holds line numbers (Parquet: rows
    from 1), and its `attrs` the delimiter."""
    try:
        if path.suffix.lower() != ".parquet":
            yield from _read_delimited(path, wanted)
            return
        file, done = pyarrow.parquet.ParquetFile(path), 0
        for batch in file.iter_batches(CHUNK_ROWS):
            yield from_arrow(batch, str(path), wanted, first_row=done + 1)
            done += len(batch)
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise UserError(f"cannot read {path} as a table: {error}") from None


def from_arrow(table: pa.Table | pa.RecordBatch, origin: str, wanted: list[str], first_row: int = 1) -> pd.DataFrame:
    _check_header(table.schema.names, origin, wanted)
    columns = {}
    for name, column in zip(table.schema.names, table.columns):
        try:
            columns[name] = column.cast(pa.string()).fill_null("").to_pandas()
        except pa.ArrowException:  # lists, structs and binary
            columns[name] = pd.Series(map(str, column.to_pylist()))
    frame = pd.DataFrame(columns).set_axis(range(first_row, first_row + len(table)))
    frame.attrs["delimiter"] = None
    return frame


def _read_delimited(path: Path, wanted: list[str]) -> Iterator[pd.DataFrame]:
    with open_text(path) as file:

        def rows(delimiter: str) -> Iterator[tuple[int, list[str]]]:
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                if "".join(row).strip().strip("\x1a"):
                    yield reader.line_num, row

        def fit(cells: list[str]) -> tuple[int, int]:
            names = {key(cell) for cell in cells} - {""}
            return len(names & set(map(key, wanted))), len(names)

        candidates = [(d, line, row) for d in DELIMITERS for line, row in itertools.islice(rows(d), HEADER_WITHIN_ROWS)]
        if not candidates:
            raise UserError(f"{path} is empty.")
        delimiter, header_line, header = max(candidates, key=lambda candidate: fit(candidate[2]))
        header = [cell.strip().lstrip("\ufeff") for cell in header]
        _check_header(header, str(path), wanted)
        while not header[-1]:
            header.pop()

        header_keys, width = list(map(key, header)), len(header)
        body = (
            (line, row)
            for line, row in rows(delimiter)
            # Joined exports repeat the header.
            if line > header_line and not (key(row[0]) == header_keys[0] and list(map(key, row[:width])) == header_keys)
        )
        while chunk := dict(itertools.islice(body, CHUNK_ROWS)):
            ragged = [
                f"line {line} has {len(row)} cells: {delimiter.join(row)[:60]}"
                for line, row in chunk.items()
                if len(row) < width or "".join(row[width:]).strip()
            ]
            refuse_if_any(ragged, f"the header of {path} (line {header_line}) has {width} columns, but:")
            frame = pd.DataFrame([row[:width] for row in chunk.values()], index=list(chunk), columns=header)
            frame.attrs["delimiter"] = delimiter
            yield frame


def _check_header(header: list[str], origin: str, wanted: list[str]) -> None:
    names = Counter(key(name) for name in header if key(name))
    if missing := [name for name in wanted if key(name) not in names]:
        raise UserError(
            f"{origin} has no column {', '.join(missing)}. Its columns seem to be: {', '.join(header[:50])}"
        )
    refuse_if_any([name for name, count in names.items() if count > 1], f"{origin} has several columns called:")


def by_key(frame: pd.DataFrame) -> pd.DataFrame:
    """The named columns under their keys. A nameless one is an exported index."""
    keyed = frame.set_axis([key(name) for name in frame.columns], axis=1)
    return keyed.loc[:, [bool(name) and not name.startswith(("unnamed:", "__index_level_")) for name in keyed.columns]]
