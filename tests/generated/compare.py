"""python compare.py COUNT [FIRST_SEED]: generated loops against plain PyTorch, on 1 to 3 processes and after a kill.

The kill is a SIGKILL at a random one of the loop's own marks and the run's syncs to disk, `end_training`'s included.
"""

import contextlib
import functools
import os
import random
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

sys.path.append(str(Path(__file__).parents[1]))
from groups import run_group  # noqa: E402
from helpers import logged, results  # noqa: E402
from loop import Features, Plain, train  # noqa: E402

from common import Accelerator  # noqa: E402
from common.errors import UserError  # noqa: E402

SIZES = 1, 2, 3
chances = []


def run_loop(root, seed, name, kill_at=None):
    """Leaves what the last process's script held, and how many chances to die the main process had."""
    features, fsync = Features.drawn(seed), os.fsync
    chances.clear()
    accelerator = Accelerator(run_dir=root / str(seed) / name, config={}, **features.arguments())

    accelerator.ignore(chances)

    def may_die():
        if accelerator.is_main_process:
            chances.append(None)
            if len(chances) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    with (
        mock.patch("os.fsync", lambda descriptor: may_die() or fsync(descriptor)),
        mock.patch("common.accelerator.display.report.draw_report", return_value=b""),
    ):
        try:
            held = train(features, accelerator, may_die)
        except UserError as error:
            (root / f"stopped-{seed}").write_text(error.message)
            return
    if accelerator.is_last_process:
        torch.save(held, accelerator.run_dir.with_suffix(f".{len(list(accelerator.run_dir.parent.glob(f'{name}.*')))}"))
    if accelerator.is_main_process:
        (accelerator.run_dir.parent / f"chances-{name}").write_text(str(len(chances)))


def in_group(size, log, *jobs):
    def quietly():
        for descriptor in 1, 2:
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
        for job in jobs:
            job()

    return run_group(quietly, size)


def held_by(folder, launch=0):
    return torch.load(folder.with_suffix(f".{launch}"), map_location="cpu")


def check(root, seed):
    features, folder = Features.drawn(seed), root / str(seed)
    plain = Plain(features.accumulation)
    expected = train(features, plain)
    for size in SIZES:
        run = folder / f"on-{size}"
        assert results(run)["world_size"] == size
        torch.testing.assert_close(held_by(run), expected, rtol=1e-4, atol=2e-5)
        rows = [{name: row[name] for name in row if name != "epoch"} for row in logged(run) if "split" in row]
        assert [row.pop("split") for row in rows] == [row["split"] for row in plain.logged]
        wanted = [{name: row[name] for name in row if name != "split"} for row in plain.logged]
        torch.testing.assert_close(rows, wanted, rtol=1e-4, atol=2e-5)
        if features.bitwise:
            torch.testing.assert_close(held_by(run)["weights"], held_by(folder / "on-1")["weights"], rtol=0, atol=0)

    whole, killed = folder / f"on-{SIZES[seed % 3]}", folder / "killed"
    for launch in 0, 1:  # resumed, and then run again
        torch.testing.assert_close(held_by(killed, launch), held_by(whole), rtol=0, atol=0)
    for name in "model.safetensors", "metrics.jsonl":
        assert (killed / name).read_bytes() == (whole / name).read_bytes(), name


def compare(root, seeds):
    """Returns the mismatches."""
    log = root / "log"
    for size in SIZES:
        ours = [seed for seed in seeds if SIZES[seed % 3] == size]
        statuses = in_group(size, log, *(functools.partial(run_loop, root, seed, f"on-{size}") for seed in seeds))
        assert not any(statuses), log.read_text()[-3000:]
        ours = [seed for seed in ours if not (root / f"stopped-{seed}").exists()]
        for seed in ours:
            count = int((root / str(seed) / f"chances-on-{size}").read_text())
            rng = random.Random(seed)
            kill_at = count - rng.randrange(20 if rng.random() < 0.3 else count)  # often within end_training
            statuses = in_group(size, log, functools.partial(run_loop, root, seed, "killed", kill_at))
            assert statuses[0] == -signal.SIGKILL, log.read_text()[-3000:]
        twice = [functools.partial(run_loop, root, seed, "killed") for seed in ours for _ in range(2)]
        assert not twice or not any(in_group(size, log, *twice)), log.read_text()[-3000:]
    mismatches = []
    for seed in seeds:
        if (stop := root / f"stopped-{seed}").exists():
            mismatches.append(f"false stop in seed {seed}: {Features.drawn(seed)}\n{stop.read_text()}")
            continue
        try:
            check(root, seed)
        except (AssertionError, ValueError) as error:
            mismatches.append(f"seed {seed}: {Features.drawn(seed)}\n{error}")
    return mismatches


def main(count, first=0):
    torch.set_num_threads(1)
    mismatches = []
    for start in range(first, first + count, 30):
        seeds = range(start, min(start + 30, first + count))
        with contextlib.ExitStack() as cleanup:
            found = compare(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), seeds)
        mismatches += found
        for each in found:
            print(each, end="\n\n")
        stops = sum(each.startswith("false stop") for each in mismatches)
        print(f"{seeds.stop - first} loops, {len(mismatches) - stops} mismatches, {stops} false stops", flush=True)
    sys.exit(bool(mismatches))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
