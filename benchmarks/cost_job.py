"""One ordinary script, on plain Accelerate or on ours. Started by cost.py: PROGRAM CASE FOLDER [KILL_EPOCH]."""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

WIDTH, LAYERS = 4096, 6  # 100M parameters
EPOCHS = 4


class Endless(Dataset):
    def __len__(self) -> int:
        return 100_000_000

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return torch.full([16], index / len(self)), torch.zeros(1)


def build(case: str) -> tuple[nn.Module, Dataset, int]:
    """The model, its data and the global batch."""
    if case == "large":
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        return model, TensorDataset(*torch.randn(2, 16, WIDTH)), 8
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    return model, Endless() if case == "endless" else TensorDataset(torch.randn(2**15, 16), torch.randn(2**15, 1)), 64


def make_accelerator(program: str, folder: Path) -> Any:
    if program == "plain":
        return accelerate.Accelerator(cpu=not torch.cuda.is_available())
    from common import Accelerator

    bitwise: dict[str, Any] = {"bitwise": True, "micro_batch": 2} if program == "bitwise" else {}
    return Accelerator(run_dir=folder, config={}, save_every_epochs=2, **bitwise)


def plain_epochs(accelerator: accelerate.Accelerator, folder: Path) -> Iterable[int]:
    """Saves after every other epoch, as ours does here."""
    if resumed := (folder / "state").exists():
        accelerator.load_state(folder / "state")
    for epoch in range(2 * resumed, EPOCHS):
        yield epoch
        if epoch % 2:
            accelerator.save_state(folder / "state")
            os.sync()
            accelerator.wait_for_everyone()


def peak_bytes() -> int:
    """Resident, since the last call."""
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(kilobytes)


def main(program: str, case: str, folder: Path, kill_epoch: int) -> None:
    accelerator = make_accelerator(program, folder)
    torch.optim.AdamW([torch.zeros(1)])  # its imports are no part of the job's memory
    idle = min(peak_bytes(), peak_bytes())
    model, samples, batch = build(case)
    loader = DataLoader(samples, batch // accelerator.num_processes if program == "plain" else batch, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5), loader)

    seen: dict[str, list[float]] = {name: [] for name in "training saving stall pause step first_step loader".split()}
    epochs = plain_epochs(accelerator, folder) if program == "plain" else accelerator.epochs(loader, EPOCHS)
    last_step = None
    for epoch in epochs:
        started = time.perf_counter()
        if last_step:
            seen["pause" if epoch % 2 else "stall"].append(started - last_step)
            seen["training" if epoch % 2 else "saving"].append(peak_bytes() - idle)
        if epoch == kill_epoch:
            break
        for inputs, targets in loader:
            accelerator.backward(F.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
            last_step = time.perf_counter()
            if not seen["first_step"]:
                seen["first_step"].append(time.time())
            if case == "endless":
                break
        seen["step"].append((time.perf_counter() - started) / len(loader))
        seen["training"].append(peak_bytes() - idle)
    if case == "tiny":
        started = time.perf_counter()
        fetched = sum(len(inputs) for inputs, _ in loader)
        seen["loader"].append((time.perf_counter() - started) / fetched)
        accelerator.reduce(torch.tensor(fetched))  # a loader that is read in shares must be followed by a collective
    if kill_epoch < 0:
        accelerator.end_training()
    seen["saving"].append(peak_bytes() - idle)

    figures = {name: statistics.median(values) for name, values in seen.items() if values}
    figures |= {name: max(seen[name], default=0) for name in ("training", "saving")}
    folder.with_suffix(f".{accelerator.process_index}.json").write_text(json.dumps(figures))
    if kill_epoch >= 0:
        accelerator.wait_for_everyone()
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]) if sys.argv[4:] else -1)
