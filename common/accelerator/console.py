"""What a person sees while a run goes: a bar on a terminal, plain lines in a log file, a closing table."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

from .errors import printable

LINE_EVERY_SECONDS = 10


def say(text: str) -> None:
    """Above any progress bar."""
    tqdm.write(printable(text), file=sys.stdout)
    sys.stdout.flush()


class Progress:
    def __init__(self, total: int, done: int = 0, unit: str = "step", visible: bool = True) -> None:
        self.total = total
        self.done = done
        self.unit = unit
        self.visible = visible
        self.first = done
        self.started = time.monotonic()
        self.last_line = self.started
        self.latest_loss: float | None = None
        # On stdout, since the single-process launcher turns stderr into a pipe.
        drawn = visible and sys.stdout.isatty()
        self.bar = tqdm(
            total=total, initial=done, unit=unit, file=sys.stdout, disable=not drawn, leave=False, dynamic_ncols=True
        )

    def advance(self, count: int = 1) -> None:
        self.done += count
        self.bar.update(count)

    def status(self, text: str) -> None:
        now = time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(text, refresh=False)
        elif now - self.last_line > LINE_EVERY_SECONDS or (self.done == self.total and self.unit == "step"):
            self.last_line = now
            left = (now - self.started) * (self.total - self.done) / max(1, self.done - self.first)
            self.say(f"{self.unit} {self.done:,}/{self.total:,}  {text}  {tqdm.format_interval(left)} left")

    def say(self, text: str) -> None:
        if self.visible:
            say(text)

    def close(self) -> None:
        self.bar.close()


class Forgiving:
    """An output stream whose reader may leave: `| head`, a closed terminal, a `tee` that Ctrl-C ended."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            if "\n" in text:
                self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError:
            self.write("\n")


def outlive_readers() -> None:
    for name in "stdout", "stderr":
        if getattr(sys, name) is getattr(sys, f"__{name}__"):
            setattr(sys, name, Forgiving(getattr(sys, name)))


@contextlib.contextmanager
def muted_stderr() -> Iterator[None]:
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as original:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) >= 1e-3 or value == 0 else f"{value:.2e}"
    if value is None:
        return "-"
    return f"{value:,}" if type(value) is int else str(value)


def scalars(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in scores.items() if not isinstance(value, dict | list)}


def table(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([cell(row.get(name)) for name in names] for row in rows)]
    lines = [list(map(printable, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(text.ljust(width) for text, width in zip(line, widths)).rstrip() for line in lines)
