"""What stands around the training loop. A resumed `enumerate` counts on, but nothing can tell `islice` where it was."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from .. import code
from ..errors import UserError
from ..saving import frames


class Resumed:
    """A loop whose first `skipped` items lie before the checkpoint."""

    def __init__(self, items: Iterator[Any], skipped: int) -> None:
        self.items = items
        self.skipped = skipped
        self.is_being_counted = False

    def __iter__(self) -> "Resumed":
        return self

    def __next__(self) -> Any:
        if self.is_being_counted:
            return None
        if self.skipped:
            self.advance_counters()
        return next(self.items)

    def advance_counters(self) -> None:
        callers = frames.callers()
        for counter in (each for each in gc.get_objects() if type(each) in (enumerate, Enumerate)):
            inner = gc.get_referents(counter)
            if any(each is self for each in inner):
                self.is_being_counted = True
                for _ in range(self.skipped):
                    next(counter)
                self.is_being_counted = False
            elif any(type(each) is GeneratorType and each.gi_frame in callers for each in inner):
                if type(counter) is enumerate:
                    raise UserError(
                        "a resume cannot tell this `enumerate` where the loop was. Write tqdm(enumerate(…)) for "
                        "enumerate(tqdm(…)). Then go on by setting DDP_RECIPES_CONTINUE to the run's folder."
                    )
                counter.skipped = self.skipped
        self.skipped = 0


def wrapper_with_a_place() -> str | None:
    """The name of an iterator around the running loop, such as `islice` or `zip`, that a resume would begin anew."""
    running = frames.callers()
    iterators = [each for each in gc.get_objects() if is_iterator_class(type(each))]  # type: ignore[arg-type]
    around = {id(each) for each in iterators if type(each) is GeneratorType and each.gi_frame in running}
    others = [each for each in iterators if type(each) is not GeneratorType]
    while holders := [each for each in others if id(each) not in around and not around.isdisjoint(held_by(each))]:
        for holder in holders:
            if not isinstance(holder, enumerate | Resumed):
                return type(holder).__name__
        around.update(map(id, holders))
    return None


@functools.cache
def is_iterator_class(kind: type) -> bool:
    is_standard = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
    return kind in (Resumed, Enumerate) or (is_standard and not kind.__name__.endswith("iterator"))


def held_by(iterator: Any) -> list[int]:
    """`zip` keeps its iterators in a tuple."""
    if type(iterator) is Resumed:
        return [id(iterator.items)]
    held = gc.get_referents(iterator)
    return [id(each) for part in held for each in (part if type(part) is tuple else [part])]


class Enumerate(enumerate):
    """For `enumerate(tqdm(loader))`: a generator that is running, as tqdm's then is, cannot be asked for more."""

    skipped = 0

    def __next__(self) -> tuple[int, Any]:
        number, item = super().__next__()
        return number + self.skipped, item


def patch_enumerate() -> contextlib.ExitStack:
    """The script's own modules get ours, until the stack is closed."""
    stack = contextlib.ExitStack()
    for module in {*code.own_modules().values(), sys.modules["__main__"]}:
        if vars(module).setdefault("enumerate", Enumerate) is Enumerate:
            stack.callback(vars(module).pop, "enumerate", None)
    return stack
