"""Numbers as people type them: decimal commas, thousands separators, currency signs, gaps."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import UserError

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "–", "—", "--", "?", "."}
DECORATION = "^[$€£¥] ?| ?[$€£¥]$|^'"


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.strip().str.lower().isin(MISSING)


def plain_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Each number respelt with a decimal point and nothing else; NaN for every other cell."""
    text = cells.str.replace("[\xa0\u202f\u2009]", " ", regex=True).str.strip().str.replace("−", "-")
    text = text.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace("^-[$€£¥]", "-", regex=True)
    for suffix, exponent in ("[Kk]", "e3"), ("M", "e6"), ("B", "e9"):  # as in $56.7M
        text = text.str.replace(rf"^([$€£¥] ?[\d.,]+){suffix}$", rf"\1{exponent}", regex=True)
    text = text.str.replace(DECORATION, "", regex=True)
    group = "[ '’,]" if decimal == "." else "[ '’.]"
    digits = rf"(?:[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[0-9]+)"
    valid = text.str.fullmatch(rf"[+-]?(?:{digits}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+| ?%)?")
    return text.str.replace(group, "", regex=True).str.replace(",", ".").str.replace("%", "e-2").where(valid)


def with_decimal_point(cells: pd.Series) -> pd.Series:
    """Bare numbers that have a decimal comma are respelt, and every other cell stays."""
    return plain_numbers(cells, ",").where(cells.str.fullmatch(r"[\s\d.,eE+-]+")).fillna(cells)


def parse(cells: pd.Series, decimal: str) -> np.ndarray:
    values = plain_numbers(cells, decimal).astype("float64").to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def likelier_mark(texts: pa.ChunkedArray, lines: np.ndarray, delimiter: str, origin: str) -> str:
    """The decimal mark under which more cells are numbers. Where both fit but disagree, only the user knows.

    `texts` holds one column after another.
    """

    def has(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())

    # Two short cuts, for a folder of thousands of files: no cell speaks for the other mark.
    thousands = r"\d\.\d{3}" if delimiter == ";" else r"\d\.\d{3}[. '’]\d"
    if not has(rf"\d,|,\d|{thousands}"):
        return "."
    if delimiter == ";" and has(r"^-?\d+,\d+$") and not has(r"^[^.]*(\d\.|\.\d)[^.]*$|,\d{3}[, '’]"):
        return ","
    cells = texts.to_pandas().set_axis(np.resize(lines, len(texts)))
    point = parse(cells, ".")
    comma = parse(cells, ",")
    if lead := np.isnan(comma).sum() - np.isnan(point).sum():
        return "." if lead > 0 else ","
    doubtful = cells[np.abs(point - comma) > 0]
    marks = {mark for mark in ".," if doubtful.str.contains(mark, regex=False).any()}
    if marks <= {"."} and (delimiter != ";" or not marks):
        return "."
    if marks == {","} and delimiter == ";":
        return ","
    raise UserError(
        f"{origin}, line {doubtful.index[0]}: '{doubtful.iloc[0]}' may have a decimal mark or a thousands separator. "
        "Say which mark is the decimal one: --decimal . or --decimal ,"
    )
