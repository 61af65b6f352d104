"""The time from a launch to a run's opening lines, beside no other run and beside many."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from watch import ROOT

COMMANDS = {"template": "--epochs 1", "regression": "--epochs 1 --limit-train 32 --limit-eval 8"}
NEIGHBOURS = ("no other run", "runs of other configs", "finished runs of the same config")


def launch(script: str, place: Path) -> float:
    command = [sys.executable, str(ROOT / "scripts" / f"{script}.py"), *COMMANDS[script].split()]
    started = time.monotonic()
    with subprocess.Popen(command, cwd=place, stdout=subprocess.PIPE, text=True) as job:
        (seconds,) = [time.monotonic() - started for line in job.stdout or () if line.startswith("output")]
    return seconds


def fill(script: str, place: Path, neighbours: str, count: int) -> None:
    """With copies of one finished run, under the names that such runs have."""
    launch(script, place)
    (run,) = (place / "runs").iterdir()
    stem, config, tag = run.name.rsplit("-", 2)
    for number in range(0 if neighbours == NEIGHBOURS[0] else count):
        name = f"{number:08x}-{tag}" if neighbours == NEIGHBOURS[1] else f"{config}-{number:06x}"
        shutil.copytree(run, run.with_name(f"{stem}-{name}"), copy_function=os.link)
    shutil.rmtree(run)


def timed_start(script: str, place: Path) -> float:
    before = set(place.glob("runs/*"))
    seconds = launch(script, place)
    for run in set(place.glob("runs/*")) - before:
        shutil.rmtree(run)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    for script in COMMANDS:
        with tempfile.TemporaryDirectory() as scratch:
            places = {neighbours: Path(scratch, neighbours) for neighbours in NEIGHBOURS}
            for neighbours, place in places.items():
                place.mkdir()
                fill(script, place, neighbours, args.runs)
            rounds = [[timed_start(script, place) for place in places.values()] for _ in range(args.repeats)]
        medians = [statistics.median(times) for times in zip(*rounds)]
        for neighbours, median in zip(NEIGHBOURS, medians):
            print(f"{script}, beside {neighbours}: {median:.2f} s ({median / medians[0]:.2f})", flush=True)


if __name__ == "__main__":
    main()
