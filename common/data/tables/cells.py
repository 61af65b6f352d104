"""Table files as people save them, read as text cells: whole to train on, or in chunks to predict."""

import bisect
import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from python_calamine import CalamineError

from common.data.tables import numbers
from common.data.text import open_text
from common.errors import UserError, a_few, refuse_if_any

CHUNK_ROWS = 20_000
HEADER_WITHIN_ROWS = 100
WORKBOOK = ".xlsx"
DELIMITERS = ",;\t|"
NUMBER = re.compile(r"\s*[+-]?\d*[.,]?\d+([eE][+-]?\d+)?\s*")

csv.field_size_limit(2**24)


class NoColumn(UserError):
    pass


def key(text: str) -> str:
    """What column names and categories are compared by: spacing, letter case and Unicode form aside."""
    if text.isascii():  # far quicker
        return " ".join(text.split()).lower()
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").split()).casefold()


def without_zero_fraction(text: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def is_named(name: str) -> bool:
    """A nameless column is an exported index."""
    return bool(name) and not name.startswith(("unnamed:", "__index_level_"))


def distinct_keys(header: list[str]) -> list[str]:
    """The second column called area is `area (2)`."""
    keys: dict[str, None] = {}
    for place, name in enumerate(map(key, header)):
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        free = next(each for each in itertools.chain([name], numbered) if each not in keys)
        keys[free if is_named(name) else f"unnamed: {place}"] = None
    return list(keys)


class Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]


@dataclass
class Table:
    """Every cell is text."""

    origin: str
    header: list[str]
    cells: list[pa.ChunkedArray]
    lines: np.ndarray  # of each row in its file; in Parquet, the rows from 1
    found_header: Header | None = None  # of a text file
    short_rows: int = 0  # that lacked their last cells
    later_origins: list[tuple[int, str]] = field(default_factory=list)  # of joined files, each with its first row

    def __post_init__(self) -> None:
        self.spellings = dict(zip(distinct_keys(self.header), self.header))
        self.columns = {name: column for name, column in zip(self.spellings, self.cells) if is_named(name)}
        self._plain: dict[tuple[str, str], np.ndarray | None] = {}

    @classmethod
    def of_arrow(cls, table: pa.Table, origin: str, wanted: list[str], first_row: int = 1) -> "Table":
        check_header(table.schema.names, origin, wanted)
        return cls(origin, table.schema.names, list(map(as_text, table.columns)), np.arange(len(table)) + first_row)

    @classmethod
    def joined(cls, chunks: list["Table"]) -> "Table":
        if len(chunks) == 1:
            return chunks[0]
        cells = [
            pa.chunked_array([part for each in column for part in each.chunks])
            for column in zip(*(each.cells for each in chunks))
        ]
        starts = itertools.accumulate(len(each.lines) for each in chunks)
        return replace(
            chunks[0],
            cells=cells,
            lines=np.concatenate([each.lines for each in chunks]),
            short_rows=sum(each.short_rows for each in chunks),
            later_origins=[
                (start, after.origin)
                for start, (before, after) in zip(starts, itertools.pairwise(chunks))
                if after.origin != before.origin
            ],
        )

    @property
    def repeated(self) -> list[str]:
        """The names that several columns have."""
        return [name for name, count in Counter(map(key, self.header)).items() if count > 1 and is_named(name)]

    def called(self, names: Sequence[str]) -> set[str]:
        """The keys of these names, and of further columns that have one of them."""
        keys = set(map(key, names))
        return keys | {name for name, spelling in self.spellings.items() if key(spelling) in keys}

    def refuse_repeated(self, names: Sequence[str]) -> None:
        refuse_if_any([name for name in self.repeated if name in names], f"{self.origin} has several columns called:")

    def notes(self) -> list[str]:
        """What was mended in reading."""
        notes = []
        if self.short_rows:
            notes.append(f"{self.origin}: {self.short_rows:,} rows lack their last cells, which are read as empty.")
        if repeated := self.repeated:
            notes.append(
                f"{self.origin} has several columns called {a_few(repeated)}. The second is '{repeated[0]} (2)' here."
            )
        return notes

    def place(self, row: int) -> str:
        """Its file and line."""
        origins = [(0, self.origin), *self.later_origins]
        _, origin = origins[bisect.bisect(origins, row, key=lambda each: each[0]) - 1]
        return f"{origin}, {'line' if self.found_header else 'row'} {self.lines[row]}"

    def last_rows(self) -> list[int]:
        """Of each file."""
        return [*(start - 1 for start, _ in self.later_origins), len(self.lines) - 1]

    def row_numbers(self) -> np.ndarray:
        """Within each file."""
        return np.concatenate([np.arange(size) for size in np.diff(self.last_rows(), prepend=-1)])

    def plain_numbers(self, name: str, decimal: str) -> np.ndarray | None:
        """The fast way, for a column with nothing but bare numbers and empty cells."""
        if (name, decimal) not in self._plain:
            self._plain[name, decimal] = None
            cells = self.columns[name]
            if decimal == ",":  # a point is then a thousands separator, which must fail
                cells = pc.replace_substring(pc.replace_substring(cells, ".", "x"), ",", ".")
            for gaps in False, True:
                with contextlib.suppress(pa.ArrowInvalid):
                    cells = pc.if_else(pc.is_in(cells, pa.array(["", "NA"])), None, cells) if gaps else cells
                    values = cells.cast(pa.float64()).to_numpy()
                    self._plain[name, decimal] = None if np.isinf(values).any() else values
                    break
        return self._plain[name, decimal]

    def decimal_mark(self, given: str | None) -> str:
        if given or not self.found_header:
            return given or "."
        # Columns of bare numbers all tell the same story, so a few of them will do.
        bare = dict.fromkeys(name for name in self.columns if self.plain_numbers(name, ".") is not None)
        telling = [
            *itertools.islice(bare, 30),
            *itertools.islice((name for name in self.columns if name not in bare), 100),
        ]
        tops = [self.columns[name][:2000] for name in telling]
        texts = pa.chunked_array([chunk for top in tops for chunk in top.chunks], pa.string())
        return numbers.likelier_mark(texts, self.lines[:2000], self.found_header.delimiter, self.origin)


