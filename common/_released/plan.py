"""`common.training.Plan`, for copies of the scripts that have no scheduler and prepare no evaluation loader."""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from torch import nn

from common import Accelerator, training
from common._core.batches.randomness import reseed
from common._core.record.journal import RESERVED, Scores, require_finite
from common._core.run.run import Phase
from common._precision import as_saved
from common._released.shards import Shard, combined_scores
from common.data import Data, Split
from common.errors import UserError
from common.metrics import Metrics
from common.options import _own_flag


class Plan:
    """The training `loader`, the `epochs` and the `schedule_steps` that the flags ask for, and the scoring."""

    def __init__(self, accelerator: Accelerator, args: Namespace, data: Data) -> None:
        self._accelerator: Any = accelerator
        self.args = args
        self.data = data
        self.loader, _ = training.loaders(accelerator, args, data, with_keys=True)
        self.loader.collate_fn = lambda batch: batch  # a data set of the script's own has batches of any form
        self.epochs, self.schedule_steps = training.run_length(args, self.loader)
        training.describe_run(accelerator, args, self.schedule_steps, data)
        self._global_batch: int = self.loader.batch_sampler.batch_size  # type: ignore[union-attr]
        self._last_step = min(self.schedule_steps, args.max_steps or self.schedule_steps)
        self._shards: dict[int, Shard] = {}
        setattr(accelerator, "epochs", functools.partial(accelerator.epochs, max_updates=self._last_step))  # noqa: B010
        vars(accelerator._prepared).update(seed=args.seed, follow_seed=lambda: None)

    def splits_to_score(self, epoch: int) -> list[Split]:
        """Validation after each epoch and test after the last; test after each if there is no validation."""
        run = self._accelerator._run
        if epoch == self.epochs[-1] or not (run and run.phase is Phase.LOOPING):
            return self.data.evaluation
        return [] if epoch % _own_flag(self.args, "score_period", 1) else self.data.evaluation[:1]

    @contextlib.contextmanager
    def evaluating(self, split: Split, metrics: Metrics) -> Iterator[tuple[nn.Module, Iterator[Any]]]:
        """Gives the model as it would be saved and this process's batches; then combines and logs `metrics`."""
        accelerator = self._accelerator
        run = accelerator._run
        state = run.state if run else accelerator._state(accelerator._models, [], None)
        if id(split) not in self._shards:
            self._shards[id(split)] = Shard(accelerator, split, self.args.batch_size, self._global_batch)
        with as_saved(state.modules):
            yield state.scored, self._shards[id(split)].batches(self.args.seed)
        reseed(self.args.seed, run.epoch.number if run else 0, 2, 2, device=accelerator.device)
        scores = combined_scores(metrics)
        require_finite(scores.get("loss") or 0, accelerator.updates)
        if taken := scores.keys() & set(RESERVED):
            raise UserError(f"a score cannot be called {', '.join(taken)}: the log uses that name.")
        if run and run.epoch.repeats_opening:
            return
        if run and split.name == "validation" and not run.record.is_finished:
            self._keep_if_best(run.record, metrics, scores)
        accelerator._add_row(Scores(scores, metrics._interval(), metrics.draw if metrics._draws else None), split.name)

    def _keep_if_best(self, record: Any, metrics: Metrics, scores: dict[str, Any]) -> None:
        """The run itself picks by --best-by. Otherwise the metrics say what counts."""
        best_by = record.settings.best
        merit = merit_of(metrics, scores, best_by)
        if best_by or merit is None or not self._accelerator.is_main_process:
            return
        if not record.journal.best:  # checkpoints of format 1 have only their log to tell
            rows = [row for row in record.journal.rows if row.get("split") == "validation"]
            earlier = [{"step": row["step"], "merit": merit_of(metrics, row, None)} for row in rows]
            defined = (each for each in earlier if each["merit"] is not None)
            record.journal.best = max(defined, key=lambda each: each["merit"], default=None)
        record.best.keep_if_best(self._accelerator.updates, merit, "validation")


def merit_of(metrics: Metrics, scores: dict[str, Any], best_by: str | None) -> float | None:
    """Higher is better. None where the score is undefined."""
    direction, name = best_by.split(":", 1) if best_by else (None, metrics.headline)
    if direction is None and type(metrics).merit is not Metrics.merit:
        return float(metrics.merit())
    if name not in scores or isinstance(scores[name], dict | list):
        if not direction and name == "loss":  # nothing was asked for
            return None
        raise UserError(f"there is no score {name} to pick the best weights by. There are: {', '.join(scores)}.")
    try:
        merit = {"max": 1, "min": -1}[direction] * scores[name] if direction else metrics._merit_of(scores)
    except TypeError:
        return None
    return merit if merit == merit else None  # NaN
