"""Work that only some processes do, while the rest wait and share its failure."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from common.errors import UserError

T = TypeVar("T")


def on_main(work: Callable[[], T]) -> T:
    """The first process works, and every process gets the result."""
    return broadcast_object_list([_work_while_others_wait(work, PartialState().is_main_process)])[0]


def once_per_machine(work: Callable[[], T]) -> T:
    """Each machine's first process works, and that machine's processes get the result."""
    state = PartialState()
    results = gather_object([_work_while_others_wait(work, state.is_local_main_process)])
    return results[state.process_index - state.local_process_index]


def _work_while_others_wait(work: Callable[[], Any], here: bool) -> Any:
    outcome: dict[str, Any] = {}

    def attempt() -> None:
        try:
            if here:
                outcome["result"] = work()
        except UserError as error:
            outcome["error"] = error.message
        except OSError as error:
            outcome["error"] = str(error)
        except BaseException as error:
            outcome.update(bug=error, error=f"another process failed with {error!r}")

    # The work runs aside so that the processes keep talking: however long it takes, it trips no timeout.
    worker = threading.Thread(target=attempt, daemon=True)
    worker.start()
    busy = True
    while busy:
        worker.join(0.5)
        reports = gather_object([(worker.is_alive(), outcome.get("error"))])
        busy = any(working for working, _ in reports)
        for rank, (_, error) in enumerate(reports):
            if error is not None:
                raise outcome.get("bug") or UserError(f"on process {rank}: {error}" if rank else error)
    return outcome.get("result")
