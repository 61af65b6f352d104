"""Samples per second on each reference recipe: ours, plain DDP, tuned DDP and Lightning, in turn."""

import argparse
import importlib
import importlib.util
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from watch import ROOT, launcher, watch

from common.data import load_images, load_segmentation, load_table
from common.small_maps.matmul import linear
from common.tools import available_cores, bfloat16_hint, table

GPUS = torch.cuda.device_count()
STEPS = {"cifar100": 25, "fashion_mnist": 1407, "segmentation": 15, "regression": 3840}


def export_data(script: str, flags: list[str], folder: Path) -> None:
    """Fills our cache, and gives the baselines the same decoded samples."""
    args = importlib.import_module(f"common.scripts.{script}").parse_args(flags)
    if script in ("cifar100", "fashion_mnist"):
        data = load_images(args, *((3, 100) if script == "cifar100" else (1, 10)))
    else:
        data = load_table(args) if script == "regression" else load_segmentation(args)
    for name in ("inputs", "targets"):
        for label, split in ("train", data.train), ("scored", data.evaluation[0]):
            np.save(folder / f"{label}-{name}.npy", split.arrays[name][split.rows])
    (folder / "spec.json").write_text(json.dumps(data.spec))


def measure(
    kind: str, script: str, processes: int, flags: list[str], data: Path, launch: list[str]
) -> tuple[float, ...]:
    """Samples per second, seconds to the end of the first step, and the largest process's memory."""
    steps = STEPS[script] * (20 if GPUS and STEPS[script] < 100 else 1)
    with tempfile.TemporaryDirectory() as output:
        if kind.startswith("ours"):
            if kind.endswith("bf16"):
                launch = [*launch, "--mixed_precision", "bf16"]
            config = "single_gpu" if processes == 1 else "multi_gpu" if GPUS else "cpu"
            command = [*launcher(config, processes), *launch, ROOT / "benchmarks/announce.py", script, *flags]
            command += ["--max-steps", steps, "--limit-eval", 2, "--output-dir", output]
        else:
            command = [*torchrun(processes), kind, script, steps, data, output]
        first_step, memory = watch(command, lambda text: "first step done" in text)
        results = json.loads(Path(output, "results.json").read_text())
    assert results["world_size"] == processes
    return results["train_samples_per_second"], first_step, memory[0]


def torchrun(processes: int) -> list[Any]:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*command, "--nproc-per-node", processes, ROOT / "benchmarks/baselines.py"]


def whole_command(script: str, processes: int, flags: list[str], data: Path, repeats: int) -> dict[str, Any]:
    """Seconds from launch to exit for the whole recipe, with evaluation and saving."""
    seconds: dict[str, list[float]] = {"ours": [], "plain DDP": []}
    for program in list(seconds) * repeats:
        with tempfile.TemporaryDirectory() as output:
            ours = [*launcher("multi_gpu" if GPUS else "cpu", processes), ROOT / f"scripts/{script}.py", *flags]
            command = (
                [*ours, "--output-dir", output]
                if program == "ours"
                else [*torchrun(processes), "whole", script, 0, data, output]
            )
            started = time.perf_counter()
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
            seconds[program].append(time.perf_counter() - started)
    cells = {
        name: f"{statistics.median(each):.1f} s ({min(each):.1f}-{max(each):.1f})" for name, each in seconds.items()
    }
    ratio = statistics.median(seconds["plain DDP"]) / statistics.median(seconds["ours"])
    return {"whole command": script, **cells, "speed vs DDP": f"{ratio:.2f}"}


