"""Kill training with SIGKILL at random instants, run the same command again, and compare with an unbroken run."""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
from watch import ROOT, launcher

AUGMENTED = "--flip --shift 0.1 --jitter 0.2 --schedule cosine --warmup 0.1 --limit-eval 100"
RUNS = {
    "cifar100": f"{AUGMENTED} --model resnet18 --limit-train 200 --global-batch-size 32 --batch-size 8 --epochs 5 "
    "--checkpoint-every-steps 3",
    "fashion_mnist": f"{AUGMENTED} --optimizer adamw --global-batch-size 50 --batch-size 16 --epochs 5 "
    "--checkpoint-every-steps 25",
    "segmentation": f"{AUGMENTED} --limit-train 120 --global-batch-size 12 --batch-size 4 --epochs 6 "
    "--checkpoint-every-steps 3",
    "regression": "--schedule cosine --global-batch-size 30 --batch-size 8 --epochs 5 --checkpoint-every-steps 100",
}


def start(script: str, folder: Path) -> psutil.Popen:
    flags = ["--data", "synthetic", "--output-dir", folder, *RUNS[script].split()]
    with folder.with_suffix(".log").open("w") as log:
        return psutil.Popen(
            [*launcher("cpu", 2), ROOT / "scripts" / f"{script}.py", *flags], stdout=log, stderr=subprocess.STDOUT
        )


def wait_until(job: psutil.Popen, condition: Callable[[], bool]) -> None:
    while job.poll() is None and not condition():
        time.sleep(0.002)


def kill_once(script: str, folder: Path, rng: random.Random, aim_at_save: bool) -> str | None:
    """Returns what the run was doing, or None if it ended first."""
    job, partial = start(script, folder), folder / "checkpoints" / ".partial"
    if not aim_at_save and rng.random() < 0.15:
        time.sleep(rng.uniform(2, 8))
    else:
        wait_until(job, lambda: "global batch" in folder.with_suffix(".log").read_text())
        time.sleep(rng.uniform(0, 1.5))
    started = time.time()

    def saving() -> bool:
        with contextlib.suppress(OSError):
            return partial.stat().st_mtime > started - 0.3  # an older one is what the last kill left
        return False

    if aim_at_save:
        wait_until(job, saving)
    if job.poll() is not None:
        return None
    workers = job.children(recursive=True)
    # Either the whole job at once, as when a machine dies, or one worker, as when memory runs out.
    for victim in [*workers, job] if aim_at_save or not workers or rng.random() < 0.6 else [rng.choice(workers)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    job.wait()
    if "global batch" not in folder.with_suffix(".log").read_text():
        return "starting"
    return "saving" if saving() else "running"


def outcome(script: str, folder: Path) -> list[bytes] | None:
    if not (folder / "results.json").exists() and start(script, folder).wait() != 0:
        print(folder.with_suffix(".log").read_text())
        return None
    return [(folder / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scripts", nargs="+", choices=list(RUNS), default=list(RUNS))
    args = parser.parse_args()
    rng, kills, failures = random.Random(args.seed), Counter[str](), 0
    for index, script in enumerate(args.scripts, 1):
        with tempfile.TemporaryDirectory() as scratch:
            expected, quota = outcome(script, Path(scratch, "unbroken")), args.kills * index // len(args.scripts)
            while kills.total() < quota and not failures:
                folder, before = Path(tempfile.mkdtemp(dir=scratch), "run"), kills.total()
                while kills.total() < quota and not (folder / "results.json").exists():
                    if doing := kill_once(script, folder, rng, aim_at_save=kills.total() % 3 == 1):
                        kills[doing] += 1
                    elif not (folder / "results.json").exists():  # it failed by itself
                        print(folder.with_suffix(".log").read_text())
                        failures += 1
                        break
                same = expected is not None and outcome(script, folder) == expected
                failures += not same
                print(
                    f"{script}: killed {kills.total() - before} times, {'identical' if same else 'DIFFERENT'}",
                    flush=True,
                )
    print(f"{kills.total()} kills ({', '.join(f'{n} while {doing}' for doing, n in kills.items())})")
    print(f"{failures} runs lost or changed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
