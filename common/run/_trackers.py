"""Accelerate's trackers: each gets the options, and a resumed run continues the tracker's run."""

import uuid
from typing import Any

from accelerate import Accelerator


def start(accelerator: Accelerator, options: dict[str, Any], name: str, step: int, run_id: str | None) -> str | None:
    """Returns the id under which the tracker knows the run."""
    if not accelerator.log_with or not accelerator.is_main_process:
        return None
    plain = {key: value if isinstance(value, int | float) else str(value) for key, value in options.items()}
    new_id = run_id or uuid.uuid4().hex
    details = {
        "tensorboard": {"purge_step": step},  # hides what an earlier attempt logged from this step on
        "wandb": {"id": new_id, "name": name, "resume": "allow"},
        "mlflow": {"run_id": run_id, "run_name": name},
    }
    # Only once: MLflow refuses a changed option, such as more --epochs.
    accelerator.init_trackers(options["script"], None if run_id else plain, details)
    return next((each.tracker.info.run_id for each in accelerator.trackers if each.name == "mlflow"), new_id)
