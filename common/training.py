"""What the shipped scripts' flags mean: the accelerator's arguments, the batches, the length and the scoring."""

import contextlib
import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DistributedDataParallelKwargs
from torch import nn

from common import Accelerator, _evaluation, options
from common._core.batches.randomness import reseed
from common._core.processes import launch
from common._core.record.journal import RESERVED, plain, require_finite
from common._core.settings import Settings
from common.data import Data, Split
from common.errors import UserError, refuse_if_any, warn
from common.metrics import Metrics
from common.options import _own_flag
from common.sampling import StepSampler


def accelerator_arguments(args: Namespace, all_parameters_used: bool = False) -> dict[str, Any]:
    """With `all_parameters_used`, the gradients travel without a note of which parameters have one."""
    settings = _settings(args)
    if torch.cuda.is_available():
        launch.tune_gpus(settings.bitwise)
    return {
        "run_dir": args.output_dir,
        "config": options._shared_by_machines(args),
        "micro_batch": settings.micro_batch,
        "bitwise": settings.bitwise,
        "save_every": settings.save_every,
        "best": settings.best,
        "log_with": args.log_with,
        "kwargs_handlers": [DistributedDataParallelKwargs(gradient_as_bucket_view=True)] if all_parameters_used else [],
        "_settings": settings,
    }


def _settings(args: Namespace) -> Settings:
    parsing = options._parsing(args)
    return Settings(
        run_dir=Path(args.output_dir),
        micro_batch=args.batch_size,
        bitwise=bool(_own_flag(args, "bitwise")),
        save_every=args.checkpoint_every_steps,
        best=_own_flag(args, "best_by"),
        script=Path(parsing["file"] or f"{args.script}.py").absolute(),
        argv=parsing["argv"],
        seed=args.seed,
        save_period=args.checkpoint_period,
        save_minutes=args.checkpoint_minutes,
        keep=args.keep_checkpoints,
        log_every=args.log_every,
        timeout=args.timeout,
        bitwise_threads=_own_flag(args, "bitwise_threads", 1),
        allow_changed_model=bool(_own_flag(args, "allow_changed_model")),
        checks_own_config=True,
        saves_before_closing=True,
    )


class _ShuffledKeys:
    """A batch sampler. The seed and the epoch fix its order."""

    def __init__(self, samples: int, batch_size: int, seed: int) -> None:
        self.steps, self.batch_size = StepSampler(samples, batch_size, seed=seed), batch_size

    def set_epoch(self, epoch: int) -> None:
        self.steps.first_step = epoch * len(self)

    def __len__(self) -> int:
        return self.steps.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return (keys.tolist() for keys in self.steps.global_batches())


