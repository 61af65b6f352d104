"""What verify.py is made of. It watches the core through `_core/observer.py`, and replaces none of its methods."""

from .checks import verify

__all__ = ["verify"]
