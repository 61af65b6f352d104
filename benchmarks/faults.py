"""Kill training with SIGKILL at random instants, let it go on, and compare with an unbroken run.

After a kill the same command is run again (plain), also with no folder named (unnamed), or run on another number of
processes (bitwise), or the launcher restarts its workers by itself (healing).
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
from watch import ROOT, launcher

AUGMENTED = "--data synthetic --flip --shift 0.1 --jitter 0.2 --schedule cosine --warmup 0.1 --limit-eval 100"
RUNS = {
    "cifar100": f"{AUGMENTED} --model compact --image-size 16 --limit-train 200 --global-batch-size 32 --batch-size 8 "
    "--epochs 4 --checkpoint-every-steps 2",
    "fashion_mnist": f"{AUGMENTED} --optimizer adamw --global-batch-size 50 --batch-size 16 --epochs 3 "
    "--checkpoint-every-steps 10",
    "segmentation": f"{AUGMENTED} --image-size 32 --limit-train 120 --global-batch-size 12 --batch-size 4 --epochs 5 "
    "--checkpoint-every-steps 3",
    "regression": "--data synthetic --schedule cosine --global-batch-size 30 --batch-size 8 --epochs 2 "
    "--checkpoint-every-steps 50",
    "template": "--epochs 20",
    "own_loop": "",
}
MODES = ("plain", "unnamed", "bitwise", "healing")
STARTED = "global batch"


class Job:
    def __init__(self, script: str, mode: str, processes: int, folder: Path, warm: bool) -> None:
        self.place = folder
        self.log = folder.with_suffix(".log")
        self.was_killed = False
        folder.mkdir(exist_ok=True)
        file = ROOT / ("benchmarks" if script == "own_loop" else "scripts") / f"{script}.py"
        flags = [file, *RUNS[script].split()]
        if mode != "unnamed":
            flags += ["--output-dir", "runs/named"]
        if mode == "bitwise":
            flags.append("--bitwise")
        restarts = ["--max_restarts", "99"] if mode == "healing" else []
        self.log.write_text("")
        if warm:
            forked = "--standalone --local-addr 127.0.0.1 --run-path --start-method fork --nproc-per-node"
            command = [*forked.split(), processes, *restarts, *flags]
        else:
            command = [*launcher("cpu" if processes > 1 else "single_gpu", processes), *restarts, *flags]
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(list(map(str, command)), warm)
        )
        self.process.start()

    def _run(self, command: list[str], warm: bool) -> None:
        os.chdir(self.place)
        for descriptor in 1, 2:
            os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND), descriptor)
        if not warm:
            os.execv(command[0], command)
        sys.modules["torch.distributed.run"].main(command)

    def find(self, pattern: str) -> list[Path]:
        return list(self.place.glob(f"runs/*/{pattern}"))

    def starts(self) -> int:
        return self.log.read_text().count(STARTED)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while self.process.is_alive() and not condition():
            time.sleep(0.003)

    def kill_once(self, rng: random.Random, aim_at_save: bool, spare_launcher: bool) -> str | None:
        """Returns what the run was doing, or None if it ended first."""
        starts = self.starts()
        if aim_at_save or rng.random() > 0.15:
            self.wait_until(lambda: self.starts() > starts)
        time.sleep(rng.uniform(0.2, 1.2))
        aimed = time.time()

        def saving() -> bool:
            with contextlib.suppress(OSError):
                # An older one is what the last kill left.
                return any(each.stat().st_mtime > aimed - 0.15 for each in self.find("checkpoints/.partial"))
            return False

        if aim_at_save:
            self.wait_until(saving)
        if not self.process.is_alive() or self.find("results.json"):
            return None
        main = psutil.Process(self.process.pid)
        if not (workers := main.children()) and spare_launcher:
            return None
        # Either the whole job at once, as when a machine dies, or one worker, as when memory runs out.
        one = spare_launcher or (workers and not aim_at_save and rng.random() < 0.4)
        for victim in [workers[0] if aim_at_save else rng.choice(workers)] if one else [*main.children(True), main]:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        self.was_killed = not spare_launcher
        doing = "starting" if self.starts() == starts else "saving" if saving() else "running"
        psutil.wait_procs(workers) if spare_launcher else self.process.join()
        return doing

    def outcome(self, mode: str) -> list[bytes] | None:
        self.process.join()
        has_failed = self.process.exitcode and not self.was_killed
        # A run that began anew, or set a file of its own aside, would end with the same bytes.
        if not self.find("results.json") or has_failed or len(self.find("checkpoints")) != 1 or self.find("replaced-*"):
            print(self.log.read_text())
            return None
        names = ["model.safetensors"] if mode == "bitwise" else ["model.safetensors", "metrics.jsonl"]
        return [self.find(name)[0].read_bytes() for name in names]


def try_run(
    script: str, mode: str, folder: Path, rng: random.Random, most: int, warm: bool
) -> tuple[Counter[str], Job]:
    """Kills one run up to `most` times, and returns the kills and the job that is left to finish it."""
    kills = Counter[str]()

    def start() -> Job:
        return Job(script, mode, rng.randint(1, 4) if mode == "bitwise" else 2, folder, warm)

    job = start()
    while kills.total() < most and job.process.is_alive() and not job.find("results.json"):
        if doing := job.kill_once(rng, aim_at_save=rng.random() < 0.35, spare_launcher=mode == "healing"):
            kills[doing] += 1
            if mode == "unnamed" and job.find("results.json"):  # it had just finished, so it would train anew
                break
            job = job if mode == "healing" else start()
    return kills, job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scripts", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--warm", action="store_true", help="fork torch's launcher and its workers after the imports")
    args = parser.parse_args()
    if args.warm:
        for name in "torch._dynamo", "torch.distributed.run", "accelerate", "matplotlib.figure":
            __import__(name)
    rng, kills, failures = random.Random(args.seed), Counter[str](), 0
    cases = [case for case in itertools.product(args.scripts, args.modes) if case != ("template", "bitwise")]
    with tempfile.TemporaryDirectory() as scratch:
        folders, unbroken = (Path(scratch, str(number)) for number in itertools.count()), {}
        for index, (script, mode) in enumerate(cases, 1):
            if (key := (script, "bitwise" if mode == "bitwise" else "plain")) not in unbroken:
                unbroken[key] = Job(*key, 2, next(folders), args.warm).outcome(mode)
            while (left := args.kills * index // len(cases) - kills.total()) > 0 and not failures:
                made, job = try_run(script, mode, next(folders), rng, left, args.warm)
                same = job.outcome(mode) == unbroken[key] is not None
                kills, failures = kills + made, failures + (not same)
                print(
                    f"{script}, {mode}: killed {made.total()} times, {'identical' if same else 'DIFFERENT'}", flush=True
                )
    print(f"{kills.total()} kills ({', '.join(f'{n} while {doing}' for doing, n in kills.items())})")
    print(f"{failures} runs lost or changed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
