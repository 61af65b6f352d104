"""Dates in any spelling that pandas reads in one format."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

OPEN_END = r"^\s*9999-|^9999\d{4}$|[/.-]9999(?: |$)"  # a date that stands for none yet
SHORT_YEAR = re.compile(r"^(\d\d?[/.]\d\d?[/.]|(?:\d\d?-)?[A-Za-z]+-)(\d\d)\b")
ORDINAL = r"(\d|%d)(?:st|nd|rd|th)\b"
CENTURY = 36525  # days
COMPACT = "%Y%m%d"
MONTH_AND_YEAR = re.compile(r"[A-Za-z]+\W+\d+")


def formats(texts: pd.Series) -> list[str]:
    """Those that fit the most of these different texts, if that is most of them. Several, if they cannot be told."""
    examples = some_of(texts)
    if examples.str.fullmatch(r"(19|20)\d{6}(\.0)?").all():
        return [COMPACT] if np.isfinite(days_since_1970(texts, COMPACT)).mean() > 0.95 else []
    guessed = guessed_formats(examples)
    guessed = ["ISO8601", *guessed] if guessed else []
    likely = [each for each in guessed if np.isfinite(days_since_1970(examples, each)).mean() > 0.8]
    readings = {each: days_since_1970(texts, each) for each in likely}
    fits = {each: np.isfinite(days).sum() for each, days in readings.items()}
    best = [each for each in fits if fits[each] == max(fits.values())]
    if len(best) < 2 or best[0] == "ISO8601" or np.array_equal(readings[best[0]], readings[best[1]], equal_nan=True):
        return best[:1]
    # The firsts of all months, over several years, are not the first twelve days of each January.
    gaps = {each: np.nanmax(np.diff(np.sort(readings[each])), initial=0) for each in best}
    return [min(gaps, key=gaps.__getitem__)] if min(gaps.values()) == 31 and max(gaps.values()) > 350 else best


def may_be_compact(numbers: np.ndarray) -> bool:
    """As 20200227 is."""
    return bool(19000101 <= np.fmin.reduce(numbers) <= 20991231)


def mixed_spellings(texts: pd.Series) -> list[str]:
    """An example of each, if most of these texts are dates under one format or another."""
    rest = examples = some_of(texts)
    found = []
    for each in guessed_formats(examples):
        fits = np.isfinite(days_since_1970(rest, each))
        found += rest[fits].head(1).tolist()
        rest = rest[~fits]
    return found if len(found) > 1 and len(rest) < 0.2 * len(examples) else []


def century_gap(days: np.ndarray, date_format: str) -> float | None:
    """Two-digit years are read as 1969 to 2068. The day after which they had better lie a century earlier, if any."""
    days = np.unique(days[np.isfinite(days)])
    if "%y" not in date_format or len(days) < 2:
        return None
    gaps = np.diff(days)
    return float(days[gaps.argmax()]) if gaps.max() > days[0] + CENTURY - days[-1] else None


def some_of(texts: pd.Series) -> pd.Series:
    return texts.iloc[:: 1 + len(texts) // 100]


def guessed_formats(examples: pd.Series) -> list[str]:
    return list(dict.fromkeys(each for text in examples.iloc[:: 1 + len(examples) // 20] for each in guesses(text)))


def guesses(text: str) -> Iterator[str]:
    """pandas guesses only from a text with a plain day and a century, and with an hour from 1 to 11 before noon."""
    text = re.sub(ORDINAL, r"\1", text)
    text = re.sub(r"\b12(:[\d:.]+ ?[AP]M)", r"11\1", text).replace("PM", "AM")
    day = "15 " if MONTH_AND_YEAR.fullmatch(text) else ""
    whole, is_short = SHORT_YEAR.subn(r"\g<1>20\2", text)
    for day_first in False, True:
        with warnings.catch_warnings(action="ignore"):
            found = guess_datetime_format(day + whole, day_first) if len(text) < 50 else None
        if found and re.search("%[mbB]", found) and "%Y" in found and not re.match(r"%Y\W?%d", found):
            found = found.removeprefix("%d ") if day else found
            yield found.replace("%Y", "%y") if is_short else found


def days_since_1970(texts: pd.Series, date_format: str) -> np.ndarray:
    if date_format == COMPACT:
        texts = texts.str.removesuffix(".0")  # a writer adds it once the column has a gap
    texts = texts.str.replace(ORDINAL, r"\1", regex=True)
    date_format = re.sub(ORDINAL, r"\1", date_format)
    moments = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    elapsed = moments - pd.Timestamp(0, tz="UTC").as_unit("s")
    return (elapsed / pd.Timedelta(days=1).as_unit("s")).to_numpy(float, na_value=np.nan)
