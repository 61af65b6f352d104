"""A message for the user, with no traceback, printed once on each machine."""

from common.accelerator import MOST_LISTED, UserError, a_few, refuse_if_any, warn

__all__ = ["MOST_LISTED", "UserError", "a_few", "refuse_if_any", "warn"]
