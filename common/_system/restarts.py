"""Forming the process group under --max_restarts.

The launcher's store outlives its workers and still holds the dead ones' addresses, so each attempt needs keys of its
own. The launchers' counts of restarts cannot name them: a machine that was still waiting has not restarted.
"""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from common.errors import UserError


def join_group(backend: str, timeout: timedelta) -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    attempt = _agree_on_attempt(dist.PrefixStore("ddp-recipes", store), rank, size, timeout.total_seconds())
    dist.init_process_group(
        backend, store=dist.PrefixStore(attempt, store), rank=rank, world_size=size, timeout=timeout
    )


def _agree_on_attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """Each process calls with a new name until the first answers that name. Only a living one can then confirm."""
    name, deadline = uuid.uuid4().hex, time.monotonic() + patience
    store.set(f"caller/{rank}", name)
    while time.monotonic() < deadline:
        if rank == 0:
            for caller in (f"caller/{other}" for other in range(1, size)):
                if store.check([caller]):
                    store.set(f"answer/{store.get(caller).decode()}", name)
            if store.check([f"confirmed/{name}/{other}" for other in range(1, size)]):
                store.set(f"complete/{name}", "")
                return name
        elif store.check([f"answer/{name}"]):
            attempt = store.get(f"answer/{name}").decode()
            store.set(f"confirmed/{attempt}/{rank}", "")
            if store.check([f"complete/{attempt}"]):
                return attempt
        time.sleep(0.05)
    raise UserError(f"the other processes did not arrive within {patience:.0f} s. Check the other machines' output.")
