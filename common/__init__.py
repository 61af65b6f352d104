"""What the scripts share. Nothing here imports a script."""

from typing import TYPE_CHECKING, Any

from common import accelerator

if TYPE_CHECKING:
    from common.accelerator.accelerator import Accelerator

__all__ = ["Accelerator"]


def __getattr__(name: str) -> Any:
    """torch is imported only on first use, so that --help answers at once."""
    if name != "Accelerator":
        raise AttributeError(name)
    return accelerator.Accelerator
