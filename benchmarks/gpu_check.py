"""Everything that needs a GPU, on generated data, ending in one table. Without one, the same steps run on the CPU."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from speed import GPUS, export_data, measure
from watch import ROOT, launcher

from common.tools import available_cores, table

PROCESSES = GPUS or 2
CONFIG = "cpu" if not GPUS else "multi_gpu" if GPUS > 1 else "single_gpu"
SECONDS_FOR_A_JOB = 240
TEMPLATE = "template --epochs 20"
BITWISE = (
    "cifar100 --data synthetic --recipe fast --bitwise --global-batch-size 50 --batch-size 10 --max-steps 30 "
    "--checkpoint-every-steps 10 --limit-eval 50"
)
COMPILED = "--dynamo_backend inductor --dynamo_mode reduce-overhead"


def run(command: list[Any], log: Path, kill_when: Callable[[], bool] = lambda: False) -> None:
    with log.open("w") as output:
        job = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, cwd=ROOT)
    deadline = time.monotonic() + SECONDS_FOR_A_JOB
    while job.poll() is None and not kill_when() and time.monotonic() < deadline:
        time.sleep(0.01)
    if job.returncode is None:
        for process in [*job.children(recursive=True), job]:
            process.kill()
    assert job.wait() == 0 or kill_when(), f"ended with status {job.returncode}\n{log.read_text()[-4000:]}"


def train(folder: Path, words: str, processes: int = PROCESSES, killed: bool = False, cpu: bool = False) -> Any:
    """Returns the results. With `killed`, the job is killed as soon as it has a checkpoint."""
    script, *flags = words.split()
    command = [*launcher(CONFIG if processes > 1 else "single_gpu", processes), *["--cpu"] * cpu]
    command += [ROOT / "scripts" / f"{script}.py", *flags, "--output-dir", folder]
    run(command, folder.with_suffix(".log"), lambda: killed and any(folder.glob("checkpoints/step-*")))
    if killed:
        return None
    results = json.loads((folder / "results.json").read_text())
    place = results["world_size"], results["device"]
    assert place == (processes, "cuda" if GPUS and not cpu else "cpu"), f"it ran on {place}"
    return results


def gpu_tests(folder: Path) -> str:
    tests = ["tests/scripts/test_gpu.py", "-m", "not slow"]  # the slow one runs this program
    run([sys.executable, "-P", "-m", "pytest", "-q", "-n", 4 if GPUS else 0, *tests], folder / "log")
    return (folder / "log").read_text().splitlines()[-1]


def three_line_form(folder: Path) -> str:
    expected = train(folder / "cpu", TEMPLATE, 1, cpu=True)["scores"]["error"]
    error = train(folder / "here", TEMPLATE)["scores"]["error"]
    figures = f"error {error:.5f}, and {expected:.5f} on one CPU process"
    assert abs(error / expected - 1) < 0.02, figures
    return figures


def kill_and_resume(folder: Path) -> str:
    expected = train(folder / "whole", TEMPLATE)["scores"]["error"]
    train(folder / "killed", TEMPLATE, killed=True)
    results = train(folder / "killed", TEMPLATE)
    error, step = results["scores"]["error"], results["resumed_from_step"]
    figures = f"error {error:.5f} when resumed from step {step}, and {expected:.5f} unbroken"
    assert 0 < step < results["steps"] and abs(error / expected - 1) < 0.02, figures
    return figures


def bitwise_twice(folder: Path) -> str:
    train(folder / "whole", BITWISE)
    train(folder / "killed", BITWISE, killed=True)
    results = train(folder / "killed", BITWISE, processes=1)
    assert 0 < results["resumed_from_step"] < results["steps"], "the kill came too late"
    whole, killed = ((folder / name / "model.safetensors").read_bytes() for name in ("whole", "killed"))
    assert whole == killed, "the weights differ"
    return "the same bytes unbroken, and killed and resumed on one process"


def speed(data: Path, kind: str, launch: str, rates: dict[str, float]) -> str:
    whole_batches = 3200 - 3200 % (100 * PROCESSES)  # a short one would be compiled anew
    flags = ["--data", "synthetic", "--limit-train", str(whole_batches)]
    if not rates:
        export_data("cifar100", flags, data)
    rate, _, _ = measure(kind, "cifar100", PROCESSES, flags, data, launch.split())
    rates.setdefault(kind, rate)
    return f"{rate:,.0f} samples/s" + (f", {rate / rates['ddp']:.2f}× plain DDP" if "ddp" in rates else "")


def outcome(name: str, check: Callable[[], str]) -> dict[str, str]:
    try:
        row = {"check": name, "result": "ok", "figures": check()}
    except (Exception, SystemExit) as error:
        print(f"{name}: {error}", flush=True)
        row = {"check": name, "result": "FAILED", "figures": str(error).split("\n")[0][:80]}
    print(f"{name}: {row['result']}", flush=True)
    return row


def main() -> None:
    checks = {
        "GPU tests": gpu_tests,
        "the three-line form": three_line_form,
        "a kill and resume": kill_and_resume,
        "bitwise, twice over": bitwise_twice,
    }
    entrants = {"plain DDP": ("ddp", ""), "tuned DDP": ("tuned", ""), "ours": ("ours", "")}
    if GPUS:
        entrants |= {"tuned DDP, bf16": ("tuned bf16", ""), "ours, bf16": ("ours bf16", "")}
        entrants |= {"ours, bf16, compiled": ("ours bf16", COMPILED)}
    started, rates = time.monotonic(), dict[str, float]()
    with tempfile.TemporaryDirectory() as scratch:
        # The checks share the GPUs. The speeds are taken afterwards, one at a time.
        with ThreadPoolExecutor(len(checks) if GPUS else 1) as pool:
            jobs = [partial(check, Path(tempfile.mkdtemp(dir=scratch))) for check in checks.values()]
            rows = list(pool.map(outcome, checks, jobs))
        for name, (kind, launch) in entrants.items():
            rows.append(outcome(f"ResNet-50: {name}", partial(speed, Path(scratch), kind, launch, rates)))
    device = f"{GPUS} × {torch.cuda.get_device_name()}" if GPUS else f"NO GPU: {available_cores()} CPU cores"
    print(f"\n{table(rows)}\n\n{device}, torch {torch.__version__}, {time.monotonic() - started:.0f} s in all")
    sys.exit(any(row["result"] != "ok" for row in rows))


if __name__ == "__main__":
    main()
