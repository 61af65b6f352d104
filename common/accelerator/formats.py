"""What earlier releases stored, brought to today's form as it is read. Nothing else knows of older formats.

Format 1 had one model and one optimizer, and kept the log in its checkpoints. Format 2 had no position. In formats 1
and 2, and at first in format 3, the shipped scripts set their learning rates without a scheduler.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

NO_SCHEDULERS = hashlib.sha256(b"[]").hexdigest()[:16]

Stored = dict[str, Any]


def peek(run: Path) -> Stored | None:
    """The newest record in a run's folder, with no lock and no check, for what must be known before the run begins."""
    for path in [*sorted(run.glob("checkpoints/step-*/progress.json"), reverse=True), run / "results.json"]:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            return upgraded_record(json.loads(path.read_bytes()), batches_per_epoch=1)
    return None


def upgraded_record(record: Stored, batches_per_epoch: int) -> Stored:
    """A checkpoint's progress.json, or results.json."""
    steps = record["steps"]
    epochs = (steps - 1) // batches_per_epoch  # each batch was an update, and no checkpoint followed closing code
    position = {"updates": steps, "batches": steps, "epochs": epochs}
    position["batches_in_epoch"] = steps - epochs * batches_per_epoch
    defaults: Stored = {"position": position, "reading": 1}
    if scheduled := record.get("schedule_steps"):
        defaults["planned_steps"] = min(scheduled, record["options"].get("max_steps") or scheduled)
    record = defaults | record
    if "rows" in record.get("journal", {}):
        record["journal"] = dict(record["journal"])
        record["history"] = record["journal"].pop("rows")
    return record


def upgraded_card(card: Stored, results: Stored) -> Stored:
    """model.json."""
    telling = {"columns": "regression", "mask_ids": "segmentation", "image_size": "classification"}
    task = next((task for key, task in telling.items() if key in card.get("spec", {})), None)
    from_results = {name: results[name] for name in ("data_digest", "global_batch_size") if name in results}
    return {"task": task, "reading": 1} | from_results | card


def has_checksum(record: Stored) -> bool:
    """Whether a finished run of this format notes the checksum of its weights."""
    return record.get("format_version", 1) >= 3


def lacks_scheduler(progress: Stored) -> bool:
    return "data_digest" in progress and progress.get("schedulers", NO_SCHEDULERS) == NO_SCHEDULERS


def upgraded_state(rest: Stored, progress: Stored, schedules: dict[str, Stored]) -> Stored:
    """optimizer.pt. `schedules` are the states of the script's LambdaLR schedulers. "others" is None if unknown."""
    lists = {name: [] for name in ("loose", "groups", "trained", "modes", "gradients", "zero_gradients")}  # type: ignore[var-annotated]
    rest = lists | {"others": None} | rest
    if lacks_scheduler(progress) and not rest["others"] and len(schedules) == 1:
        rates = [group["lr"] for group in rest["optimizer"]["param_groups"]]
        place = {"last_epoch": progress["steps"], "_step_count": progress["steps"] + 1, "_last_lr": rates}
        rest["others"] = {name: state | place for name, state in schedules.items()}
    return rest
