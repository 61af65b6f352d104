"""What the scripts share. Nothing here imports a script."""

import io
import sys
from typing import TYPE_CHECKING, Any

from common import accelerator

if TYPE_CHECKING:
    from common.accelerator.accelerator import Accelerator

__all__ = ["Accelerator"]

# A terminal that is not UTF-8 would end a run at the first sign that it cannot show.
if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
    sys.stdout.reconfigure(errors="backslashreplace")


def __getattr__(name: str) -> Any:
    """torch is imported only on first use, so that --help answers at once."""
    if name != "Accelerator":
        raise AttributeError(name)
    return accelerator.Accelerator
