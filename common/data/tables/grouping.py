"""The column of a table that its hold-out must follow, if there is one."""

import copy
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from common.data.read_options import ReadOptions
from common.data.tables import cells, dates
from common.data.tables.columns import Column, Typing, Values
from common.errors import UserError

FEWEST_GROUPS = 10
LEAST_REPEATS = 0.05  # of the rows, for an id to be asked about
YEAR_NAME = re.compile(r"(?<![a-z])(years?|yr|jahr|año|année|season)(?![a-z])")
TIME_NAME = re.compile(
    r"(?<![a-z])(dates?|datetime|timestamp|day|week|month|quarter|period|time|trend|t)(?![a-z])"
    r"|(?<!candi)date$"  # as in SALEDATE, where nothing parts the words
)


@dataclass
class Key:
    column: Column | None = None  # how to read it
    order: str | None = None  # its name, if it is a time and no group
    subject: str | None = None  # the column for each of whose values the time begins again
    is_named: bool = False  # by --order-by

    def read(self, typing: Typing) -> Values:
        """Where the model gets this column too, the reader has judged its cells. A dropped one stops nothing."""
        if not self.column:
            return None
        if not self.is_named:
            typing = copy.copy(typing)
            typing.problems = []
        values = typing.read(self.column)
        gap = dates.century_gap(values, self.column["date_format"]) if "date_format" in self.column else None
        return values if gap is None else np.where(values > gap, values - dates.CENTURY, values)


def find_key(typing: Typing, options: ReadOptions, may_ask: bool) -> Key:
    name = cells.key(options.order_by or options.group_by or "none")
    if name != "none":
        if options.is_scoring and name not in typing.table.columns:
            return Key()
        cells.check_header(typing.table.header, typing.table.origin, [name])
        typing.table.refuse_repeated([name])
        if not options.order_by:
            return Key({"name": name, "categories": [], "whole_numbers": True, "words_are_values": True})
        date_format = typing.date_format(name)
        return Key({"name": name} | ({"date_format": date_format} if date_format else {}), name, is_named=True)
    if options.group_by:
        return Key()
    names = [name for name in typing.table.columns if name != cells.key(options.target)]
    times = [found for name in names if (found := ordered_times(typing, name))]
    if not times:
        if may_ask:
            refuse_related_rows(typing, names, cells.key(options.target))
        return Key()
    # Dates are finer than years, and months or days may begin again in each year.
    time, restarts = min(times, key=lambda each: rank_of(each[0]))
    if not restarts:
        return Key(time, time["name"])
    for name in names:
        groups = count_runs(typing, name)
        if not 0 < groups < 2 * restarts:
            continue
        if share_a_calendar(typing, time, groups):
            return Key(time, time["name"], subject=name)
        if may_ask:
            raise question(typing, name, in_runs(name, groups), time["name"])
    return Key(time, time["name"])


def share_a_calendar(typing: Typing, time: Column, subjects: int) -> bool:
    """As shops do, whose next weeks are wanted. Patients have dates of their own, and a study counts days or years."""
    if "date_format" not in time:
        return False
    different, _, rows = typing.distinct(time["name"])
    return len(rows) / len(different) > subjects / 2


def refuse_related_rows(typing: Typing, names: list[str], target: str) -> None:
    for name in names:
        if groups := count_runs(typing, name):
            raise question(typing, name, in_runs(name, groups), name if typing.is_numeric(name) else "COLUMN")
    for name in names:
        if repeats := count_repeats_of_id(typing, name, target):
            finding = f"the column {name} looks like an id, and {repeats:,} rows repeat that of another"
            raise question(typing, name, finding, "COLUMN")


def in_runs(name: str, groups: int) -> str:
    return f"each of the {groups:,} values of the column {name} has its rows together, as a subject's or a period's are"


def question(typing: Typing, name: str, finding: str, period: str) -> UserError:
    return UserError(
        f"in {typing.table.origin}, {finding}. A random hold-out would flatter the score. To score on new subjects, "
        f"pass --group-by '{name}'. To score on the latest rows, pass --order-by '{period}'. For a random hold-out, "
        "pass --group-by none."
    )


def count_repeats_of_id(typing: Typing, name: str, target: str) -> int:
    """An id is named as one, or is a text that differs in most rows and all but fixes the target."""
    is_named = typing.is_named_as_id(name)
    if not is_named and typing.table.plain_numbers(name, typing.decimal) is not None:
        return 0
    _, gaps, ids = typing.distinct(name)
    is_filled = ~gaps[ids]
    different = int((~gaps).sum())
    least = max(3, LEAST_REPEATS * len(ids))
    if different < FEWEST_GROUPS or is_filled.sum() - different < least:
        return 0
    if not is_named:
        if 2 * different <= is_filled.sum() or typing.is_numeric(name) or typing.date_formats(name):
            return 0
        ranks = pd.Series(typing.numbers(target)[is_filled]).rank()
        if not ranks.groupby(ids[is_filled]).var().mean() < ranks.var() / 10:
            return 0
    # Equal rows stay on one side as it is.
    repeats = len(pa.table(typing.table.columns).filter(is_filled).to_pandas().drop_duplicates()) - different
    return repeats if repeats >= least else 0


def rank_of(time: Column) -> tuple[bool, bool]:
    return "date_format" not in time, not YEAR_NAME.search(time["name"])


def ordered_times(typing: Typing, name: str) -> tuple[Column, int] | None:
    """A column of dates, years or numbered days that is mostly in order, and how often it begins again."""
    column: Column = {"name": name}
    words = cells.key(re.sub(r"([a-z])([A-Z])", r"\1 \2", typing.table.spellings[name]))  # as in OrderDate
    is_named = YEAR_NAME.search(words) or TIME_NAME.search(words)
    if date_formats := typing.date_formats(name):
        readings = [column | {"date_format": each} for each in date_formats]
    else:
        readings = [column] if is_named and typing.is_numeric(name) else []
    for column in readings:
        values = typing.read(column)
        values = values[~np.isnan(values)]
        steps = np.diff(values)
        restarts, advances = sorted([int((steps < 0).sum()), int((steps > 0).sum())])
        fewest = 3 if YEAR_NAME.search(words) else 5
        if 3 * restarts <= advances and len(np.unique(values)) >= fewest:
            goes_round = values.max() <= 12 if "month" in name else restarts and values.max() in (6, 7, 31)
            if date_formats or not goes_round:  # as the day of the month does
                return column, restarts
    return None


def count_runs(typing: Typing, name: str) -> int:
    """How many values the column has, if each is in one run of several rows. The first rows rule most columns out."""
    column = typing.table.columns[name]
    for part in column[:200], column:
        numbers = part.combine_chunks().dictionary_encode().indices.to_numpy()
        if (np.diff(numbers) < 0).any() or numbers[-1] + 1 == len(numbers):
            return 0
    return int(numbers[-1]) + 1 if FEWEST_GROUPS <= numbers[-1] + 1 <= len(numbers) / 1.5 else 0