def read_whole(path: Path, wanted: list[str], encoding: str | None, likely_header: Header | None = None) -> Table:
    if not (chunks := list(read_chunks(path, wanted, encoding, likely_header, fits_in_memory=True))):
        raise UserError(f"{path} has a header and no rows.")
    return Table.joined(chunks)


def read_chunks(
    path: Path,
    wanted: list[str],
    encoding: str | None,
    likely_header: Header | None = None,
    fits_in_memory: bool = False,
) -> Iterator[Table]:
    """The header is the row that has the `wanted` names. `likely_header` is that of a file beside this one."""
    try:
        if path.suffix.lower() == ".parquet":
            done = 0
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(CHUNK_ROWS):
                yield Table.of_arrow(pa.table(batch), str(path), wanted, first_row=done + 1)
                done += len(batch)
            return
        with first_sheet(path) if path.suffix.lower() == WORKBOOK else open_text(path, encoding) as file:
            header = likely_header if likely_header and has_header(file, likely_header) else None
            header = header or find_header(file, path, wanted)
            clean = fits_in_memory and read_clean(file, path, header)
            yield from [clean] if clean else read_delimited(file, path, header)
    except (OSError, UnicodeError, csv.Error, pa.ArrowException, CalamineError) as error:
        raise UserError(f"cannot read {path} as a table: {str(error)[:300]}") from None


def first_sheet(path: Path) -> TextIO:
    """As the text that a spreadsheet would save of it."""
    sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="calamine")
    return io.StringIO(sheet.to_csv(header=False, index=False), newline="")


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.string()).fill_null("")
    except pa.ArrowException:  # lists, structs and binary
        return pa.chunked_array([list(map(str, column.to_pylist()))], pa.string())


def rows_of(file: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader if "".join(row).strip().strip("\x1a"))


def has_header(file: TextIO, header: Header) -> bool:
    rows = itertools.islice(rows_of(file, header.delimiter), header.line)
    return (header.line, header.names) in rows


