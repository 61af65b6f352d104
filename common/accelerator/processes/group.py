"""Work that only some processes do, and sending its results to the others."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor

from ..errors import UserError
from .exchange import exchange
from .watch import watch

T = TypeVar("T")


def on_main(work: Callable[[], T]) -> T:
    """The main process works, and every process gets the result."""
    return from_main(work_while_others_wait(work, PartialState().is_main_process))


def from_main(value: T) -> T:
    return broadcast_object_list([value])[0]


def once_per_machine(work: Callable[[], T]) -> T:
    """Each machine's main process works, and that machine's processes get the result."""
    state = PartialState()
    results = exchange(work_while_others_wait(work, state.is_local_main_process))
    return results[state.process_index - state.local_process_index]


def work_while_others_wait(work: Callable[[], Any], here: bool) -> Any:
    """A failure is raised on every process."""
    outcome: dict[str, Any] = {}
    device = PartialState().device

    def attempt() -> None:
        try:
            if device.type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)  # each thread begins on the first GPU
            if here:
                outcome["result"] = work()
        except UserError as error:
            outcome.update(raised=error, error=error.message)
        except OSError as error:
            outcome["error"] = str(error)
        except BaseException as error:
            outcome.update(raised=error, error=f"another process failed with {error!r}")

    # The work runs aside so that the processes keep talking: however long it takes, it trips no timeout.
    worker = threading.Thread(target=attempt, daemon=True)
    worker.start()
    busy = True
    while busy:
        worker.join(0.5)
        watch.note_progress()
        reports = exchange((worker.is_alive(), outcome.get("error")))
        busy = any(working for working, _ in reports)
        for rank, (_, error) in enumerate(reports):
            if error is not None:
                raise outcome.get("raised") or UserError(f"on process {rank}: {error}" if rank else error)
    return outcome.get("result")


def copy_from_main(tensor: Tensor) -> None:
    """In place. NCCL sends only contiguous tensors that lie on the GPU, and no backend sends every type."""
    state = PartialState()
    if state.num_processes > 1 and tensor.numel():
        sent = tensor.detach().to(state.device.type).contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), 0)
        if sent.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(sent)
