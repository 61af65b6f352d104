"""The optimizer that the options name, and the learning rate as a function of the step."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from common.errors import UserError
from common.options import context_of
from common.small_maps.matmul import matmul

_Product = Callable[[Tensor, Tensor], Tensor]


def build_optimizer(
    model: nn.Module, args: Namespace, lr_scales: dict[str, float] | None = None
) -> torch.optim.Optimizer:
    """`lr_scales` gives the model's named parts a share of --lr, as in {"encoder": 0.1}."""
    by_scale: dict[float, list[nn.Parameter]] = {1: []}
    for name, parameter in model.named_parameters():
        by_scale.setdefault((lr_scales or {}).get(name.split(".")[0], 1), []).append(parameter)
    groups: list[dict[str, Any]] = []
    for scale, parameters in by_scale.items():
        rate = {} if scale == 1 else {"lr": scale * args.lr}
        weights = [each for each in parameters if each.ndim > 1]
        biases_and_scales = [each for each in parameters if each.ndim <= 1]
        groups.append({"params": weights, "weight_decay": args.weight_decay} | rate)
        groups.append({"params": biases_and_scales, "weight_decay": 0.0} | rate)
    has_kernels = any(parameter.ndim == 4 for parameter in model.parameters())
    if args.optimizer.startswith("muon") and not (has_kernels or context_of(args).stored_run):
        raise UserError(f"--optimizer {args.optimizer} trains convolution kernels, and this model has none. Use adamw.")
    return _named_optimizer(groups, args)


def _named_optimizer(groups: list[dict[str, Any]], args: Namespace) -> torch.optim.Optimizer:
    if args.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, args.lr, args.momentum, nesterov=args.momentum > 0, fused=True)
        # Left to skip an fp16 overflow itself, it would keep the uninitialised momentum of a skipped first step.
        sgd._step_supports_amp_scaling = False
        return sgd
    if args.optimizer == "muon-sgd":
        return _RenormalisingMuon(groups, args.lr, args.momentum, nesterov=args.momentum > 0)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}[args.optimizer]
    optimizer = kind(groups, args.lr, fused=True)
    if kind is not Muon and not torch.cuda.is_available():
        _step_in_memory_order(optimizer)
    return optimizer


def _step_in_memory_order(optimizer: torch.optim.Optimizer) -> None:
    """On a CPU, fused Adam copies each gradient that is not contiguous, as those of channels-last kernels are not.

    So during a step such kernels, their gradients and their moments are seen in the order in which they lie.
    """
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    kernels = [each for each in parameters if each.ndim == 4 and not each.is_contiguous()]

    def permute(*order: int) -> None:
        for kernel in kernels:
            for tensor in kernel, kernel.grad, *optimizer.state.get(kernel, {}).values():
                if tensor is not None and tensor.ndim == 4:
                    tensor.data = tensor.data.permute(order)

    if kernels:
        optimizer.register_step_pre_hook(lambda *_: permute(0, 2, 3, 1))
        optimizer.register_step_post_hook(lambda *_: permute(0, 3, 1, 2))


def build_scheduler(optimizer: torch.optim.Optimizer, args: Namespace, total_steps: int) -> LambdaLR:
    """--schedule and --warmup, on each parameter group's own learning rate."""
    warmup_steps = round(args.warmup * total_steps)

    def factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        done = (step - warmup_steps) / max(1, total_steps - warmup_steps)
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.schedule]

    return LambdaLR(optimizer, factor)


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for convolution kernels, AdamW for everything else.

    torch.optim.Muon refuses kernels, and computes in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._step_supports_amp_scaling = False  # so that fp16 gradients arrive unscaled

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for kernel, _ in _kernels(self):
            state = self.state[kernel]
            if not state:
                # AdamW expects a step count in every state that it loads.
                state.update(momentum=torch.zeros_like(kernel), step=torch.zeros(()))
            state["momentum"].lerp_(kernel.grad, 0.15)
        _step_kernels(self, self._step_kernel)
        super().step()

    def _step_kernel(self, kernel: Any, group: dict[str, Any]) -> None:
        direction = orthogonalise(kernel.grad.lerp(self.state[kernel]["momentum"], 0.85).flatten(1))
        # Sized like a typical AdamW update, so that one learning rate serves both.
        size = 0.2 * max(direction.shape) ** 0.5
        kernel.mul_(1 - group["lr"] * group["weight_decay"])
        kernel.sub_(direction.reshape(kernel.shape), alpha=group["lr"] * size)


