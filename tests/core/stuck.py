"""python stuck.py FAULT FOLDER: a run in which the last process goes wrong at its third step."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
from accelerate.utils import InitProcessGroupKwargs

from common import Accelerator

fault, folder = sys.argv[1:]
patience = InitProcessGroupKwargs(timeout=timedelta(seconds=10 if fault != "signal" else 600))
accelerator = Accelerator(run_dir=folder, kwargs_handlers=[patience])


def strikes(*faults):
    return fault in faults and accelerator.is_last_process and accelerator.updates == 2


class Hanging(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if strikes("signal"):
            os.kill(os.getpid(), signal.SIGTERM)
        while strikes("signal", "loader"):
            time.sleep(1)  # the line that hangs
        return super().__getitem__(index)


model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(Hanging(torch.ones(60, 1)), 6)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
for _ in accelerator.epochs(loader, 1):
    for (x,) in loader:
        loss = model(x).mean()
        if strikes("exception"):
            raise ValueError("a bad sample")
        if strikes("mismatch"):
            accelerator.wait_for_everyone()
        if strikes("break"):
            break
        if not strikes("skip"):
            accelerator.backward(loss)
            optimizer.step()
accelerator.end_training()
