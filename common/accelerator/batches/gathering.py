"""`gather_for_metrics`: the values, structure and device that one process would have had, with nothing added."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import honor_type
from torch import Tensor

from ..errors import UserError
from ..processes.exchange import exchange
from ..saving.checksums import Checksummer
from .micro_batches import MicroBatch


class Source(NamedTuple):
    """Where one process's value comes from."""

    samples: int
    unique: int  # the others are padding
    batch: int  # a checksum of the whole batch's indices


def gather(
    value: Any, micro_batch: MicroBatch, batch_size: int | None, as_objects: bool, step_evaluates: bool | None = None
) -> Any:
    """Within a training step, `step_evaluates` says whether the script has called `model.eval()` there."""
    part = micro_batch.slice
    indices = hash(tuple(micro_batch.batch)) if isinstance(micro_batch.batch[0], int) else 0
    source = Source(len(part.offsets), part.unique, indices)
    everyone = exchange(("gather", value, source))
    if any(not isinstance(each, tuple) or each[0] != "gather" for each in everyone):
        raise UserError("the processes are out of step: only some of them gather here. Evaluate on all of them.")
    _, values, sources = zip(*everyone)
    if len({each.batch for each in sources}) > 1:
        raise UserError(
            "the processes are out of step: they have drawn different batches. Each must read the same loaders in the "
            "same order, and seed before a shuffled evaluation when the others do."
        )
    if step_evaluates or (step_evaluates is not None and not torch.is_grad_enabled()):
        refuse_other_data(values, sources, bool(step_evaluates))

    joiner = Joiner(sources, batch_size)
    is_whole = len(values) == 1 and source.unique == source.samples
    if is_whole and not any(joiner.is_repeated(each, source) for each in leaves(value)):
        return value
    return joiner.rows(values) if as_objects else joiner.join(values)


class Joiner(NamedTuple):
    """Joins what the processes have computed from their micro-batches."""

    sources: tuple[Source, ...]
    batch_size: int | None

    def is_repeated(self, value: Any, source: Source) -> bool:
        """`loss.repeat(batch_size)` stands for one row per sample, as it does in Accelerate."""
        is_float_tensor = isinstance(value, Tensor) and value.is_floating_point()
        is_too_long = is_float_tensor and value.shape[:1] == (self.batch_size,) != (source.samples,)
        return is_too_long and bool((value == value[:1]).all())

    def join(self, values: tuple[Any, ...]) -> Any:
        first = values[0]
        if isinstance(first, Mapping):
            joined = {key: self.join(tuple(value[key] for value in values)) for key in first}
            return joined if isinstance(first, dict) else type(first)(joined)  # type: ignore[call-arg]
        if isinstance(first, tuple | list) and self.holds_columns(values):
            columns = map(self.join, zip(*values))
            return honor_type(first, columns)
        return None if all(value is None for value in values) else self.rows(values)

    def holds_columns(self, values: tuple[Any, ...]) -> bool:
        """Whether a list is like [predictions, labels], or else has an entry for each sample."""
        first = values[0]
        if len({len(value) for value in values}) > 1 or not any(map(is_column, first)):
            return False
        entry_per_sample = all(len(value) == source.samples for value, source in zip(values, self.sources))
        one_kind = len({(type(each), getattr(each, "dtype", None), getattr(each, "ndim", None)) for each in first}) == 1
        if not (entry_per_sample and one_kind):
            return True
        if not all(self.fits(each, source) for value, source in zip(values, self.sources) for each in value):
            return False
        if isinstance(first, list) and len(values) > 1:
            raise UserError(
                f"a gathered list of {len(first)} tensors may have one for each sample, or be columns. Pass a tuple of "
                "tensors for columns. For a list with an entry for each sample, pass use_gather_object=True."
            )
        return True

    def fits(self, column: Any, source: Source) -> bool:
        """Whether it is a single number, or has a row for each sample."""
        if isinstance(column, Mapping):
            return all(self.fits(each, source) for each in column.values())
        shape = (len(column),) if isinstance(column, list | tuple) else getattr(column, "shape", ())
        return shape[:1] in ((), (source.samples,)) or self.is_repeated(column, source)

    def rows(self, values: tuple[Any, ...]) -> Any:
        first = values[0]
        pieces = [self.unique_rows(value, source) for value, source in zip(values, self.sources)]
        if isinstance(first, Tensor):
            if len({each.shape[1:] for each in pieces}) > 1:
                raise UserError(
                    "the tensors to gather differ in width. Call accelerator.pad_across_processes on them first."
                )
            is_uneven = len({source.unique for source in self.sources}) > 1
            is_per_process = first.ndim == 0 and first.is_floating_point() and is_uneven
            return torch.cat(pieces).as_subclass(PerProcess) if is_per_process else torch.cat(pieces)
        if isinstance(first, np.ndarray):
            return np.concatenate(pieces)
        rows = [row for piece in pieces for row in piece]
        return tuple(rows) if type(first) is tuple else rows

    def unique_rows(self, value: Any, source: Source) -> Any:
        """Without the samples that were fed only to fill a micro-batch."""
        if self.is_repeated(value, source):
            return value[:1].expand(source.unique, *value.shape[1:])
        if isinstance(value, Tensor | np.ndarray):
            value = value if value.ndim else value[None]
        elif not isinstance(value, list | tuple):
            value = [value]
        kept, remainder = divmod(len(value) * source.unique, source.samples)
        if remainder:
            raise UserError(
                "a lone sample was fed twice, for BatchNorm, and a gathered value that has no row for each sample "
                "would count it twice. Gather one value per sample, or give the loader drop_last=True."
            )
        return value[:kept]


class PerProcess(Tensor):
    """A number from each process, whose micro-batches differ in size. Their sum is exact, but not their mean."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("mean", "nanmean", "median", "numpy", "__array__"):
            raise UserError(
                "a single number was gathered from each process, and their micro-batches differ in size, so only their "
                "sum is exact. For a mean, gather one value per sample: give the loss reduction='none'."
            )
        result = super().__torch_function__(function, types, args, kwargs)
        is_reduced = isinstance(result, PerProcess) and name in ("sum", "max", "min", "any", "all", "__getitem__")
        return result.as_subclass(Tensor) if is_reduced else result


def is_column(value: Any) -> bool:
    return bool(leaves(value)) and all(isinstance(each, Tensor | np.ndarray) for each in leaves(value))


def same_everywhere(value: Any) -> bool:
    return all_equal(exchange(value))


def all_equal(values: Sequence[Any]) -> bool:
    return len(set(map(Checksummer().checksum, values))) == 1


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [value]


def refuse_other_data(values: Sequence[Any], sources: Sequence[Source], numbers_too: bool) -> None:
    """Every process reads an unprepared loader whole, so a gather would count each of its samples several times."""

    def fits(leaf: Any, source: Source) -> bool:
        shape = getattr(leaf, "shape", ())
        return shape[0] % source.samples == 0 if shape else not numbers_too

    all_fit = all(fits(leaf, source) for value, source in zip(values, sources) for leaf in leaves(value))
    if len(values) > 1 and not all_fit and all_equal(values):
        raise UserError(
            "within a training step, every process has the same value to gather, and it has no row for each of the "
            "step's samples. If it comes from a loader that was not prepared, prepare that, or leave out the gather."
        )
