"""Files that a tool writes for the user. It replaces only what it has written there itself, and nobody has edited.

A CSV file or a mask has no room for a mark, so the checksums of what was written are kept in the cache.
"""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from common.accelerator import checksum, writing
from common.data.cache import cache_root, fingerprint
from common.errors import UserError, refuse_if_any

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-][$€£¥]?[\d,.]*\d\.?([eE][+-]?\d+| ?%|[KkMB])?")
FORMULA_IN_ROW = re.compile(rf"\0(?={FORMULA.pattern})(?!{SIGNED_NUMBER.pattern}\0)")


def refuse_foreign(paths: Iterable[Path], overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    existing = [path for path in paths if path.exists()]
    read = {path.resolve() for path in inputs}
    clashes = [str(path) for path in existing if path.resolve() in read]
    refuse_if_any(clashes, "the output would overwrite the input. Choose another --output:")
    foreign = [str(path) for path in existing if not (overwrite or path.is_file() and receipt(path, path).exists())]
    refuse_if_any(
        foreign, "these are not earlier outputs, and may be yours. Choose another --output, or pass --overwrite:"
    )


def receipt(path: Path, content: Path) -> Path:
    return cache_root() / "written" / fingerprint([path.resolve(), checksum(content.open("rb"))])


@contextlib.contextmanager
def writing_output(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}.") from None
    with writing(path) as partial:
        yield partial
        with contextlib.suppress(OSError):  # the cache may be read-only, and the next time then needs --overwrite
            (mark := receipt(path, partial)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def write(path: Path, content: bytes) -> None:
    with writing_output(path) as partial:
        partial.write_bytes(content)


def write_csv(path: Path, rows: Iterable[list[Any]]) -> None:
    with (
        writing_output(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(as_texts, rows))


def as_texts(row: list[Any]) -> list[str]:
    """One search of the whole row is far quicker than a match for each cell."""
    texts = list(map(str, row))
    return list(map(as_text, texts)) if FORMULA_IN_ROW.search("\0".join(["", *texts, ""])) else texts


def as_text(cell: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    text = str(cell)
    return f"'{text}" if FORMULA.match(text) and not SIGNED_NUMBER.fullmatch(text) else text
