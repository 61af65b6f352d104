"""`gather_for_metrics`: what one process would have had, with nothing added."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import gather_object, honor_type, send_to_device
from torch import Tensor

from ..errors import UserError, warn_once
from .passes import Pass

if TYPE_CHECKING:
    from ..run.run import Run


def gather_for_metrics(run: "Run", value: Any, as_objects: bool) -> Any:
    turn, after_loop = run.turn, run.ungathered
    run.ungathered = False
    if run.accelerator.num_processes == 1 and (not turn or turn.mine.fresh == len(turn.mine.offsets)):
        return value
    parts = gather_object([(detached(value), turn and turn.mine)])  # as objects, since their sizes differ
    if turn and not (turn is run.training_turn and is_of_another_loader(run, parts)):
        return joined(parts, as_objects, run.device)
    if not turn and (after_loop or not same_everywhere(parts)):
        raise UserError(
            "gather_for_metrics was called outside a loop over a prepared loader, where nothing tells which samples "
            "the values belong to. Call it inside the loop, on each batch's values."
        )
    return value


def is_of_another_loader(run: "Run", parts: list[tuple[Any, Pass]]) -> bool:
    """Within a training step, a script may evaluate on a loader that it has not prepared. Every process then has the
    same values. That may also be chance, so two more signs of an evaluation must agree."""
    lengths = [
        (getattr(leaves(value)[0], "shape", ())[:1], len(each.offsets)) for value, each in parts if leaves(value)
    ]
    other_length = any(shape != (length,) for shape, length in lengths)
    signs = [other_length, not torch.is_grad_enabled(), not run.state.models[0].training]
    return sum(signs) >= 2 and same_everywhere(parts)


def joined(parts: list[tuple[Any, Pass]], as_objects: bool, device: torch.device) -> Any:
    first = parts[0][0]
    if isinstance(first, Mapping) and not as_objects:
        return {key: joined([(value[key], each) for value, each in parts], False, device) for key in first}
    if isinstance(first, tuple | list) and first and not as_objects and all(map(holds_tensors, first)):
        columns = (joined([(value[n], each) for value, each in parts], False, device) for n in range(len(first)))
        return honor_type(first, columns)
    if isinstance(first, Tensor) and first.ndim == 0 and first.is_floating_point() and len(parts) > 1:
        warn_once(
            "a single number was gathered from each process. Their sum is exact, but their mean is not: passes differ "
            "in size. For an exact mean, gather one value per sample, as from reduction='none'."
        )
    rows = [fresh_rows(value, each) for value, each in parts]
    if isinstance(first, Tensor):
        if len({each.shape[1:] for each in rows}) > 1:
            raise UserError(
                "the tensors to gather differ in width. Call accelerator.pad_across_processes on them first."
            )
        return send_to_device(torch.cat(rows), device)
    return np.concatenate(rows) if isinstance(first, np.ndarray) else [row for each in rows for row in each]


def fresh_rows(value: Any, source: Pass) -> Any:
    """Without the samples that were fed only to fill a pass."""
    if isinstance(value, Tensor | np.ndarray):
        value = value if value.ndim else value[None]
    elif not isinstance(value, list | tuple):
        value = [value]
    return value[: -(-len(value) * source.fresh // len(source.offsets))]


def same_everywhere(parts: list[tuple[Any, Any]]) -> bool:
    first, *others = ([plain(leaf) for leaf in leaves(value)] for value, _ in parts)
    return all(other == first for other in others)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return [leaf for each in (value.values() if isinstance(value, Mapping) else value) for leaf in leaves(each)]
    return [value]


def plain(leaf: Any) -> Any:
    """Comparable with ==, NaN included."""
    leaf = leaf.double().numpy() if isinstance(leaf, Tensor) else leaf
    return leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf)


def holds_tensors(value: Any) -> bool:
    return all(isinstance(leaf, Tensor) for leaf in leaves(value))


def detached(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: detached(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return honor_type(value, map(detached, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
