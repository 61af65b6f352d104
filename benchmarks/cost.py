"""What the guarantees cost: one script on plain Accelerate and on ours, in turn, with a large model and a tiny one."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from cost_job import LAYERS, WIDTH
from watch import ROOT, launcher

from common.tools import table

W = 4 * LAYERS * WIDTH * (WIDTH + 1)
PROCESSES = 2
PROGRAMS = {"large": ["plain", "ours", "bitwise"], "variables": ["ours"]}


def job(program: str, case: str, folder: Path, kill_epoch: int = -1) -> dict[str, float]:
    """The largest figure of any process. Memory is resident memory above that of the imports."""
    command = [*launcher("cpu", PROCESSES), ROOT / "benchmarks/cost_job.py", program, case, folder, str(kill_epoch)]
    started = time.time()
    done = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}")
    everyone = [json.loads(folder.with_suffix(f".{rank}.json").read_text()) for rank in range(PROCESSES)]
    figures = {name: max(each[name] for each in everyone) for name in everyone[0]}
    return figures | {"first_step": figures.get("first_step", 0) - started, "whole": time.time() - started}


def large(program: str, folder: Path) -> Iterator[tuple[str, float]]:
    fresh = job(program, "large", folder, kill_epoch=2)
    yield "peak in training, W", fresh["training"] / W
    yield "peak while saving, W", fresh["saving"] / W
    yield "stall per checkpoint, s", fresh["stall"]
    yield "stall with no save due, s", fresh["pause"]
    resumed = job(program, "large", folder)
    yield "peak of a resumed run, W", max(resumed["training"], resumed["saving"]) / W
    if program == "ours":
        finished = job(program, "large", folder)
        yield "finished run again: peak, W", finished["saving"] / W
        yield "finished run again: launch, s", finished["whole"]


def tiny(program: str, folder: Path) -> Iterator[tuple[str, float]]:
    figures = job(program, "tiny", folder)
    yield "tiny MLP's step, ms", 1e3 * figures["step"]
    yield "loader per sample, µs", 1e6 * figures["loader"]
    yield "time to the first step, s", figures["first_step"]


def endless(program: str, folder: Path) -> Iterator[tuple[str, float]]:
    yield "100M shuffled samples: peak, GB", job(program, "endless", folder, kill_epoch=1)["training"] / 1e9


def variables(_: str, folder: Path) -> Iterator[tuple[str, float]]:
    subprocess.run(
        [sys.executable, ROOT / "benchmarks/variables_job.py", folder], check=True, stdout=subprocess.DEVNULL
    )
    yield from json.loads((folder / "figures.json").read_text()).items()


def main() -> None:
    cases = {each.__name__: each for each in (large, tiny, endless, variables)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    measured: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        for case in args.cases:
            for program in PROGRAMS.get(case, ["plain", "ours"]) * args.repeats:
                for name, value in cases[case](program, Path(scratch, "run")):
                    measured[name][program].append(value)
                    print(f"{program}: {name}: {value:.2f}", flush=True)
                shutil.rmtree(Path(scratch, "run"), ignore_errors=True)
    rows = []
    for name, by_program in measured.items():
        medians = {program: statistics.median(values) for program, values in by_program.items()}
        ratio = f"{medians['ours'] / medians['plain']:.2f}" if medians.get("plain", 0) > 0.01 else None
        rows.append(
            {"": name}
            | {program: f"{value:.{3 if value < 0.1 else 2}f}" for program, value in medians.items()}
            | {"ratio": ratio}
        )
    print(f"\n{table(rows)}\n\nW is the weights' size, {W / 1e6:.0f} MB. The ratio is ours to plain Accelerate.")


if __name__ == "__main__":
    main()
