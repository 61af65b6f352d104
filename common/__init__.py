"""What the scripts share. Nothing here imports a script."""

from typing import TYPE_CHECKING, Any

from common._core.processes import machine  # noqa: F401  (notes the launcher's process id, before the slow imports)

if TYPE_CHECKING:
    from common._core.accelerator import Accelerator

__all__ = ["Accelerator"]


def __getattr__(name: str) -> Any:
    """torch is imported only on first use, so that --help answers at once."""
    if name != "Accelerator":
        raise AttributeError(name)
    from common._core.accelerator import Accelerator

    return Accelerator
