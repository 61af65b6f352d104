"""Opening a user's text file in whichever encoding it was saved."""

from pathlib import Path
from typing import TextIO

import charset_normalizer

from common.errors import UserError

# Among all encodings, a few accents are too little to go by, and the guess is often wrong.
_LIKELY = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    with path.open("rb") as file:
        if file.read(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise UserError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    match = charset_normalizer.from_path(
        path, cp_isolation=[encoding] if encoding else _LIKELY, threshold=1e9 if encoding else 1.0
    ).best()
    if match is None:
        raise UserError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
            "Name its encoding, as in --encoding cp1251, or save it as UTF-8."
        )
    return path.open(encoding=encoding or match.encoding.replace("utf_8", "utf_8_sig"), newline="")
