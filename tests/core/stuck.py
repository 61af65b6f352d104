"""python stuck.py FAULT FOLDER: a run in which the last process goes wrong at its third step."""

import atexit
import os
import signal
import sys
import time
from datetime import timedelta

import torch
from accelerate.utils import InitProcessGroupKwargs

from common import Accelerator

fault, folder = sys.argv[1:]
patience = InitProcessGroupKwargs(timeout=timedelta(seconds=10 if fault in ("loader", "mismatch") else 3600))
accelerator = Accelerator(run_dir=folder, kwargs_handlers=[patience])


def strikes(*faults):
    return fault in faults and accelerator.is_last_process and accelerator.updates == 2


def report_slowly(*error, hook=sys.excepthook):
    time.sleep(0.7)  # longer than the others take to look again
    hook(*error)


class Hanging(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if strikes("signal"):
            os.kill(os.getpid(), signal.SIGTERM)
        if strikes("slow"):
            os.kill(os.getppid(), signal.SIGTERM)  # its own launcher, which ends it at a fixed time
        while strikes("signal", "slow", "loader"):
            time.sleep(1)  # the line that hangs
        return super().__getitem__(index)


model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(Hanging(torch.ones(60, 1)), 6)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
for epoch in accelerator.epochs(loader, 2):
    if (fault, epoch, accelerator.is_last_process) == ("break before the batches", 1, True):
        break
    for (x,) in loader:
        if fault == "slow" and accelerator.updates == 0:
            time.sleep(6)
        loss = model(x).mean()
        if strikes("late exception"):
            time.sleep(3)  # by now the others are looking for a cause
            sys.excepthook = report_slowly
        if strikes("exception, then signal"):
            atexit.register(os.kill, os.getpid(), signal.SIGTERM)
        if strikes("exception", "late exception", "exception, then signal"):
            raise ValueError("a bad sample")
        if strikes("mismatch"):
            accelerator.wait_for_everyone()
        if strikes("break"):
            break
        if not strikes("skip"):
            accelerator.backward(loss)
            optimizer.step()
    if fault in ("break after the batches", "break, and wait") and accelerator.is_last_process:
        break
if fault == "break, and wait":
    accelerator.wait_for_everyone()
accelerator.end_training()
