"""How a user's mistake ends the program, and how several processes say a thing once."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

MOST_LISTED = 20
_LONGEST_LINE = 320
_said: Counter[str] = Counter()


class UserError(SystemExit):
    """Exits with status 1 and a message that stands out above the launcher's report, without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"\n{'=' * 80}\nERROR: {message}\n{'=' * 80}")
        self.message = message

    @property
    def code(self) -> str | int:  # type: ignore[override]
        """What Python prints as it exits. It then asks with no caller, so a caught error leaves no trace."""
        if sys._getframe().f_back is None:
            _claim("refused")
            if not _first_to_say(self.message):
                return 1
        return self.args[0]


def refuse_if_any(problems: Sequence[str], heading: str) -> None:
    if len(problems) > MOST_LISTED:  # say each cause once
        by_cause: dict[str, list[str]] = {}
        for culprit, _, cause in (problem.partition(": ") for problem in problems):
            by_cause.setdefault(cause or culprit, []).append(culprit)
        problems = [cause if [cause] == some else f"{_some(some, 3)}: {cause}" for cause, some in by_cause.items()]
    if problems:
        more = [f"and {len(problems) - MOST_LISTED:,} more"] if len(problems) > MOST_LISTED else []
        raise UserError("\n  ".join([heading, *map(_shortened, problems[:MOST_LISTED]), *more]))


def warn(message: str) -> None:
    if _first_to_say(message):
        print(f"Warning: {message}", file=sys.stderr, flush=True)


def _shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]}…{line[-half:]}"


def _some(names: Sequence[object], most: int = 8) -> str:
    """A list that fits in a sentence."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(str(name)[:60] for name in names[:most]) + more


def _refused_before_restart() -> bool:
    folder = _launch_folder()
    return bool(folder and (folder / "refused").exists() and os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0")


def _first_to_say(message: str) -> bool:
    _said[message] += 1
    return _claim(hashlib.sha256(f"{_said[message]} {message}".encode(errors="replace")).hexdigest())


def _claim(name: str) -> bool:
    try:
        if folder := _launch_folder():
            (folder / name).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _launch_folder() -> Path | None:
    """The launcher's scratch folder, which one machine's processes share, across restarts too."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # FOLDER/attempt_N/RANK/error.json
    return Path(error_file).parent.parent.parent if error_file else None
