"""python -m common._trial FOLDER KILL_STEP SCRIPT [FLAGS]: one of verify.py's runs.

The script runs unchanged, but in FOLDER, with no tracker, and only as far as `end_training`. What happened in its
first updates is left in FOLDER/trace.pt. With a KILL_STEP above 0, it saves that step and is killed in the next.
"""

import os
import runpy
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common._core.batches import randomness
from common._core.batches.gathering import same_everywhere
from common._core.batches.loader import Fetcher, Request
from common._core.run.run import Run

TRACED_UPDATES = 3


def trace(folder: Path, kill_step: int) -> None:
    """Wraps three of the run's methods. A subclass would not reach the adapter's runs."""
    create, train, finish = Run.__init__, Run.train, Run.finish
    seen: dict[str, Any] = {"gradients": {}, "draws": False}

    def redirected(run: Run, accelerator: Any, settings: Any) -> None:
        settings.run_dir, settings.log_every, settings.save_every = folder, 1, kill_step or None
        accelerator.log_with = []
        create(run, accelerator, settings)

    def watched(run: Run, loader: Any) -> Iterator[Any]:
        if "own_generator" not in seen:
            seen["own_generator"] = gives_other_samples(loader)
            seen["batchnorm"] = any(getattr(layer, "running_mean", None) is not None for layer in run.state.layers())
            register_optimizer_step_pre_hook(lambda *_: note_gradients(run, seen["gradients"]))
        for batch in train(run, loader):
            if kill_step and run.position.updates >= kill_step == run.records.saved_step:
                os.kill(os.getpid(), signal.SIGKILL)
            traced = run.position.updates < TRACED_UPDATES
            with randomness.undisturbed(run.device) if traced else torch.enable_grad():
                expected = traced and randomness.next_draws()
            yield batch
            seen["draws"] |= bool(expected) and randomness.next_draws() != expected

    def ended(run: Run) -> None:
        finish(run)
        if run.accelerator.is_main_process:
            torch.save(seen, folder / "trace.pt")
        raise SystemExit(0)

    Run.__init__, Run.train, Run.finish = redirected, watched, ended  # type: ignore[method-assign, assignment]


def note_gradients(run: Run, gradients: dict[int, Any]) -> None:
    if run.training_turn and run.step <= TRACED_UPDATES:
        named = [each for model in run.state.models for each in model.named_parameters()]
        for name, parameter in (each for each in named if each[1].grad is not None):
            gradients.setdefault(run.step, {})[name] = parameter.grad.to_dense().clone()  # type: ignore[union-attr]


def gives_other_samples(loader: Any) -> bool:
    """When it is asked again, with the same seeds."""
    request = Request(list(range(min(8, len(loader.dataset)))), list(range(min(8, len(loader.dataset)))), (0,))
    try:
        return not same_everywhere([(Fetcher(loader).__getitems__(request), None) for _ in range(2)])
    except (KeyError, TypeError):  # its indices are no plain numbers
        return False


if __name__ == "__main__":
    _, trial_folder, step, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    trace(Path(trial_folder), int(step))
    runpy.run_path(sys.argv[0], run_name="__main__")
