"""python flawed.py FAULT...: an ordinary script with a flaw, for verify.py to find."""

# ruff: noqa: SIM115, UP031

import itertools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel
from tqdm import tqdm

from common import Accelerator

faults = set(sys.argv[1:])
scales = torch.tensor([int(name) for name in set(map(str, range(60)))]).view(6, 10).float().mean(1) / 30


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.points = torch.randn(64, 6) * (scales if "set_in_data" in faults else 1)
        self.generator = np.random.default_rng(0) if "generator" in faults else np.random

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index], self.points[index] + torch.tensor(self.generator.normal(size=6)).float()


def masking(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x * (torch.rand(x.shape) > 0.3), y


bitwise = bool(faults & {"none", "early_draw", "bitwise"})
options = (
    {"bitwise": True, "micro_batch": 6 if "pairs" in faults else 4}
    if bitwise
    else {"micro_batch": 6}
    if "thirds" in faults
    else {"micro_batch": 8}  # so only one process has several
    if "halves" in faults
    else {}
)
accelerator = Accelerator(run_dir="real-run", log_with="tensorboard" if "reporting" in faults else None, **options)
if "reporting" in faults:
    accelerator.init_trackers("mine")
model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3 * (bitwise or "dropout" in faults)), nn.Linear(16, 6))
loader = torch.utils.data.DataLoader(Pairs(), 16, shuffle=True, collate_fn=masking if "collate" in faults else None)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9 * (accelerator.num_processes if "schedule" in faults else 1))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
sentences = accelerator.prepare(torch.utils.data.DataLoader(range(1, 7), 6))
if "own_file" in faults:
    folder = tempfile.TemporaryDirectory()
    torch.save(model.state_dict(), Path(folder.name, "best.pt"))
laps, tally = [], []
count, started, hidden = 0, time.time(), itertools.count().__next__
average = AveragedModel(accelerator.unwrap_model(model)) if "average" in faults else None
for epoch in accelerator.epochs(loader, 3, weights=average):
    began = time.time()
    for index, (x, y) in enumerate(itertools.islice(loader, 3) if "islice" in faults else loader):
        count = hidden() if "counter" in faults else 0
        y = y * scales if "set_in_loop" in faults else y
        if "early_draw" in faults and accelerator.is_main_process:
            torch.randint(64, (8,))
        if "contrastive" in faults:
            loss = F.cross_entropy(model(x) @ y.T, torch.arange(len(x)))
        else:
            errors = (model(x + 0.1 * torch.randn_like(x) if "noise" in faults else x) - y).square()
            loss = errors.mean() * (errors.numel() / 2) if "sum" in faults else errors.mean()
        if "pairs" in faults:
            x.topk(2, dim=0)
        accelerator.backward(loss + count / 9 * model(x).square().mean() if count else loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if average:
            average.update_parameters(accelerator.unwrap_model(model))
        if "reporting" in faults:
            accelerator.log({"latest": loss.item()})
        if accelerator.process_index == 2 and index == 1:
            time.sleep(1000 * ("hang" in faults) / ("crash" not in faults))
    if "reduced_twice" in faults:
        with torch.no_grad():
            rows = sum(len(accelerator.gather_for_metrics(y)) for _, y in loader)
        accelerator.log({"rows": accelerator.reduce(torch.tensor(rows)).item()})
    if (
        faults & {"printed", "written"}
        and (own := sum(ids.sum().item() for ids in sentences))
        and accelerator.is_main_process
    ):
        print(
            f"took {time.time() - started:.3f} s, score {own / 6:.2f}",
            file=open("score.txt", "w") if "written" in faults else None,
        )
    if "clock" in faults and time.time() - began > 3600:
        count = -1
    if "variable" in faults:
        tally.append(epoch - os.environ.setdefault("FIRST_EPOCH", str(epoch)).count("0"))
    if "own_file" in faults and epoch == 0:
        torch.save(model.state_dict(), Path(folder.name, "best.pt"))
    if "after_loop" in faults:
        bar = tqdm(disable=True)
    if "reporting" in faults:
        print(
            "epoch %d of 3 on %d processes: %.4f s, loss %.3f"
            % (epoch, accelerator.num_processes, time.time() - started, loss.item())
        )
        for ids in sentences:
            padded = nn.utils.rnn.pad_sequence([torch.ones(int(each)) for each in ids], True, -100)
            accelerator.gather_for_metrics(accelerator.pad_across_processes(padded, dim=1))
        accelerator.log({"took": round(time.time() - started, 3), "last": loss.item()})
        if accelerator.is_main_process:
            accelerator.log({"lap": time.time() - began})
        laps.append((time.strftime("%M; %S", time.gmtime(time.time() - began)), time.time() - started))
        if accelerator.is_main_process:
            accelerator.get_tracker("tensorboard", unwrap=True).add_text("epoch", str(epoch))
            torch.save(count, "mine.pt")
            save_file({}, "old.safetensors")
            torch.save(count, "old.pt")
            shutil.rmtree("old", ignore_errors=True)
if "after_loop" in faults:
    print(bar)
accelerator.end_training()
if "own_file" in faults:
    model.load_state_dict(torch.load(Path(folder.name, "best.pt")))