class Plan:
    """The training `loader`, the `epochs` and the `schedule_steps` that the flags ask for, and the scoring.

    It refuses flags that contradict the run in --output-dir, whose global batch it keeps on any number of processes.
    """

    def __init__(self, accelerator: Accelerator, args: Namespace, data: Data) -> None:
        self._accelerator, self.args, self.data, self._run = accelerator, args, data, accelerator._run
        if getattr(args, "sync_batchnorm", False) and accelerator.device.type == "cpu":
            raise UserError("--sync-batchnorm needs GPUs. Leave it out on CPU.")
        records, processes = self._run.records, accelerator.num_processes
        self._global_batch = args.global_batch_size or (args.batch_size or 0) * processes
        if earlier := records.earlier.record:
            _refuse_contradictions(earlier, args, data, processes)
            self._global_batch = earlier["global_batch_size"]
        if not self._global_batch:
            raise UserError("give --global-batch-size or --batch-size, or set one of them in the script's recipe.")
        for split in data.train, *data.evaluation:
            split.workers = _own_flag(args, "workers", 0)
        self.loader = data.train.loader(
            _ShuffledKeys(len(data.train), self._global_batch, args.seed), accelerator.device
        )

        self.schedule_steps = args.epochs * len(self.loader)  # --max-steps may end the run sooner
        if args.max_steps and "epochs" not in args.given:
            self.schedule_steps = max(self.schedule_steps, args.max_steps)
        last_step = min(self.schedule_steps, args.max_steps or self.schedule_steps)
        self.epochs = range(1, math.ceil(last_step / len(self.loader)) + 1)

        self._run.settings.config, self._run.settings.last_step = options.experiment(args), last_step
        records.about |= {"data": data.source, "data_digest": data.digest, "data_probe": data.probe}
        records.about |= {"reading": data.reader_version, "schedule_steps": self.schedule_steps}
        records.card |= {"task": data.task, "spec": data.spec}
        records.files |= {"held_out.json": data.held_out_names(), "data.json": data.summary}
        self._shards: dict[int, _evaluation.Shard] = {}

    def splits_to_score(self, epoch: int) -> list[Split]:
        """Validation after each epoch and test after the last; test after each if there is no validation."""
        if epoch == self.epochs[-1] or not self._run.looping:
            return self.data.evaluation
        return [] if epoch % _own_flag(self.args, "score_period", 1) else self.data.evaluation[:1]

    @contextlib.contextmanager
    def evaluating(self, split: Split, metrics: Metrics) -> Iterator[tuple[nn.Module, Iterator[Any]]]:
        """Gives the model as it would be saved and this process's batches; then combines and logs `metrics`."""
        run, args = self._run, self.args
        if id(split) not in self._shards:
            self._shards[id(split)] = _evaluation.Shard(self._accelerator, split, args.batch_size, self._global_batch)
        with _evaluation.as_saved(run.state.modules):
            yield run.state.scored, self._shards[id(split)].batches(args.seed, self._stop_if_saved)
        reseed(args.seed, run.epoch, 2, 2, device=run.device)
        scores, step = _evaluation.combined_scores(metrics), run.position.updates
        require_finite(scores.get("loss") or 0, step)
        if taken := scores.keys() & set(RESERVED):
            raise UserError(f"a score cannot be called {', '.join(taken)}: the log uses that name.")
        scores = plain(scores)
        if split.name == "validation" and not (run.reopening or run.finished_before):
            self._keep_if_best(metrics, scores)
        run.records.panel = _evaluation.panel(metrics, split.name)
        run.records.remarks[split.name] = _evaluation.uncertainty(metrics, split.name)
        if interval := metrics._interval():
            run.records.extra_results.setdefault("intervals", {})[split.name] = interval
        run.log_row({"step": step, "epoch": run.epoch, "split": split.name, **scores})

    def _stop_if_saved(self) -> None:
        """Otherwise the run stops when the epoch's closing code is over, since it may have changed some state."""
        if self._run.records.saved_step == self._run.position.updates:
            self._run.stop()

    def _keep_if_best(self, metrics: Metrics, scores: dict[str, Any]) -> None:
        records, best_by = self._run.records, self._run.settings.best
        if not records.journal.best:  # checkpoints of format 1 have only their log to tell
            for row in (row for row in records.journal.rows if row.get("split") == "validation"):
                merit = _evaluation.merit(metrics, row, best_by)
                if merit is not None and merit > (records.journal.best or {"merit": -math.inf})["merit"]:
                    records.journal.best = {"step": row["step"], "merit": merit}
        if (merit := _evaluation.merit(metrics, scores, best_by)) is not None:
            records.keep_if_best(self._run.position.updates, merit)


def _refuse_contradictions(earlier: dict[str, Any], args: Namespace, data: Data, processes: int) -> None:
    """`earlier` is the progress in a checkpoint, or the results of a finished run."""
    heading = f"{args.output_dir} holds a different run. Repeat its command, or choose another --output-dir:"
    if "data_digest" not in earlier:
        refuse_if_any([f"it was made by {earlier.get('script')}.py"], heading)
    free = {"data", "global_batch_size", *options.LENGTH, *({"score_period", "best_by"} & options._added(args).keys())}
    if not _own_flag(args, "bitwise"):
        free.add("batch_size")
    ours = {name: value for name, value in options.experiment(args).items() if name not in free}
    theirs = options._added(args) | earlier.get("flags", earlier["options"])  # one that it lacked was at its default
    found = options.differences(ours, theirs, "in that run")
    same_batch_flag = args.batch_size == theirs["batch_size"]
    batch = args.global_batch_size or (None if same_batch_flag else args.batch_size * processes)
    if batch not in (None, earlier["global_batch_size"]):
        flag = "--global-batch-size" if args.global_batch_size else f"--batch-size × {processes} processes"
        found.append(f"{flag} is {batch}, but the global batch is {earlier['global_batch_size']} in that run")
    if data.digest != earlier["data_digest"]:
        found.append(f"--data {data.source} gives other samples than {earlier['data']} gave in that run")
    refuse_if_any(found, heading)
    if data.probe != earlier.get("data_probe"):
        warn(f"the data sets give other samples than they gave to the run in {args.output_dir}. Have they changed?")
