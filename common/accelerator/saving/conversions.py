"""Dates, durations, pandas's tables and arrays of other things than numbers, as plain data and back."""

import datetime
from typing import Any

import numpy as np

TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}
INDEXES = ("Index", "RangeIndex", "DatetimeIndex", "TimedeltaIndex", "CategoricalIndex")


def as_plain(value: Any) -> tuple[str, Any] | None:
    """Its kind and its content, which may hold more such values."""
    kind = type(value).__name__
    if type(value) in TIMES.values():
        return kind, value.isoformat()
    if type(value) is datetime.timedelta:
        return kind, (value.days, value.seconds, value.microseconds)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return "ndarray", [np.lib.format.dtype_to_descr(value.dtype), value.shape, value.ravel().tolist()]
    if not type(value).__module__.startswith("pandas"):
        return None
    if kind in ("Timestamp", "Timedelta", "NaTType", "NAType"):
        return kind, str(value)
    if kind == "DataFrame":
        return kind, [value.index, value.columns, [{str(name): column_of(each)} for name, each in value.items()]]
    if kind == "Series":
        return kind, [value.index, value.name, column_of(value)]
    if kind == "MultiIndex":
        return kind, [value.get_level_values(level) for level in range(value.nlevels)]
    return ("Index", [value.name, column_of(value)]) if kind in INDEXES else None


def column_of(values: Any) -> list[Any]:
    if values.dtype == "category":
        return ["category", values.array.codes, values.dtype.categories, values.dtype.ordered]
    return [str(values.dtype), values.to_numpy(None if isinstance(values.dtype, np.dtype) else object)]


def from_plain(kind: str, content: Any) -> Any:
    if kind in TIMES:
        return TIMES[kind].fromisoformat(content)
    if kind == "timedelta":
        return datetime.timedelta(*content)
    if kind == "ndarray":
        layout, shape, items = content
        return np.fromiter(items, np.lib.format.descr_to_dtype(layout)).reshape(shape)[()]
    return pandas_value(kind, content)


def pandas_value(kind: str, content: Any) -> Any:
    import pandas as pd  # slow, and only a script that uses it gets here

    def series(dtype: str, values: Any, *categories: Any) -> Any:
        return (
            pd.Series(pd.Categorical.from_codes(values, *categories)) if categories else pd.Series(values, dtype=dtype)
        )

    if kind == "DataFrame":
        index, names, columns = content
        unnamed = [series(*column) for named in columns for column in named.values()]
        return pd.DataFrame(dict(enumerate(unnamed)), range(len(index))).set_axis(index).set_axis(names, axis=1)
    if kind == "Series":
        index, name, column = content
        return series(*column).set_axis(index).rename(name)
    if kind == "Index":
        name, column = content
        values = series(*column)
        return pd.Index(values, values.dtype, name=name, tupleize_cols=False)
    if kind == "MultiIndex":
        return pd.MultiIndex.from_arrays(content)
    if kind == "NAType":
        return pd.NA
    return pd.Timedelta(content) if kind == "Timedelta" else pd.Timestamp(content)