def matmul_rate() -> float:
    """The best float32 FLOP/s that all the cores, or all the GPUs, reach in any large product or convolution."""
    torch.set_num_threads(available_cores())
    torch.set_float32_matmul_precision("high" if GPUS else "highest")
    size, device = (8192, "cuda") if GPUS else (2048, "cpu")
    matrix, rates = torch.rand(size, size, device=device), []
    maps = torch.rand(size // 64, 256, 16, 16, device=device).contiguous(memory_format=torch.channels_last)
    filters = torch.rand(256, 256, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    kernels: list[tuple[Any, torch.Tensor, torch.Tensor]] = [(torch.mm, matrix, matrix), (linear, matrix, matrix)]
    for kernel, inputs, weights in [*kernels, (torch.conv2d, maps, filters)] * 6:
        started = time.perf_counter()
        (outputs := kernel(inputs, weights))[0].sum().item()
        rates.append(2 * outputs.numel() * weights[0].numel() / (time.perf_counter() - started))
    return max(1, GPUS) * max(rates)


def resnet_flops(ours: bool) -> float:
    """Per sample, forward and backward."""
    import torchvision

    from common.small_maps import use_matmul_convolutions

    model = torchvision.models.resnet50(num_classes=100)
    with FlopCounterMode(display=False) as counter:
        (use_matmul_convolutions(model) if ours else model).eval()(torch.rand(2, 3, 32, 32)).sum().backward()
    return counter.get_total_flops() / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--programs", nargs="+", help="only these, such as ours, tuned or 'ours bf16'")
    parser.add_argument("--whole", nargs="*", default=["fashion_mnist", "regression"], help="time these to the end too")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--processes", type=int, default=GPUS or 2)
    parser.add_argument("--launch", default="", help="launch options for our scripts, such as '--mixed_precision bf16'")
    for script in STEPS:
        parser.add_argument(
            f"--{script.replace('_', '-')}", default="synthetic", help="its --data, then any data flags"
        )
    args = parser.parse_args()
    kinds = ["ours", "ddp", "tuned", *(["lightning"] if importlib.util.find_spec("lightning") else [])]
    kinds += ["ours bf16", "tuned bf16"] if GPUS or bfloat16_hint() else []
    # The one-process runs show the scaling.
    everyone = [(kind, args.processes) for kind in kinds]
    if args.processes > 1:
        everyone.append(("ours", 1))
    if args.programs:
        everyone = [(kind, args.processes) for kind in dict.fromkeys(["ddp", *args.programs])]
    rows: list[dict[str, Any]] = []
    wholes = []
    peak = matmul_rate()
    for script in args.scripts:
        flags = ["--recipe", "reference", "--data", *shlex.split(getattr(args, script))]
        entrants = [each for each in everyone if "bf16" not in each[0] or script in ("cifar100", "segmentation")]
        runs: dict[tuple[str, int], list[tuple[float, ...]]] = {entrant: [] for entrant in entrants}
        with tempfile.TemporaryDirectory() as data:
            export_data(script, flags, Path(data))
            for kind, processes in entrants * args.repeats:
                runs[kind, processes].append(
                    measure(kind, script, processes, flags, Path(data), shlex.split(args.launch))
                )
                print(f"{script}, {kind} on {processes}: {runs[kind, processes][-1][0]:,.1f} samples/s", flush=True)
            if script in args.whole and args.processes > 1:
                wholes.append(whole_command(script, args.processes, flags, Path(data), args.repeats))
        baseline = statistics.median(run[0] for run in runs["ddp", args.processes])
        for (kind, processes), measured in runs.items():
            rates = [run[0] for run in measured]
            rate, first_step, memory = map(statistics.median, zip(*measured))
            digits, limited = 1 if rate < 100 else 0, script == "cifar100" and "bf16" not in kind
            rows.append({
                "script": script, "data": Path(flags[3]).name, "program": kind, "processes": processes,
                "samples/s (range)": f"{rate:,.{digits}f} ({min(rates):,.{digits}f}-{max(rates):,.{digits}f})",
                "vs DDP": f"{rate / baseline:.2f}", "first step": f"{first_step:.1f} s", "peak MB": round(memory),
                "of the limit": f"{rate * resnet_flops(kind == 'ours') / peak:.0%}" if limited else None,
            })  # fmt: skip
    device = f"{GPUS} × {torch.cuda.get_device_name()}" if GPUS else f"{available_cores()} cores"
    print(f"\n{table(rows)}\n\n{table(wholes)}\n")
    print(f"{device}, torch {torch.__version__}, best float32 kernel at {peak / 1e9:,.0f} GFLOP/s")


if __name__ == "__main__":
    main()