class _RenormalisingMuon(torch.optim.SGD):
    """Muon as in Keller Jordan's airbench: filters are held at length 1 on average, and SGD trains the rest."""

    KERNEL_RATE = 0.13  # a share of the group's learning rate
    KERNEL_MOMENTUM = 0.6

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for kernel, _ in _kernels(self):
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
            momentum.lerp_(kernel.grad, 1 - self.KERNEL_MOMENTUM)
        _step_kernels(self, self._step_kernel)
        super().step()

    def _step_kernel(self, kernel: Any, group: dict[str, Any]) -> None:
        ahead = kernel.grad.lerp(self.state[kernel]["momentum"], self.KERNEL_MOMENTUM)
        ahead = ahead.permute(0, 2, 3, 1)  # as it lies in memory
        direction = orthogonalise(ahead.flatten(1), 3, matmul).reshape(ahead.shape).permute(0, 3, 1, 2)
        kernel.mul_(len(kernel) ** 0.5 / kernel.norm())
        kernel.sub_(direction, alpha=group["lr"] * self.KERNEL_RATE)


def _kernels(optimizer: torch.optim.Optimizer) -> list[tuple[Any, dict[str, Any]]]:
    pairs = ((parameter, group) for group in optimizer.param_groups for parameter in group["params"])
    return [(kernel, group) for kernel, group in pairs if kernel.ndim == 4 and kernel.grad is not None]


def _step_kernels(optimizer: torch.optim.Optimizer, step: Callable[[Any, dict[str, Any]], None]) -> None:
    """One process steps each kernel for all: products round otherwise on unlike machines, and the work is shared."""
    processes = dist.get_world_size() if dist.is_initialized() else 1
    kernels = sorted(_kernels(optimizer), key=lambda pair: -pair[0].numel())
    for number, (kernel, group) in enumerate(kernels):
        if processes == 1 or number % processes == dist.get_rank():
            step(kernel, group)
        kernel.grad = None  # hides the kernel from the optimizer of the rest
    if processes == 1:
        return
    for owner in range(min(processes, len(kernels))):
        owned = [kernel.permute(0, 2, 3, 1) for kernel, _ in kernels[owner::processes]]
        flat = torch.cat([each.flatten() for each in owned])
        dist.broadcast(flat, owner)
        for kernel, values in zip(owned, flat.split([each.numel() for each in owned])):
            kernel.copy_(values.view(kernel.shape))


def orthogonalise(matrix: Tensor, steps: int = 4, product: _Product = torch.matmul) -> Tensor:
    """Push the singular values towards 1 with Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, steps, product).T
    x = (matrix / (matrix.norm() + 1e-7)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    # Steps composed on the small Gram matrix cost half as much, but diverge in bfloat16.
    rounds = [1] * steps if x.dtype == torch.bfloat16 else [steps]
    for composed in rounds:
        x = product(newton_schulz(product(x, x.T), composed, product), x)
    return x.to(matrix.dtype)


def newton_schulz(gram: Tensor, steps: int, product: _Product = torch.matmul) -> Tensor:
    """The matrix that takes x through that many steps, given x @ x.T. The coefficients are Keller Jordan's."""
    step = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    step.diagonal().add_(3.4445)
    return step if steps == 1 else product(newton_schulz(product(product(step, gram), step), steps - 1, product), step)
