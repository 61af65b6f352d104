"""Trials take each optimizer step together, so that rounding can neither add up nor hide a late difference.

The leader, on one process, leaves its settings, weights and gradients in a file. A follower compares its own, and then
takes the leader's. Only a few steps lie on the disk, and a follower maps them and holds no copy.
"""

import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SIZES = 2, 3  # of the followers: a split that is even on one of them has padding on the other
LEADER = 0  # in the place of a follower's number of processes
TOLERANCE = 1e-3  # of a tensor's norm
MIXED_PRECISION_TOLERANCE = 3e-2


@dataclass
class Lockstep:
    folder: Path
    processes: int
    followers: tuple[int, ...]
    steps: int = 0
    largest_gradient: float = 0.0  # near a minimum the samples' gradients cancel, but their rounding does not
    findings: dict[str, str] = field(default_factory=dict)  # the first of each kind

    def leave(self) -> None:
        (self.folder / f"{self.processes} left").touch()

    def wait_for(self, processes: int, condition: Any) -> bool:
        """False if that trial has ended first."""
        while not condition():
            if (self.folder / f"{processes} left").exists():
                return bool(condition())
            time.sleep(0.002)
        return True

    def file(self, step: int, processes: int, rank: int) -> Path:
        return self.folder / f"{step}-{processes}-{rank}"

    def before_step(self, optimizer: Any, names: dict[Tensor, str], step: int, rank: int, tolerance: float) -> None:
        self.steps += 1
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if self.processes == LEADER:
            weights = [each.data for each in parameters]
            return self.lead([settings_of(optimizer), weights, [each.grad for each in parameters]])
        if not isinstance(leaders := self.follow(rank), list):
            return
        settings, weights, gradients = leaders
        if [each.shape for each in weights] != [each.shape for each in parameters]:
            self.findings.setdefault("order", f"in step {step}, another optimizer steps")
            return
        self.follow_settings(optimizer, settings, step, tolerance)
        self.largest_gradient = max(self.largest_gradient, norm(*gradients))
        for parameter, weight, gradient in zip(parameters, weights, gradients):
            name = names.get(parameter, "a parameter outside the models")
            if gap := relative_gap(parameter.data, weight, tolerance, floor=1e-3):
                self.findings.setdefault("weights", f"before step {step}, {name} differs by {gap}")
            gap = relative_gap(parameter.grad, gradient, tolerance, floor=0.1 * self.largest_gradient)
            if gap and "gradient" not in self.findings:
                self.findings["gradient"] = f"in step {step}, the gradient of {name} differs by {gap}"
            parameter.data.copy_(weight)
            if parameter.grad is None or gradient is None or gradient.is_sparse:
                parameter.grad = None if gradient is None else gradient.clone()
            else:
                parameter.grad.copy_(gradient)

    def at_end(self, weights: dict[str, Tensor], rank: int, tolerance: float) -> None:
        """Also those that no optimizer steps, as an average's."""
        self.steps += 1
        if self.processes == LEADER:
            return self.lead(weights)
        if not isinstance(leaders := self.follow(rank), dict):
            return
        for name in (name for name in weights if name in leaders and weights[name].is_floating_point()):
            if gap := relative_gap(weights[name], leaders[name], tolerance, floor=1e-3):
                self.findings.setdefault("weights", f"in the end, {name} differs by {gap}")

    def follow(self, rank: int) -> Any:
        """What the leader has left for this step, or None if it has ended."""
        file = self.file(self.steps, self.processes, rank)
        if not self.wait_for(LEADER, file.exists):
            return None
        leaders = torch.load(file, weights_only=True, mmap=True)
        file.unlink()
        return leaders

    def lead(self, content: Any) -> None:
        whole = self.folder / "whole"
        torch.save(content, whole)
        for size in self.followers:
            earlier = [self.file(self.steps - 2, size, rank) for rank in range(size)]
            if self.wait_for(size, lambda earlier=earlier: not any(each.exists() for each in earlier)):
                for rank in range(size):
                    os.link(whole, self.file(self.steps, size, rank))
        whole.unlink()

    def follow_settings(self, optimizer: Any, leaders: list[dict[str, float]], step: int, tolerance: float) -> None:
        for group, ours, theirs in zip(optimizer.param_groups, settings_of(optimizer), leaders):
            for key in sorted(ours.keys() & theirs.keys(), key=lambda key: key != "lr"):
                if not math.isclose(ours[key], theirs[key], rel_tol=tolerance / 100):
                    name = "the learning rate" if key == "lr" else f"the optimizer's {key}"
                    here, there = places(self.processes, "on several")
                    text = f"in step {step}, {name} is {theirs[key]:.6g} {here}, and {ours[key]:.6g} {there}"
                    self.findings.setdefault("learning rate", text)
                    group[key] = theirs[key]


def places(processes: int, on_several: str) -> tuple[str, str]:
    """The leader's and a follower's, in words."""
    return ("in whole batches", "in micro-batches") if processes == 1 else ("on one process", on_several)


def settings_of(optimizer: Any) -> list[dict[str, float]]:
    return [
        {key: float(value) for key, value in group.items() if isinstance(value, float) or key == "lr" and value}
        for group in optimizer.param_groups
    ]


def relative_gap(ours: Tensor | None, theirs: Tensor | None, tolerance: float, floor: float) -> str | None:
    """In words, if it is more than rounding. No gradient counts as zeros."""
    if ours is None or theirs is None:
        gap = norm(ours, theirs)
    else:
        gap = norm((ours.to_dense() - theirs.to_dense()).nan_to_num(nan=0.0))  # a mask may be infinite on purpose
    size = norm(theirs)
    if gap <= tolerance * ((size if math.isfinite(size) else 0) + floor):
        return None
    return f"{100 * gap / size:.2g}%".replace("e+02", "00") if 0 < size < math.inf else f"{gap:.2g}"


def norm(*tensors: Tensor | None) -> float:
    norms = [torch.linalg.vector_norm(each.to_dense().float()).item() for each in tensors if each is not None]
    return math.hypot(*norms)
