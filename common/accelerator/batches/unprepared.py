"""Whether the script is in a loop over a loader that it has not prepared. Every process reads such a loader whole."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from .loader import Fetcher


@contextlib.contextmanager
def watching_unprepared_loops(open_loops: weakref.WeakSet[Any]) -> Iterator[None]:
    """torch has no hook for this. An iterator leaves the set when its `for` loop lets go of it."""
    start_loop = DataLoader.__iter__

    def noting(loader: DataLoader) -> Any:
        iterator = start_loop(loader)
        if not isinstance(loader.dataset, Fetcher):
            open_loops.add(iterator)
        return iterator

    DataLoader.__iter__ = noting  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        DataLoader.__iter__ = start_loop  # type: ignore[method-assign]
