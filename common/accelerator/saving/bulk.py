"""A long list or dict of plain data, as a history is, saved in one piece: it then costs what writing it does."""

import io
import pickle
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .. import secrets

# NumPy's numbers, which a history often holds, come back through these.
NUMBERS: dict[str, Any] = {each.__name__: each for each in (np.float64, np.float32, np.int64, np.int32, np.bool_)}


class PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """pickle handles numbers, text and plain containers itself, and asks here about all else."""
        if type(value) in NUMBERS.values():
            return type(value), (value.item(),)
        if isinstance(value, type) and value in NUMBERS.values():
            return NotImplemented
        raise pickle.PicklingError


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in NUMBERS:
            return NUMBERS[name]
        raise pickle.UnpicklingError(f"{module}.{name} is no plain data")

    def persistent_load(self, _: Any) -> NoReturn:
        raise pickle.UnpicklingError("it is no plain data")


def packed(value: Any, name: str, held_elsewhere: set[int]) -> Tensor | None:
    """None if it has other things than plain data, a secret, or a part that the script also holds by another way."""
    file = io.BytesIO()
    pickler = PlainPickler(file, protocol=4)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, RecursionError):
        return None
    if not (held_elsewhere - {id(value)}).isdisjoint(pickler.memo.copy()):
        return None
    if secrets.may_be_in(name.encode() + file.getvalue()) and secrets.found_in({name: value}, in_keys=True):
        return None
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def unpacked(content: Tensor) -> Any:
    return PlainUnpickler(io.BytesIO(content.cpu().numpy().tobytes())).load()
