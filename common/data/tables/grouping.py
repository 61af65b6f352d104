"""The column of a table that its hold-out must follow, if there is one."""

import numpy as np

from common.data.read_options import ReadOptions
from common.data.tables import cells
from common.data.tables.columns import Column, Typing
from common.errors import UserError

FEWEST_GROUPS = 20


def key_column(typing: Typing, options: ReadOptions) -> tuple[str, Column] | None:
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
    for name in typing.table.columns:
        if column := ordered_dates(typing, name):
            return "order", column
    for name in typing.table.columns:
        if name != cells.key(options.target) and not options.is_scoring and (groups := count_runs(typing, name)):
            raise UserError(
                f"in {typing.table.origin}, each of the {groups:,} values of the column {name} has its rows together, "
                "as a subject's or a period's are. A random hold-out would then flatter the score. To score on new "
                f"ones, pass --group-by '{name}'. For a random hold-out, pass --group-by none."
            )
    return None


def ordered_dates(typing: Typing, name: str) -> Column | None:
    if not any(cells.DATE.search(each.as_py()) for each in typing.table.columns[name][:5]):
        return None
    quiet = Typing(typing.table, typing.decimal, [], [])
    for date_format in quiet.date_formats(name):
        steps = np.diff(days := quiet.days(name, date_format))
        is_monotonic = (steps >= 0).all() or (steps <= 0).all()
        if is_monotonic and len(np.unique(days)) > 4:
            return {"name": name, "date_format": date_format}
    return None


def count_runs(typing: Typing, name: str) -> int:
    """How many values the column has, if each is in one run of several rows. The first rows rule most columns out."""
    column = typing.table.columns[name]
    for part in column[:200], column:
        numbers = part.combine_chunks().dictionary_encode().indices.to_numpy()
        if (np.diff(numbers) < 0).any() or numbers[-1] + 1 == len(numbers):
            return 0
    return int(numbers[-1]) + 1 if FEWEST_GROUPS <= numbers[-1] + 1 <= len(numbers) / 1.5 else 0
