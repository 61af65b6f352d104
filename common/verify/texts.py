"""The numbers in what a script prints, or writes as text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from common import accelerator

NUMBER = re.compile(r"(?<![\w./])-?\d+(\.\d*)?(e[+-]?\d+)?")
CLOCK_OR_PATH = re.compile(r"<time> ?[a-z/]*|\d+:\d\d(:\d\d)?([.,]\d+)?|\d{4}-\d\d-\d\d|(?<![\w)\]])/\S+")
TIME_UNIT = re.compile(r"\s*(m?s|secs?|seconds|min|minutes|h|[KMG]i?B|\w*/s(ec)?)\b")


class Number(NamedTuple):
    value: float
    rounding: float  # one unit of its last digit; none for a whole number


def numbers_in(text: str) -> Iterator[Number]:
    """Without timings."""
    text = CLOCK_OR_PATH.sub(" 0 s ", text)  # so that a timing's label does not pass on to the next number
    done = 0
    for match in NUMBER.finditer(text):
        label = re.findall(r"\w+", text[done : match.start()])[-3:]
        unit = TIME_UNIT.match(text, match.end())
        done = (unit or match).end()
        if not (unit or accelerator.is_timing(" ".join(label))):
            exponent = int(match[2][1:]) if match[2] else 0
            yield Number(float(match[0]), 10.0 ** (exponent + 1 - len(match[1])) if match[1] else 0)
