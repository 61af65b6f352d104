"""What a step, a sync, a save and a resume send: the collectives, and the bytes that one process puts into them.

Then how often the host waits for the device in a step, and what it fetches between epochs, on two pretended GPUs.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.profiler import profile
from torch.utils.data import DataLoader, TensorDataset
from watch import ROOT, launcher

from common import Accelerator
from common.tools import table

PROCESSES = 2, 4, 8, 16
WIDTH, STEPS, SAVE_STEP = 256, 12, 10
ITEM_BYTES = {"float": 4, "long int": 8, "int": 4, "unsigned char": 1}

Traffic = tuple[int, int]


def traffic(profiler: profile) -> Traffic:
    profiler.stop()
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(f"{scratch}/trace.json")
        events = json.loads(Path(scratch, "trace.json").read_text())["traceEvents"]
    calls = [event["args"] for event in events if event["name"].startswith("gloo:")]
    return len(calls), sum(math.prod(each["Input Dims"][0]) * ITEM_BYTES[each["Input type"][0]] for each in calls)


def train(folder: Path, epochs: int, bitwise: bool) -> list[Traffic]:
    """The traffic up to the first step, and then that of each step with whatever follows it."""
    accelerator = Accelerator(run_dir=folder, save_every=SAVE_STEP, bitwise=bitwise, micro_batch=1)
    model, batch = nn.Linear(WIDTH, WIDTH, bias=False), accelerator.num_processes
    loader = DataLoader(TensorDataset(torch.ones(STEPS * batch, WIDTH)), batch)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    measured, profiler = [], profile(record_shapes=True)
    profiler.start()
    for _ in accelerator.epochs(loader, epochs):
        for (inputs,) in loader:
            measured.append(traffic(profiler))
            profiler = profile(record_shapes=True)
            profiler.start()
            accelerator.backward(model(inputs).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    profiler.stop()
    accelerator.end_training()
    return measured


@mock.patch("common.accelerator.processes.shared_sums.may_share_memory", lambda: False)  # as on several machines
def worker(folder: Path) -> None:
    fresh = train(folder / "run", 1, bitwise=False)
    resumed = train(folder / "run", 2, bitwise=False)
    bitwise = train(folder / "bitwise", 1, bitwise=True)
    step = min(fresh[1:])

    def beyond_step(total: Traffic) -> Traffic:
        return total[0] - step[0], total[1] - step[1]

    # The first steps are each followed by a sync.
    row = {"step": step, "bitwise step": min(bitwise[1:]), "sync": beyond_step(fresh[2])}
    row |= {"save": beyond_step(fresh[SAVE_STEP]), "resume": resumed[0]}
    if os.environ["RANK"] == "0":
        cells = {name: f"{count} / {size:,}" for name, (count, size) in row.items()}
        (folder / "row.json").write_text(json.dumps({"processes": int(os.environ["WORLD_SIZE"])} | cells))


def on_pretended_gpus() -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(ROOT / "tests/groups.py"), "pretend/gpu_waits", folder, "2"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(Path(folder, "waits.json").read_text())


def main() -> None:
    rows = []
    for processes in PROCESSES:
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run([*launcher("cpu", processes), __file__, folder], capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            rows.append(json.loads(Path(folder, "row.json").read_text()))
    print(f"{table(rows)}\n\nCollectives / bytes. Plain DDP's step is 1 / {4 * WIDTH**2:,}, the size of the weights.")
    counts = on_pretended_gpus()
    waits = [{"in a step of": name, "waits": count} for name, count in counts["waits"].items()]
    fetched = [{"between epochs, of": name, "share fetched": share} for name, share in counts["fetched"].items()]
    print(f"\n{table(waits)}\n\n{table(fetched)}")


if __name__ == "__main__":
    worker(Path(sys.argv[1])) if "RANK" in os.environ else main()
