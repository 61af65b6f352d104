"""The reference recipes in plain DDP or Lightning, as a tutorial would write them, and in DDP as an expert would.

Started by speed.py. All get the decoded arrays in memory, and one thread per available core.
"""

import importlib
import itertools
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from common.accelerator import UNTIMED_STEPS, available_cores

Loss = Callable[[Tensor, Tensor], Tensor]


class Samples(Dataset):
    def __init__(self, folder: Path, split: str = "train") -> None:
        self.inputs = np.load(folder / f"{split}-inputs.npy")
        self.targets = torch.from_numpy(np.load(folder / f"{split}-targets.npy"))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        sample = self.inputs[index]
        if sample.ndim == 1:
            return torch.from_numpy(sample), self.targets[index]
        return torchvision.transforms.functional.to_tensor(sample), self.targets[index].long()


def recipe(script: str, spec: dict[str, Any]) -> tuple[Namespace, nn.Module, Loss]:
    module = importlib.import_module(f"common.scripts.{script}")
    args = module.parse_args([])
    if script == "regression":
        return args, module.build_model(args, spec), lambda outputs, targets: F.mse_loss(outputs.squeeze(1), targets)
    plain = {
        "cifar100": lambda count: torchvision.models.resnet50(num_classes=count),
        "segmentation": lambda count: module.UNet(count),
        "fashion_mnist": lambda count: nn.Sequential(
            nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, count)
        ),
    }
    model = plain[script](len(spec["classes"]))
    return args, model, lambda outputs, targets: F.cross_entropy(outputs, targets, ignore_index=-1)


def optimizer_for(model: nn.Module, args: Namespace, fused: bool | None = None) -> torch.optim.Optimizer:
    return {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[args.optimizer](model.parameters(), args.lr, fused=fused)


def join_group() -> torch.device:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def plain_ddp(
    args: Namespace, model: nn.Module, loss: Loss, samples: Samples, batch: int, after_step: Callable[[], None]
) -> None:
    device = join_group()
    model = model.to(device)
    if dist.get_world_size() > 1:
        model = DistributedDataParallel(model)
    optimizer, sampler = optimizer_for(model, args), DistributedSampler[Any](samples)
    loader = DataLoader(samples, batch, sampler=sampler)

    def batches() -> Any:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader

    for inputs, targets in itertools.islice(batches(), args.max_steps):
        optimizer.zero_grad()
        loss(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()
        after_step()
    dist.destroy_process_group()


def whole_job(args: Namespace, model: nn.Module, loss: Loss, data: Path, batch: int, output: Path) -> None:
    """Plain DDP for the recipe's epochs, with a score and a checkpoint after each. It draws no report."""
    device = join_group()
    wrapped = DistributedDataParallel(model.to(device))
    optimizer = optimizer_for(wrapped, args)
    sampler = DistributedSampler[Any](samples := Samples(data))
    scored = Samples(data, "scored")
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(samples, batch, sampler=sampler):
            optimizer.zero_grad()
            loss(wrapped(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()
        total = torch.zeros((), device=device)
        with torch.no_grad():
            for inputs, targets in DataLoader(scored, batch, sampler=DistributedSampler(scored, shuffle=False)):
                total += loss(model(inputs.to(device)), targets.to(device)) * len(targets)
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total.item() / len(scored):.4f}")
            torch.save([model.state_dict(), optimizer.state_dict()], output / "checkpoint.pt")
    dist.destroy_process_group()


def tuned_ddp(
    args: Namespace, model: nn.Module, loss: Loss, samples: Samples, batch: int, after_step: Callable[[], None]
) -> None:
    """Channels-last, a fused optimizer, whole batches read from the device, and gradients that lie in the buckets."""
    device = join_group()
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if dist.get_world_size() > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    optimizer = optimizer_for(model, args, fused=True)
    inputs, targets = torch.from_numpy(samples.inputs).to(device), samples.targets.to(device)
    shards = (torch.randperm(len(samples))[dist.get_rank() :: dist.get_world_size()] for _ in itertools.count())
    batches = (rows for shard in shards for rows in shard.to(device).split(batch) if len(rows) == batch)
    for rows in itertools.islice(batches, args.max_steps):
        x, y = (
            (inputs[rows], targets[rows])
            if inputs.ndim == 2
            else (inputs[rows].permute(0, 3, 1, 2) / 255, targets[rows].long())
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bfloat16):
            outputs = model(x)
        loss(outputs.float(), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    dist.destroy_process_group()


def with_lightning(
    args: Namespace, model: nn.Module, loss: Loss, samples: Samples, batch: int, after_step: Callable[[], None]
) -> None:
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return loss(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_: Any) -> None:
            after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer_for(self, args)

    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(devices=int(os.environ["WORLD_SIZE"]), max_steps=args.max_steps, **quiet)
    trainer.fit(Task(), DataLoader(samples, batch, shuffle=True))


def main(kind: str, script: str, steps: str, data: str, output: str) -> None:
    processes, first = int(os.environ["WORLD_SIZE"]), os.environ["RANK"] == "0"
    torch.set_num_threads(max(1, available_cores() // processes))
    args, model, loss = recipe(script, json.loads(Path(data, "spec.json").read_text()))
    args.max_steps, batch = int(steps), args.global_batch_size // processes
    if kind == "whole":
        return whole_job(args, model, loss, Path(data), batch, Path(output))
    counter, times = itertools.count(1), []

    def after_step() -> None:
        step = next(counter)
        if step == 1 and first:
            print("first step done", flush=True)
        if step in (UNTIMED_STEPS, args.max_steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    args.bfloat16 = kind.endswith("bf16")
    program = {"ddp": plain_ddp, "tuned": tuned_ddp, "lightning": with_lightning}[kind.split()[0]]
    program(args, model, loss, Samples(Path(data)), batch, after_step)
    if first:
        rate = (args.max_steps - UNTIMED_STEPS) * batch * processes / (times[1] - times[0])
        Path(output, "results.json").write_text(json.dumps({"train_samples_per_second": rate, "world_size": processes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
