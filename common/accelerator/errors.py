"""How a user's mistake ends the program, and how a machine's processes say a thing once."""

import atexit
import functools
import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

MOST_LISTED = 20
LONGEST_LINE = 320
TWO_STAGES = 'For a new stage, make another accelerator: see "Example: two stages" in docs/own-script.md.'
times_said: Counter[str] = Counter()
warned_of: set[str] = set()  # in this run


class UserError(SystemExit):
    """Exits with status 1 and a message that stands out above the launcher's report, without a traceback."""

    uncaught: str | None = None  # the message of the one that is ending this process

    def __init__(self, message: str) -> None:
        super().__init__(banner(message))
        self.message = message

    @functools.cached_property
    def code(self) -> str | int:  # type: ignore[override]
        """Python has no hook for an uncaught SystemExit, but reads this, and prints it unless it is a number."""
        UserError.uncaught = self.message
        return banner(self.message) if first_to_say(self.message) else 1


def printable(text: str) -> str:
    """A user's label may hold an escape sequence, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def banner(message: str) -> str:
    return f"\n{'=' * 80}\nERROR: {printable(message)}\n{'=' * 80}"


def refuse_if_any(problems: Sequence[str], heading: str) -> None:
    if len(problems) > MOST_LISTED:  # say each cause once
        by_cause: dict[str, list[str]] = {}
        for culprit, _, cause in (problem.partition(": ") for problem in problems):
            by_cause.setdefault(cause or culprit, []).append(culprit)
        problems = [cause if [cause] == names else f"{a_few(names, 3)}: {cause}" for cause, names in by_cause.items()]
    if problems:
        more = [f"and {len(problems) - MOST_LISTED:,} more"] if len(problems) > MOST_LISTED else []
        raise UserError("\n  ".join([heading, *map(abridged, problems[:MOST_LISTED]), *more]))


def warn(message: str) -> None:
    if first_to_say(message):
        print(f"Warning: {printable(message)}", file=sys.stderr, flush=True)


def warn_once(message: str, detail: str = "") -> None:
    if message not in warned_of:
        warned_of.add(message)
        warn(message + detail)


def abridged(text: str, most: int = LONGEST_LINE) -> str:
    """Without its middle, since the end of a path says most."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def a_few(names: Sequence[object], most: int = 8) -> str:
    """A list that fits in a sentence."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(abridged(str(name), 60) for name in names[:most]) + more


def first_to_say(message: str) -> bool:
    times_said[message] += 1
    return claim(hashlib.sha256(f"{times_said[message]} {message}".encode(errors="replace")).hexdigest())


@atexit.register
def note_refusal() -> None:
    if UserError.uncaught:
        claim("refused")


def refused_before_restart() -> bool:
    folder = launch_folder()
    return bool(folder and (folder / "refused").exists() and os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0")


def claim(name: str) -> bool:
    """Whether no other process of this launcher has claimed the name before."""
    try:
        if folder := launch_folder():
            (folder / name).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def launch_folder() -> Path | None:
    """The launcher's scratch folder, which one machine's processes share, across restarts too."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # FOLDER/attempt_N/RANK/error.json
    return Path(error_file).parent.parent.parent if error_file else None
