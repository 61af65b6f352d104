"""The column of a table that its hold-out must follow, if there is one."""

import re

import numpy as np

from common.data.read_options import ReadOptions
from common.data.tables import cells
from common.data.tables.columns import Column, Typing
from common.errors import UserError

FEWEST_GROUPS = 10
YEAR_NAME = re.compile(r"(?<![a-z])(years?|yr|jahr|año|année|season)(?![a-z])")
TIME_NAME = re.compile(r"date|timestamp|(?<![a-z])(day|week|month|quarter|period|time|trend|t)(?![a-z])")


def key_column(typing: Typing, options: ReadOptions, may_ask: bool) -> tuple[str, Column] | None:
    """Either "group" or "order", and how to read that column."""
    name = cells.key(options.order_by or options.group_by or "none")
    if name != "none":
        if options.is_scoring and name not in typing.table.columns:
            return None
        cells.check_header(typing.table.header, typing.table.origin, [name])
        if not options.order_by:
            return "group", {"name": name, "categories": [], "whole_numbers": True, "words_are_values": True}
        date_format = typing.date_format(name)
        return "order", {"name": name} | ({"date_format": date_format} if date_format else {})
    if options.group_by:
        return None
    names = [name for name in typing.table.columns if name != cells.key(options.target)]
    times = [found for name in names if (found := ordered_times(typing, name))]
    # Dates are finer than years, and months or days may begin again in each year.
    time, restarts = min(times, key=lambda each: rank_of(each[0]), default=(None, 0))
    if may_ask and (not time or restarts):
        for name in names:
            groups = count_runs(typing, name)
            if groups and (not time or 2 * restarts > groups):
                period = name if typing.is_numeric(name) else "COLUMN"
                if time:
                    period = time["name"]
                raise UserError(
                    f"in {typing.table.origin}, each of the {groups:,} values of the column {name} has its rows "
                    "together, as a subject's or a period's are. A random hold-out would flatter the score. To score "
                    f"on new subjects, pass --group-by '{name}'. To score on the latest rows, pass --order-by "
                    f"'{period}'. For a random hold-out, pass --group-by none."
                )
    return ("order", time) if time else None


def rank_of(time: Column) -> tuple[bool, bool]:
    return "date_format" not in time, not YEAR_NAME.search(time["name"])


def ordered_times(typing: Typing, name: str) -> tuple[Column, int] | None:
    """A column of dates, years or numbered days that is mostly in order, and how often it begins again."""
    column: Column = {"name": name}
    is_named = YEAR_NAME.search(name) or TIME_NAME.search(name)
    if date_formats := typing.date_formats(name):
        readings = [column | {"date_format": each} for each in date_formats]
    else:
        readings = [column] if is_named and typing.is_numeric(name) else []
    for column in readings:
        values = typing.read(column)
        values = values[~np.isnan(values)]
        steps = np.diff(values)
        restarts, advances = sorted([int((steps < 0).sum()), int((steps > 0).sum())])
        fewest = 3 if YEAR_NAME.search(name) else 5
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
