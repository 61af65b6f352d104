"""From the processes' losses and logged values to the rows of metrics.jsonl."""

from typing import Any

from ..errors import warn_once
from .journal import Losses, Row, add_up
from .records import Records


class Log:
    """Holds what this process has to tell at the next check-in, so that logging needs no collective."""

    def __init__(self, records: Records) -> None:
        self.records, self.journal = records, records.journal
        self.losses = Losses()
        self.rates: dict[int, dict[int, list[float]]] = {}  # by step and optimizer, as they were when it stepped
        self.logged: list[Row] = []
        self.recent_loss: float | None = None

    def add(self, row: Row) -> bool:
        """Returns whether it is new: a loop's body runs once for each pass, and may log the same in each."""
        if is_new := row not in self.logged[-8:] + self.journal.rows[-8:]:
            self.logged.append(row)
        return is_new

    def take_news(self) -> tuple[list[Any], list[Row]]:
        logged, self.logged = self.logged, []
        return self.losses.take(), logged

    def write(self, news: list[tuple[list[Any], list[Row]]], done: int, epoch: int, epoch_over: bool) -> None:
        """Takes every process's news. The order of the rows does not depend on when the check-ins fell."""
        rows, by_step = [], add_up([part for parts, _ in news for part in parts])
        for step in (step for step in by_step if step <= done):
            self.journal.add_values(step, by_step[step])
            self.journal.rates = [rate for _, rates in sorted(self.rates.get(step, {}).items()) for rate in rates]
            if step % self.records.settings.log_every == 0:
                rows.append(self.journal.take_row(step, epoch))
        if epoch_over and self.journal.unlogged_losses:
            rows.append(self.journal.take_row(done, epoch))
        if by_step:
            self.recent_loss = sum(values["loss"] for values in by_step.values()) / len(by_step)
        self.rates = {}
        self.records.publish(sorted(rows + merged([logged for _, logged in news]), key=lambda row: row["step"]))


def merged(by_process: list[list[Row]]) -> list[Row]:
    """The first process's rows, and those that only others have logged."""
    rows: list[Row] = []
    known: dict[Any, list[Row]] = {}
    for theirs in by_process:
        new = [row for row in theirs if (row["step"], *row) not in known]
        for row in theirs:
            if row not in (alike := known.get((row["step"], *row), [row])):
                name = next(name for name in row if row[name] != alike[0][name])
                warn_once(
                    "logged values differ between the processes, and the first process's are kept. A score of one "
                    "process's samples depends on the number of processes: use accelerator.gather_for_metrics.",
                    f" First seen in '{name}'.",
                )
        for row in new:
            known.setdefault((row["step"], *row), []).append(row)
        rows += new
    return rows
