"""The functions of the first verify.py, which `common.scripts.verify` still has."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from common.errors import UserError

PROCESSES = 3  # so that most batches divide unevenly
TOLERANCES = {1: 1e-3, 2: 3e-2, 3: 3e-2}  # of a gradient, by update: training amplifies rounding
OWN_GENERATOR = "a data set with a generator of its own. Draw from torch, numpy.random or random, which the run seeds."


class Trial:
    """One finished run of the script."""

    def __init__(self, args: argparse.Namespace, folder: Path, processes: int, kill_step: int = 0) -> None:
        if kill_step:
            launch(args, folder, processes, kill_step)
        status, self.output = launch(args, folder, processes, 0)
        if status or not (folder / "trace.pt").exists():
            ending = self.output.split('Traceback (most recent call last):\n  File "<frozen runpy>"')[0][-3000:]
            problem = "failed" if status else "did not reach end_training of a common.Accelerator"
            raise UserError(
                f"on {processes} of {PROCESSES} processes, {args.script} {problem}:\n{ending or self.output[:6000]}"
            )
        self.trace = torch.load(folder / "trace.pt", weights_only=True)
        self.results = json.loads((folder / "results.json").read_text())
        self.rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        self.steps = [row for row in self.rows if "split" not in row]
        self.weights = load_file(folder / "model.safetensors")
        if self.results["world_size"] != processes:
            raise UserError(f"{args.script} ran on {self.results['world_size']} processes, not on {processes}.")


def launch(args: argparse.Namespace, folder: Path, processes: int, kill_step: int) -> tuple[int, str]:
    launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {processes}".split()
    trial = ["-m", "common._trial", str(folder), str(kill_step), str(args.script), *args.flags]
    command = [sys.executable, *launcher * (processes > 1), *trial]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode, done.stdout


def size_faults(one: Trial, several: Trial) -> Iterator[str]:
    """What differs, then the likely causes."""
    if (sizes := [each.results["global_batch_size"] for each in (one, several)])[0] != sizes[1]:
        yield f"the global batch is {sizes[0]} on one process, and {sizes[1]} on {PROCESSES}."
        yield "a batch size that follows the number of processes. Fix it, as with --global-batch-size."
    elif tensor := first_other_gradient(one, several) or first_other_bytes(one, several, only_if_bitwise=True):
        yield tensor
        yield from likely_causes(one, several)
    elif [row.get("lr") for row in one.steps[:3]] != [row.get("lr") for row in several.steps[:3]]:
        yield "the learning rates differ."
        yield "a rate or a schedule that follows the number of processes. A batch is a global one, so it need not."
    elif warned := re.search(
        r"Warning: ((logged values differ|the buffer|a single number|a batch had).*)", several.output
    ):
        yield warned[1]


def first_other_gradient(one: Trial, several: Trial) -> str | None:
    looseness = 1 if one.results["mixed_precision"] == "no" else 30
    for update, ours in one.trace["gradients"].items():
        theirs = several.trace["gradients"].get(update, {})
        whole = norm(*ours.values())
        for name, gradient in ours.items():
            gap = norm(gradient - theirs.get(name, 0))
            if not gap <= looseness * TOLERANCES[update] * (norm(gradient) + 0.1 * whole):
                return f"in update {update}, the gradient of {name} differs by {gap / (norm(gradient) or 1):.0%}."
    losses = one.steps[0]["loss"], several.steps[0]["loss"]
    if abs(losses[0] - losses[1]) > looseness * TOLERANCES[1] * abs(losses[0]):
        return f"the first loss is {losses[0]:.4g} on one process, and {losses[1]:.4g} on {PROCESSES}."
    return None


def likely_causes(one: Trial, several: Trial) -> Iterator[str]:
    causes = []
    remedy = "Pass bitwise=True with a micro_batch (--bitwise in the shipped scripts)."
    ratio = one.steps[0]["loss"] / (several.steps[0]["loss"] or 1e-30)
    summed = 0.9 * PROCESSES < ratio < 1.1 * PROCESSES
    if one.trace["own_generator"]:
        causes.append(OWN_GENERATOR)
    if summed:
        causes.append('a summed loss given as a mean. Call accelerator.backward(loss, reduction="sum").')
    if one.trace["draws"] and not one.results["shape"]["bitwise"]:
        causes.append(f"dropout or other random draws in the step, which follow the forward passes. {remedy}")
    elif one.trace["draws"]:
        causes.append(
            "random draws that only some passes or processes make, as in an evaluation before the forward pass. "
            "Move them after optimizer.step(), or evaluate on a prepared loader."
        )
    if one.trace["batchnorm"] and not one.results["shape"]["bitwise"]:
        causes.append(f"BatchNorm, which normalises each forward pass by itself. {remedy}")
    yield from causes
    if not causes:
        yield f"a loss that compares samples, as a contrastive one does: each pass sees only its own. {remedy}"
        yield "a mean over tokens or pixels without count=, or a collate_fn whose padding or draws reach the loss."


def first_other_bytes(first: Trial, second: Trial, only_if_bitwise: bool = False) -> str | None:
    if only_if_bitwise and not first.results["shape"]["bitwise"]:
        return None
    differing = (name for name, tensor in first.weights.items() if not tensor.equal(second.weights[name]))
    return next((f"the final {name} has other bytes." for name in differing), None)


def resume_faults(whole: Trial, resumed: Trial) -> Iterator[str]:
    rows = zip(whole.rows, resumed.rows)
    # Times differ in any two runs.
    other = (n for a, b in rows for n in a if a[n] != b.get(n) and not re.search("time|sec|speed|per_s|elapsed", n))
    if difference := first_other_bytes(whole, resumed) or next((f"the logged {name} differs." for name in other), None):
        yield difference
        if whole.trace["own_generator"]:
            yield OWN_GENERATOR
        else:
            yield (
                "state in a plain variable, such as a counter, `enumerate` or a running sum, which starts afresh on a "
                "resume. Count with accelerator.updates, and hand other state to register_for_checkpointing."
            )


def norm(*tensors: Any) -> float:
    return sum(tensor.double().square().sum().item() for tensor in tensors) ** 0.5


def report(guarantee: str, faults: list[str]) -> bool:
    print(f"{'FAILS' if faults else 'holds'}  {guarantee}" + "".join(f": {each}" for each in faults[:1]), flush=True)
    for cause in faults[1:]:
        print(f"       Likely cause: {cause}", flush=True)
    return not faults
