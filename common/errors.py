"""How a user's mistake ends the program."""

import sys
from collections.abc import Sequence

MOST_LISTED = 20


class UserError(SystemExit):
    """Exits with status 1 and a message that stands out above the launcher's report, without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"\n{'=' * 80}\nERROR: {message}\n{'=' * 80}")
        self.message = message


def refuse_if_any(problems: Sequence[str], heading: str) -> None:
    if problems:
        more = [f"and {len(problems) - MOST_LISTED:,} more"] if len(problems) > MOST_LISTED else []
        raise UserError("\n  ".join([heading, *problems[:MOST_LISTED], *more]))


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)
