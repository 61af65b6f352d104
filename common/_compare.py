"""Runs side by side. No torch here, so that it answers at once."""

import contextlib
import json
from pathlib import Path
from typing import Any

from common._system.progress import table
from common.errors import refuse_if_any

Run = tuple[dict[str, Any], dict[str, Any]]  # options, and outcome


def compare(folders: list[Path]) -> None:
    runs, problems = {}, []
    for folder in folders:
        try:
            runs[folder] = _read(folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            problems.append(f"{folder}: {getattr(error, 'strerror', None) or 'its files are damaged'}")
    options = [options for options, _ in runs.values()]
    # A flag that is off equals one that an older run did not know.
    names = [
        name for name in {n: 0 for each in options for n in each} if len({repr(o.get(name) or 0) for o in options}) > 1
    ]
    rows = [
        {"run": folder, **{name: _shown(options.get(name)) for name in names}, **outcome}
        for folder, (options, outcome) in runs.items()
    ]
    if rows:
        print(table(rows))
    refuse_if_any(problems, "these have no readable results.json or model.json:")


def _read(folder: Path) -> Run:
    finished = (folder / "results.json").exists()
    record = json.loads((folder / ("results.json" if finished else "model.json")).read_bytes())
    splits = {name: record[name] for name in ("validation", "test") if name in record}
    if not finished:  # its latest scores, up to a line that a kill may have torn
        with contextlib.suppress(OSError, ValueError), (folder / "metrics.jsonl").open("rb") as log:
            for row in (row for row in map(json.loads, log) if "split" in row):
                splits[row["split"]], record["steps"] = row, row["step"]
    outcome = {"steps": record["steps"] if finished else f"{record.get('steps', 0):,} (unfinished)"}
    for split, scores in splits.items():
        outcome |= {f"{split}/{name}": value for name, value in scores.items() if isinstance(value, float)}
    # With --batch-size, the global batch follows the number of processes.
    launch = {name: record[name] for name in ("global_batch_size", "mixed_precision") if name in record}
    return record["options"] | launch, outcome


def _shown(value: Any) -> str | None:
    return None if value in (None, []) else ",".join(map(str, value)) if isinstance(value, list) else str(value)
