"""Accelerate's trackers, in the main process: each gets the options, and a resumed run continues the tracker's run."""

import uuid
from typing import Any

from accelerate import Accelerator

from ..errors import warn
from ..settings import Settings
from .metrics_log import Row, tracker_values


class Trackers:
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.ours = False  # a script that starts its trackers itself has steps of its own, and gets only what it logs

    def start(self, settings: Settings, run_name: str, step: int, starts: list[Row], history: list[Row]) -> Row:
        """Returns what the next start needs to find the tracker's run."""
        if not self.accelerator.log_with or self.accelerator.trackers:
            return {"tracker": None, "tracker_id": None}
        self.ours = True
        name = ",".join(str(getattr(each, "name", each)).lower() for each in self.accelerator.log_with)
        run_id = next((each["tracker_id"] for each in reversed(starts) if each.get("tracker") == name), None)
        try:
            run_id = self.open(settings, run_name, step, run_id)
        except Exception as error:  # MLflow's store lies in the working folder, which may be another now
            if not run_id:
                raise
            warn(f"the tracker cannot continue its run {run_id}, so it starts another: {error}")
            self.accelerator.trackers.clear()
            run_id = self.open(settings, run_name, step, None)
        if name == "tensorboard":  # these have just been purged
            self.send([row for row in history if row["step"] == step])
        return {"tracker": name, "tracker_id": run_id}

    def open(self, settings: Settings, name: str, step: int, run_id: str | None) -> str:
        new_id = run_id or uuid.uuid4().hex
        details: dict[str, Any] = {
            "tensorboard": {"purge_step": step},  # hides what an earlier attempt logged from this step on
            "wandb": {"id": new_id, "name": name, "resume": "allow"},
            "mlflow": {"run_id": run_id, "run_name": name},
        }
        config = {key: each if isinstance(each, int | float) else str(each) for key, each in settings.config.items()}
        # The options go only once: MLflow refuses a changed one, such as more epochs.
        self.accelerator.init_trackers(settings.script.stem, None if run_id else config, details)
        return next((each.tracker.info.run_id for each in self.accelerator.trackers if each.name == "mlflow"), new_id)

    def send(self, rows: list[Row]) -> None:
        if not self.ours:
            return
        for row in rows:
            Accelerator.log(self.accelerator, tracker_values(row), step=row["step"])
