"""Runs side by side. No torch here, so that it answers at once."""

import contextlib
import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from common.accelerator import cell, formats, table
from common.errors import refuse_if_any, warn

Values = dict[str, Any]


class Run(NamedTuple):
    options: Values
    outcome: Values
    asked: Values  # what the command had asked for, in the place of adapted options


def compare(folders: list[Path]) -> None:
    tasks: dict[str | None, dict[Path, Run]] = {}
    problems = []
    for folder in (each for named in folders for each in runs_in(named)):
        if folder.is_file() or ((folder / "data.png").exists() and not (folder / "model.json").exists()):
            warn(f"{folder} is no training run, so it is left out.")
            continue
        try:
            run = read(folder)
            tasks.setdefault(task_of(folder), {})[folder] = run
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            problems.append(f"{folder}: {getattr(error, 'strerror', None) or 'its files are damaged, or are not ours'}")
    if tasks:
        print("\n\n".join(map(side_by_side, tasks.values())))
    refuse_if_any(problems, "these have no readable results.json or model.json:")


def side_by_side(runs: dict[Path, Run]) -> str:
    everyones = [run.options for run in runs.values()]
    all_names = dict.fromkeys(name for options in everyones for name in options)
    names = [name for name in all_names if differs(name, everyones)]
    rows = [
        {"run": folder, **{name: shown(run.options.get(name)) for name in names}, **run.outcome}
        for folder, run in runs.items()
    ]
    # What a run has adapted to its data may differ from fold to fold.
    commands = [row | {name: shown(value) for name, value in runs[row["run"]].asked.items()} for row in rows]
    shaping = [name for name in names if len({each[name] for each in commands}) > 1 and name not in ("seed", "fold")]
    if means := over_repeats(commands, shaping):
        heading = "Mean ± standard deviation of finished runs that differ only in seed or fold:"
        return f"{table(rows)}\n\n{heading}\n{table(means)}"
    return table(rows)


def differs(name: str, everyones: list[Values]) -> bool:
    """A flag that is off equals one that an older run did not know."""
    known = [options[name] for options in everyones if name in options]
    if len(known) < len(everyones) and any(known):
        return True
    return len({repr(None if value in (None, []) or value is False else value) for value in known}) > 1


def runs_in(folder: Path) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for them."""
    if (folder / "model.json").exists():
        return [folder]
    return sorted(file.parent for file in folder.glob("*/model.json")) or [folder]


def task_of(folder: Path) -> str | None:
    file = folder / "model.json"
    return json.loads(file.read_bytes()).get("task") if file.exists() else None


def read(folder: Path) -> Run:
    finished = (folder / "results.json").exists()
    record = json.loads((folder / ("results.json" if finished else "model.json")).read_bytes())
    splits = {name: record[name] for name in ("validation", "test", "scores") if name in record}
    if not finished:  # its latest scores, up to a line that a kill may have torn
        with contextlib.suppress(OSError, ValueError), (folder / "metrics.jsonl").open("rb") as log:
            for row in (row for row in map(json.loads, log) if "split" in row):
                splits[row["split"]] = row
                record["steps"] = row["step"]
        steps = f"{record.get('steps', 0):,} (unfinished)"
    elif (newest := formats.newest_step(folder)) > record["steps"]:
        steps = f"{record['steps']:,} (unfinished: newer weights at {newest:,})"
    else:
        steps = record["steps"]
    outcome: Values = {"steps": steps}
    splits |= {"baseline": record.get("baseline", {})}
    for split, scores in splits.items():
        outcome |= {f"{split}/{name}": value for name, value in scores.items() if isinstance(value, float)}
    # With --batch-size, the global batch follows the number of processes.
    more = {name: record[name] for name in ("script", "seed", "global_batch_size", "mixed_precision") if name in record}
    if isinstance(arguments := record["options"].get("arguments"), list):
        more["arguments"] = re.sub(r"--seed \S+ ?", "", " ".join(arguments)).strip()
    options = {name: x for name, x in record["options"].items() if name != "pretrained_checksum"} | more
    return Run(options, outcome, record.get("asked", {}))


def over_repeats(rows: list[Values], names: list[str]) -> list[Values]:
    groups: dict[tuple[Any, ...], dict[Any, Values]] = {}
    for row in rows:
        if isinstance(row["steps"], int):
            folds = (row.get("fold") or "").partition(",")[2]
            groups.setdefault((*(row[name] for name in names), folds), {})[row.get("seed"), row.get("fold")] = row
    means = []
    for options, repeats in groups.items():
        if len(repeats) > 1:
            mean = {"runs": len(repeats), **dict(zip(names, options))}
            for name in next(iter(repeats.values())):
                values = [row.get(name) for row in repeats.values()]
                if all(isinstance(value, float) for value in values):
                    mean[name] = f"{cell(statistics.mean(values))} ± {cell(statistics.stdev(values))}"  # type: ignore[type-var]
            means.append(mean)
    return means


def shown(value: Any) -> str | None:
    if value in (None, []):
        return None
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
