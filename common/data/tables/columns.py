"""A table's text to numbers, dates and categories, the same way in training and in prediction."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from common.data.tables import cells, dates, numbers
from common.data.tables.cells import Table
from common.data.tables.dates import OPEN_END, days_since_1970
from common.errors import MOST_LISTED, UserError, a_few

MOST_ONE_HOT = 100  # categories of a column
WITH_UNIT = r"^\s*([+-]?[\d.,]*\d)\s*([^\d\s.,+-][^\d]{0,11}|[a-z]+[23])\s*$"
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|idx)|^(index|row|no|nr|row ?(names?|number)))$|[a-z](Id|ID)$")

Column = dict[str, Any]  # name, and either categories or mean, std and has_missing; dates add date_format, and so on
Values = Any  # floats with NaN for gaps, or a pd.Categorical with "" for them


class Typing:
    """Reads one file's columns. Cells that are not what their column needs go to `problems`."""

    def __init__(
        self, table: Table, decimal: str, missing: Sequence[str], problems: list[str], date_formats: Sequence[str] = ()
    ) -> None:
        self.table = table
        self.decimal = decimal
        self.problems = problems
        self.gap_values = missing
        pairs = (given.rpartition("=") for given in date_formats)
        self.given_formats = {cells.key(name): date_format for name, _, date_format in pairs}

    def missing(self, name: str) -> list[str]:
        """Each of --missing is a value for all columns, or COLUMN=VALUE."""
        values = []
        for given in self.gap_values:
            column, _, value = map(cells.key, given.rpartition("="))
            if column == name or column not in self.table.columns:
                values.append(value if column == name else cells.key(given))
        return values

    def distinct(self, name: str) -> tuple[pd.Series, np.ndarray, np.ndarray]:
        """The different texts, which of them are gaps, and which of them each row has."""
        encoded = self.table.columns[name].combine_chunks().dictionary_encode()
        texts = encoded.dictionary.to_pandas()
        gaps = numbers.is_missing(texts) | (texts.map(cells.key).isin(self.missing(name)) if self.gap_values else False)
        return texts, gaps.to_numpy(), encoded.indices.to_numpy()

    def report(self, name: str, wrong: np.ndarray, kind: str) -> None:
        rows = np.flatnonzero(wrong)
        for row in rows[:MOST_LISTED].tolist():
            cell = self.table.columns[name][row].as_py()[:40]
            self.problems.append(f"{self.table.place(row)}, column {name}: '{cell}' is not {kind}")

    def is_numeric(self, name: str) -> bool:
        if self.table.plain_numbers(name, self.decimal) is not None:
            return True
        texts, gaps, rows = self.distinct(name)
        is_number = numbers.plain_numbers(texts, self.decimal).notna().to_numpy() & ~gaps
        return 2 * is_number[rows].sum() >= (~gaps)[rows].sum()

    def unit(self, name: str) -> str | None:
        """As in `74 hp`, if that is how most cells are. A few texts with several endings are categories."""
        texts, gaps, rows = self.distinct(name)
        units = texts[~gaps].head(1000).str.extract(WITH_UNIT)[1].str.strip()
        if units.nunique() > 1 and len(texts) <= min(MOST_ONE_HOT, len(rows) / 2):
            return None
        if len(units) > 10 and units.notna().mean() > 0.9 and (units == units.mode()[0]).mean() > 0.5:
            return units.mode()[0]
        return None

    def has_leading_zeros(self, name: str) -> bool:
        """A postcode has them, and an amount has not."""
        values = self.table.plain_numbers(name, self.decimal)
        if values is not None and (np.floor(values) < values).any():
            return False
        return bool(pc.any(pc.match_substring_regex(self.table.columns[name], r"^\s*0\d+\s*$")).as_py())

    def is_named_as_id(self, name: str) -> bool:
        return bool(ID_NAME.search(self.table.spellings[name]))

    def is_id(self, name: str) -> bool:
        """In the first file, since the next may count from 1 again."""
        values = self.table.plain_numbers(name, self.decimal)
        if values is None or (np.floor(values) != values).any():
            return False
        values = values[: self.table.last_rows()[0] + 1]
        if len(values) < 20:
            return False
        if self.is_named_as_id(name):
            return len(np.unique(values)) == len(values)
        return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())

    def numbers(self, name: str, unit: str = "") -> np.ndarray:
        if (values := self.table.plain_numbers(name, self.decimal)) is None:
            texts, gaps, rows = self.distinct(name)
            texts = texts.str.strip().str.removesuffix(unit)
            parsed = np.where(gaps, np.nan, numbers.parse(texts, self.decimal))
            self.report(name, (np.isnan(parsed) & ~gaps)[rows], f"a number in {unit}" if unit else "a number")
            values = parsed[rows]
        if missing := self.missing(name):
            return np.where(np.isin(values, numbers.parse(pd.Series(missing, dtype=str), ".")), np.nan, values)
        return values

    def categories(self, name: str, whole_numbers: bool, words_are_values: bool = False) -> pd.Categorical:
        """With `whole_numbers`, 1.0 is the category 1: a writer adds the zero once the column has a gap.
        With `words_are_values`, NA may be North America, so only an empty cell and --missing make a gap."""
        texts, gaps, rows = self.distinct(name)
        missing = self.missing(name)
        if words_are_values:
            gaps = texts.map(cells.key).isin(missing).to_numpy()
        keys = [cells.without_zero_fraction(key) if whole_numbers else key for key in map(cells.key, texts)]
        return pd.Categorical(["" if gap or key in missing else key for key, gap in zip(keys, gaps)])[rows]

    def date_texts(self, name: str) -> pd.Series:
        """The different ones that may be dates."""
        values = self.table.plain_numbers(name, self.decimal)
        if values is not None and not dates.may_be_compact(values):
            return pd.Series([], dtype=str)
        texts, gaps, _ = self.distinct(name)
        return texts[~gaps & ~texts.str.contains(OPEN_END)].str.strip()

    def date_formats(self, name: str) -> list[str]:
        if name in self.given_formats:
            return [self.given_formats[name]]
        texts = self.date_texts(name)
        return dates.formats(texts) if len(texts) else []

    def date_format(self, name: str) -> str | None:
        """Of a column that is used, so dates that cannot be read for sure stop the run."""
        formats = self.date_formats(name)
        texts = self.date_texts(name)
        column = f"{self.table.origin}, column {name}"
        if len(formats) > 1:
            flags = " or ".join(f"--date-format '{name}={each}'" for each in formats[:2])
            raise UserError(
                f"{column}: dates such as '{texts.iloc[0]}' may give the day or the month first. Pass {flags}"
            )
        if formats and dates.century_gap(days_since_1970(texts, formats[0]), formats[0]) is not None:
            raise UserError(
                f"{column}: its years have two digits and lie on both sides of 1969, so 68 would be read as 2068. "
                f"Save them with four digits, or pass --drop '{name}'."
            )
        if not formats and len(texts) and (examples := dates.mixed_spellings(texts)):
            raise UserError(
                f"{column}: its dates have several spellings, as in {a_few(examples, 3)}. Save them all as 2024-01-31, "
                f"or pass --drop '{name}'. If one format does fit, pass --date-format '{name}=FORMAT'."
            )
        return formats[0] if formats else None

    def days(self, name: str, date_format: str) -> np.ndarray:
        texts, gaps, rows = self.distinct(name)
        gaps = gaps | texts.str.contains(OPEN_END).to_numpy()
        days = days_since_1970(texts.str.strip(), date_format)
        days = np.where(gaps, np.nan, np.where(np.isnan(days), days_since_1970(texts.str.strip(), "ISO8601"), days))
        self.report(name, (np.isnan(days) & ~gaps)[rows], f"a date in the form {date_format}")
        return days[rows]

    def read(self, column: Column) -> Values:
        if "categories" in column:
            reading = column.get("whole_numbers", False), column.get("words_are_values", False)
            return self.categories(column["name"], *reading)
        if "date_format" in column:
            return self.days(column["name"], column["date_format"])
        return self.numbers(column["name"], column.get("unit", ""))