def find_header(file: TextIO, path: Path, wanted: list[str]) -> Header:
    """The row with the most of the wanted names, under the delimiter that splits the most lines alike."""
    file.seek(0)
    wanted_keys = set(map(key, wanted))

    def fit(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int]:
        names = {key(cell) for cell in candidate[2]} - {""}
        has_index = len(names) > 1 and not candidate[2][0] and all(candidate[2][1:])  # pandas leaves it nameless
        return len(names & wanted_keys), lines_alike[candidate[0]] * (len(names) > 1), len(names) + has_index

    start = list(itertools.islice(file, 1))
    depth = max(3, min(HEADER_WITHIN_ROWS, 200_000 // (1 + len("".join(start)))))  # wide tables have long lines
    tops = {delimiter: list(itertools.islice(rows_of(file, delimiter), depth)) for delimiter in DELIMITERS + " "}
    widths = {delimiter: Counter(len(row) for _, row in rows if len(row) > 1) for delimiter, rows in tops.items()}
    lines_alike = {delimiter: max(counts.values(), default=0) for delimiter, counts in widths.items()}
    candidates = [(delimiter, line, row) for delimiter, rows in tops.items() for line, row in rows]
    if not candidates:
        raise UserError(f"{path} is empty.")
    best = max((candidate for candidate in candidates if candidate[0] != " "), key=fit)
    if fit(best)[2] < 2 and (not fit(best)[0] or not wanted):  # spaces also stand inside names, so they come last
        best = max(candidates, key=fit)
    delimiter, header_line, header = best
    header = [cell.strip().lstrip("\ufeff") for cell in header]
    while len(header) > 1 and not header[-1]:
        header.pop()
    if is_data(header, [row for line, row in tops[delimiter] if line != header_line]):
        raise UserError(f"{path} has no header: its first rows are data. Add a first line that names the columns.")
    check_header(header, f"the first sheet of {path}" if path.suffix.lower() == WORKBOOK else str(path), wanted)
    return Header(delimiter, header_line, header)


def is_data(header: list[str], others: list[list[str]]) -> bool:
    """It has numbers that are no mere count of the columns, and each of its words recurs in its column."""
    digits = [cell for cell in header if NUMBER.fullmatch(cell)]
    if not digits or digits in ([str(n + first) for n in range(len(digits))] for first in (0, 1)) and len(digits) > 1:
        return False
    words = [(index, cell) for index, cell in enumerate(header) if not NUMBER.fullmatch(cell)]
    return all(any(row[index : index + 1] == [cell] for row in others) for index, cell in words)


def read_clean(file: TextIO, path: Path, found: Header) -> Table | None:
    """Many times faster than `read_delimited`, which takes over unless each line is simply one row."""
    delimiter, header_line, header = found
    file.seek(0)
    body = ("".join(itertools.islice(file, header_line)) and file.read()).rstrip("\r\n").encode()
    spaced_quote = b'"' in body and re.search(re.escape(delimiter.encode()) + b' +"', body)  # `in` is far quicker
    if delimiter == " " or not body or b"\x1a" in body or spaced_quote:
        return None
    names = [str(index) for index in range(len(header))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**24),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    # An empty row, or the header once more, shows in the first column. Only then is every cell looked at.
    suspect = pc.is_in(
        pc.utf8_lower(pc.utf8_trim_whitespace(table[0])),
        pa.array(["", header[0].lower(), "\ufeff" + header[0].lower()]),
    )
    suspects = table.filter(suspect).to_pandas().values.tolist() if pc.any(suspect).as_py() else []
    if len(table) != body.count(b"\n") + 1 or any(not "".join(row).strip() or repeats(row, header) for row in suspects):
        return None
    return Table(str(path), header, table.columns, np.arange(len(table)) + header_line + 1, found)


def repeats(row: list[str], header: list[str]) -> bool:
    """Joined exports repeat the header."""
    return key(row[0]) == key(header[0]) and list(map(key, row[: len(header)])) == list(map(key, header))


def read_delimited(file: TextIO, path: Path, found: Header) -> Iterator[Table]:
    delimiter, header_line, header = found
    width = len(header)
    left_out = 0  # empty last cells
    written = 0
    body = ((line, row) for line, row in rows_of(file, delimiter) if line > header_line and not repeats(row, header))
    while chunk := dict(itertools.islice(body, CHUNK_ROWS)):
        short = [row for row in chunk.values() if len(row) < width]
        left_out += len(short)
        written += sum(len(row) >= width and not row[width - 1].strip() for row in chunk.values())
        # Unless short rows are the file's habit, one is cut or shifted. Spaces cannot show which cell is empty.
        may_be_short = left_out > 1 and 2 * left_out >= written and delimiter != " "
        ragged = [
            f"line {line} has {len(row)} cells: {delimiter.join(row)[:60]}"
            for line, row in chunk.items()
            if (len(row) < width and not may_be_short) or "".join(row[width:]).strip()
        ]
        refuse_if_any(ragged, f"the header of {path} (line {header_line}) has {width} columns. Mend these rows:")
        for row in short:
            row += [""] * (width - len(row))
        cells = [pa.chunked_array([column], pa.string()) for column in itertools.islice(zip(*chunk.values()), width)]
        yield Table(str(path), header, cells, np.array(list(chunk)), found, len(short))


def check_header(header: list[str], origin: str, wanted: list[str]) -> None:
    names = set(distinct_keys(header))
    if missing := [name for name in wanted if key(name) not in names]:
        raise NoColumn(f"{origin} has no column {a_few(missing)}. Its columns seem to be: {a_few(header, 20)}")
