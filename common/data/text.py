"""Opening a user's text file. No detector reads other encodings reliably, so they must be named."""

import codecs
import contextlib
from pathlib import Path
from typing import TextIO

from common.errors import UserError

MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """As UTF-8, or as its byte-order mark says. `encoding` is for a file that is neither."""
    with path.open("rb") as file:
        start = file.read(4)
    unicode = next((name for name, marks in MARKS.items() if start.startswith(marks)), "utf-8-sig")
    for name in filter(None, [unicode, encoding]):
        with contextlib.suppress(UnicodeError), path.open(encoding=name) as text:
            if all("\0" not in piece for piece in iter(lambda: text.read(2**20), "")):  # noqa: B023
                return path.open(encoding=name, newline="")
    raise UserError(
        f"{path} is not text in {encoding or 'UTF-8'}. Name its encoding, as in --encoding cp1252 for Excel's files in "
        "Western languages, or save it as CSV in UTF-8 if it is an archive, or another workbook than .xlsx."
    )
