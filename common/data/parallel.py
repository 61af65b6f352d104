"""Decoding on all cores, in order, with a bounded number of samples in flight."""

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

from common.accelerator import Progress, available_cores, end_with_parent
from common.errors import UserError

Item = tuple[Any, ...]


def map_samples(
    function: Callable[..., Any], items: Iterable[Item], total: int, doing: str, chunk: int
) -> Iterator[tuple[Item, Any]]:
    """Yields each item with `function(*item)`, or with the ValueError that it raised."""
    cores = available_cores()
    remaining = iter(items)
    progress = Progress(total, unit="image")
    progress.say(f"{doing} {total:,} images on {cores} cores")
    pending: deque[tuple[list[Item], Future[list[Any]]]] = deque()
    # Forked, because a spawned worker would import the script, and torch with it, all over again.
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),)) as pool:
        try:
            while (batch := list(itertools.islice(remaining, chunk))) or pending:
                if batch:
                    pending.append((batch, pool.submit(_apply, function, batch)))
                if len(pending) > 2 * cores or not batch:
                    done, results = pending.popleft()
                    yield from zip(done, results.result())
                    progress.advance(len(done))
                    progress.status(doing.lower())
        except BrokenExecutor:
            raise UserError("a decoding process was killed, most likely for lack of memory.") from None
        finally:
            progress.close()


def chunk_for(size: list[int]) -> int:
    return max(2, 2**18 // (size[0] * size[1]))


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    end_with_parent(parent, grace_seconds=0)


def _apply(function: Callable[..., Any], batch: list[Item]) -> list[Any]:
    results = []
    for item in batch:
        try:
            results.append(function(*item))
        except ValueError as error:
            results.append(error)
    return results
