"""What verify.py is made of. It watches a run through `accelerator/observer.py`."""

from .checks import verify

__all__ = ["verify"]
