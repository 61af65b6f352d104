"""From what each process has logged to the rows that one process would have logged."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..errors import UserError
from ..steps.pending import LogBatch, Logged, Loss
from .metrics_log import Row, plain

TIME_OR_MEMORY = re.compile(
    r"\w*times?|timing|timestamp|s|secs?|seconds?|ms|minutes|hours|took|elapsed|duration|eta|throughput|[fist]ps"
    r"|latency|mem|memory|[mg]i?b|rss"
)
# They may follow such a word, as in time_per_step.
QUALIFIER = re.compile(
    r"\d*|per|step|epoch|batch|sample|iter\w*|total|avg|mean|max|min|peak|allocated|reserved|used|usage|taken|spent"
    r"|train\w*|val\w*|eval\w*|test|data|load\w*|forward|backward|[cg]pu|local|global|process|len|is|was|for"
)
SCORE = re.compile(r"loss|acc\w*|score|err\w*|r?mse|ma[ep]e?|r2|f1|auc|m?iou|dice|precision|recall|mrr|ppl|perplexity")
GATHER = "Gather one value per sample with accelerator.gather_for_metrics, inside the loop, and log their mean."

Group = dict[int, list[Logged]]  # by rank


class Merger:
    """`best` is the name of the score that picks the best weights, which the main process does before any sync."""

    def __init__(self, processes: int, best: str) -> None:
        self.best = best
        self.losses: list[dict[int, Loss]] = [{} for _ in range(processes)]

    def rows(self, everyone: Sequence[LogBatch]) -> list[Row]:
        """The main process's, and those that only others have logged. Refuses a score of one process's samples."""
        for rank, batch in enumerate(everyone):
            latest = list(self.losses[rank].items())[-1:]  # the code after an epoch's batches may log it
            self.losses[rank] = dict(latest) | batch.losses
        groups: dict[Any, Group] = defaultdict(lambda: defaultdict(list))
        in_order = []
        for rank, batch in enumerate(everyone):
            for logged in batch.rows:
                logged = logged._replace(row=self.with_whole_loss(logged, rank))
                group = groups[logged.row["step"], logged.row["split"], logged.latest_loss, *logged.row]
                in_order.append((rank, logged, group, len(group[rank])))
                group[rank].append(logged)

        rows = []
        for rank, logged, group, turn in in_order:
            if rank == min(group):
                rows.append(logged.row | batch_means([theirs[turn] for theirs in group.values() if theirs[turn:]]))
                continue
            names = min((other_scores(logged.row, each.row) for each in group[min(group)]), key=len)
            if scores := [name for name in names if logged.own_samples is None or name == self.best]:
                raise UserError(
                    f"the logged '{scores[0]}' differs between the processes, so it is of each one's own samples. "
                    f"{GATHER} If it is no score, log it on the main process alone."
                )
        return list({repr(row): row for row in rows}.values())  # a body may log the same in each micro-batch

    def with_whole_loss(self, logged: Logged, rank: int) -> Row:
        """A value that is this process's latest loss becomes that of all the processes' samples."""
        parts = [losses[logged.latest_loss] for losses in self.losses if logged.latest_loss in losses]
        real = [part for part in parts if part.weight]
        if len(parts) < max(2, len(self.losses)) or not real:
            return logged.row
        whole = sum(part.value * (part.share_of_sum or 0) for part in real)
        if real[0].share_of_sum is None:
            whole = sum(part.value * part.weight for part in real) / sum(part.weight for part in real)
        own = repr(plain(parts[rank].value))
        names = [name for name in score_names(logged.row) if repr(logged.row[name]) == own and name != self.best]
        return logged.row | dict.fromkeys(names, plain(whole))


def batch_means(by_rank: list[Logged]) -> Row:
    """Of what a step has logged of its own micro-batch."""
    real = [(each.row, each.own_samples) for each in by_rank if each.own_samples]
    differing = {name for row, _ in real for name in other_scores(row, by_rank[0].row)}
    numbers = [name for name in differing if all(isinstance(row[name], int | float) for row, _ in real)]
    total = sum(samples for _, samples in real)
    return {name: sum(row[name] * samples for row, samples in real) / total for name in numbers}


def other_scores(ours: Row, theirs: Row) -> list[str]:
    def is_alike(first: Any, second: Any) -> bool:
        are_floats = isinstance(first, float) and isinstance(second, float)
        return first == second or are_floats and math.isclose(first, second, rel_tol=1e-5)

    return [name for name in score_names(ours) if not is_alike(ours[name], theirs[name])]


def score_names(row: Row) -> list[str]:
    names = [name for name, value in row.items() if not isinstance(value, str) and not is_timing(name)]
    return [name for name in names if not re.fullmatch(r"(logged_)?step|epoch|lr|learning_rate", name)]


def is_timing(name: str) -> bool:
    """Or another fact of one process, such as its memory. `wind_speed_mae` and `mean_rank` are scores."""
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())
    telling = [word for word in words if not QUALIFIER.fullmatch(word)]
    if telling in (["speed"], ["pid"]) or re.fullmatch(r"((local|global|process)_)?rank", name):
        return True
    if any(SCORE.fullmatch(word) for word in words):
        return False
    return any(TIME_OR_MEMORY.fullmatch(word) for word in [*telling[-1:], name.lower().partition("/")[0]])
