"""The main process answers one question for any other, whatever it is doing. A collective would need them all."""

import atexit
import contextlib
import threading
from collections.abc import Callable

import torch.distributed as dist
from accelerate import PartialState

POLL_SECONDS = 0.05


class Service:
    def __init__(self, name: str, answer: Callable[[], str]) -> None:
        self.name = name
        self.answer = answer
        self.stopped = threading.Event()
        self.thread = threading.Thread(target=self.serve, daemon=True)

    def start(self) -> None:
        if PartialState().num_processes > 1 and PartialState().is_main_process:
            self.thread.start()
            atexit.register(self.stop)

    def serve(self) -> None:
        with contextlib.suppress(dist.DistError, ValueError):  # the group has ended
            while not self.stopped.wait(POLL_SECONDS):
                if store().check([f"{self.name} asked"]):
                    return store().set(self.name, self.answer())

    def stop(self) -> None:
        self.stopped.set()
        if self.thread.is_alive():
            self.thread.join()
        atexit.unregister(self.stop)

    def ask(self) -> str:
        store().set(f"{self.name} asked", "")
        return store().get(self.name).decode()


def store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()  # private: nothing else leads to the group's store
