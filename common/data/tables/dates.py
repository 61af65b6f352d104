"""Dates in any spelling that pandas reads in one format."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

OPEN_END = r"^\s*9999-|[/.-]9999(?: |$)"  # a date that stands for none yet
SHORT_YEAR = re.compile(r"^(\d\d?[/.]\d\d?[/.]|(?:\d\d?-)?[A-Za-z]+-)(\d\d)\b")
MONTH_AND_YEAR = re.compile(r"[A-Za-z]+\W+\d+")


def formats(texts: pd.Series) -> list[str]:
    """Those that fit the most of these different texts, if that is most of them. Several, if they cannot be told."""
    examples = texts.iloc[:: 1 + len(texts) // 100]
    guessed = dict.fromkeys(each for text in examples.iloc[::10] for each in guesses(text))
    guessed = {"ISO8601": None} | guessed if guessed else {}
    likely = [each for each in guessed if np.isfinite(days_since_1970(examples, each)).mean() > 0.8]
    readings = {each: days_since_1970(texts, each) for each in likely}
    fits = {each: np.isfinite(days).sum() for each, days in readings.items()}
    best = [each for each in fits if fits[each] == max(fits.values())]
    if len(best) < 2 or best[0] == "ISO8601" or np.array_equal(readings[best[0]], readings[best[1]], equal_nan=True):
        return best[:1]
    # The firsts of all months, over several years, are not the first twelve days of each January.
    gaps = {each: np.nanmax(np.diff(np.sort(readings[each])), initial=0) for each in best}
    return [min(gaps, key=gaps.__getitem__)] if min(gaps.values()) == 31 and max(gaps.values()) > 350 else best


def guesses(text: str) -> Iterator[str]:
    """pandas guesses only from a text with a day and a century, and with its hour before noon."""
    day = "15 " if MONTH_AND_YEAR.fullmatch(text) else ""
    whole, is_short = SHORT_YEAR.subn(r"\g<1>20\2", text.replace("PM", "AM"))
    for day_first in False, True:
        with warnings.catch_warnings(action="ignore"):
            found = guess_datetime_format(day + whole, day_first) if len(text) < 50 else None
        if found and re.search("%[mbB]", found) and "%Y" in found and not re.match(r"%Y\W?%d", found):
            found = found.removeprefix("%d ") if day else found
            yield found.replace("%Y", "%y") if is_short else found


def days_since_1970(texts: pd.Series, date_format: str) -> np.ndarray:
    moments = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    elapsed = moments - pd.Timestamp(0, tz="UTC").as_unit("s")
    return (elapsed / pd.Timedelta(days=1).as_unit("s")).to_numpy(float, na_value=np.nan)
