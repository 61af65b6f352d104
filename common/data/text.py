"""Opening a user's text file in whichever encoding it was saved."""

import codecs
from pathlib import Path
from typing import TextIO

from common.errors import UserError

MARKS = [  # UTF-32's first, since one starts with UTF-16's
    *((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")),
    *((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")),
]


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    candidates = [encoding for mark, encoding in MARKS if start.startswith(mark)][:1]
    if not candidates and start.count(0) > len(start) / 4:
        candidates = ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
    for encoding in candidates or ["utf-8-sig", "cp1252"]:
        try:
            with path.open(encoding=encoding) as text:
                while text.read(2**20):  # all of it: the first accent may be on the last line
                    pass
            return path.open(encoding=encoding, newline="")
        except UnicodeError:
            continue
    raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
