"""A message for the user, with no traceback, printed once on each machine."""

from common._core.errors import MOST_LISTED, UserError, refuse_if_any, warn

__all__ = ["MOST_LISTED", "UserError", "refuse_if_any", "warn"]
