"""What the scripts share. Nothing here imports a script."""

import runpy
import sys
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common._core.processes import machine  # noqa: F401  (notes the launcher's process id, before the slow imports)
from common._moved import OldPaths

if TYPE_CHECKING:
    from common._core.accelerator import Accelerator

__all__ = ["Accelerator"]
_TEMPLATE_CHECKSUM = 2843710227  # of scripts/template.py; a test keeps it current

sys.meta_path.insert(0, OldPaths())  # type: ignore[arg-type]


def run_earlier_template(file: str) -> None:
    """scripts/template.py once had the shipped scripts' flags. If `file` is ours, unedited, and is given a flag that
    only that template had, this runs that template and exits."""
    source = Path(file).read_bytes().replace(b"\r\n", b"\n")
    flags = [word.partition("=")[0] for word in sys.argv[1:] if word.startswith("--") and word != "--help"]
    if zlib.crc32(source) == _TEMPLATE_CHECKSUM and any(
        f'add_argument("{flag}'.encode() not in source for flag in flags
    ):
        runpy.run_module("common.scripts.template", run_name="__main__")
        sys.exit(0)


def __getattr__(name: str) -> Any:
    """torch is imported only on first use, so that --help answers at once."""
    if name != "Accelerator":
        raise AttributeError(name)
    from common._core.accelerator import Accelerator

    return Accelerator
