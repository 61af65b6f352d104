"""python -m common._trial FOLDER KILL_STEP SCRIPT [FLAGS]: one run, for copies of the first verify.py.

The script runs in FOLDER, as far as `end_training`. What happened in its first updates is left in FOLDER/trace.pt. With
a KILL_STEP above 0, it saves that step and is killed in the next.
"""

import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common._core import observer
from common._core.batches.gathering import all_equal
from common._core.batches.loader import Fetcher, Request

TRACED_UPDATES = 3


def trace(folder: Path, kill_step: int) -> None:
    seen: dict[str, Any] = {"gradients": {}, "draws": False}
    generator_states: list[torch.Tensor] = []

    def observe(event: str, run: Any = None, settings: Any = None, **_: Any) -> None:
        if event == "settings":
            settings.run_dir = folder
            settings.log_every = 1
            settings.save_every = kill_step or None
        elif event == "began":
            seen["own_generator"] = gives_other_samples(run.loader)
            seen["batchnorm"] = any(getattr(layer, "running_mean", None) is not None for layer in run.state.layers())
            register_optimizer_step_pre_hook(lambda *_: note_gradients(run, seen["gradients"]))
        elif event == "micro-batch":
            if kill_step and run.position.updates >= kill_step == run.saves.saved_updates:
                os.kill(os.getpid(), signal.SIGKILL)
            generator_states[:] = [torch.get_rng_state()]
        elif event == "backward":
            seen["draws"] |= not torch.get_rng_state().equal(generator_states[0])
        elif event == "finished":
            if run.prepared.rank == 0:
                torch.save(seen, folder / "trace.pt")
            raise SystemExit(0)

    observer.observers.append(observe)


def note_gradients(run: Any, gradients: dict[int, Any]) -> None:
    if run.updates.body and run.updates.number <= TRACED_UPDATES:
        for name, parameter in (each for model in run.state.models for each in model.named_parameters()):
            if parameter.grad is not None:
                gradients.setdefault(run.updates.number, {})[name] = parameter.grad.to_dense().clone()


def gives_other_samples(loader: Any) -> bool:
    """When it is asked again, with the same seeds."""
    indices = list(range(min(8, len(loader.dataset))))
    try:
        return not all_equal([Fetcher(loader).__getitems__(Request(indices, indices, (0,), 0)) for _ in range(2)])
    except (KeyError, TypeError):  # its indices are no plain numbers
        return False


if __name__ == "__main__":
    _, trial_folder, step, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    trace(Path(trial_folder), int(step))
    runpy.run_path(sys.argv[0], run_name="__main__")
