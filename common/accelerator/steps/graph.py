"""A loss as a sum of terms, read from the autograd graph. Its names are private: those of torch's derivatives.yaml."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

ARITHMETIC = ("Add", "Sub", "Rsub", "Neg", "Mul", "Div")
RESHAPING = ("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Stack", "Cat", "_DDPSink")
REDUCING = ("Sum", "Mean")
READING_DATA = ("Addmm", "Convolution", "Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather", "NllLoss")

Number = float | Tensor  # a float is one of Python's, and a tensor may lie on a GPU


class Value(NamedTuple):
    """One output of a node."""

    node: Any
    index: int  # type: ignore[assignment]

    @property
    def operation(self) -> str:
        return self.node.name().partition("Backward")[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node._input_metadata[self.index].shape)

    @property
    def inputs(self) -> list["Value"]:
        """Those that need a gradient. DDP's sink takes all of a model's outputs, and hands each on."""
        edges = self.node.next_functions
        edges = [edges[self.index]] if self.operation == "_DDPSink" else edges
        return [Value(node, index) for node, index in edges if node is not None]


class Term(NamedTuple):
    """The factors and the divisors are the script's own."""

    value: Value
    factors: tuple[Number, ...] = ()
    divisors: tuple[Number, ...] = ()
    is_torchs_mean: bool = False  # one of torch's losses has divided it, as that for soft labels does by the rows


def terms(loss: Tensor) -> Iterator[Term]:
    """Follows linear operations on single numbers. Where they end is a reduction, or a function that we cannot read."""
    waiting = [Term(Value(loss.grad_fn, loss.output_nr))] if loss.grad_fn else []
    while waiting:
        term = waiting.pop()
        is_reduction = term.value.operation in REDUCING and not is_made_of_numbers(term.value.inputs[0])
        if is_reduction or (inner := one_step_in(term)) is None:
            yield term
        else:
            waiting += [each for each in inner if not any(is_zero(factor) for factor in each.factors)]


def one_step_in(term: Term) -> list[Term] | None:
    """The terms that it is linear in, or None."""
    value, factors, divisors, is_torchs_mean = term
    operation = value.operation
    if operation not in ARITHMETIC + RESHAPING + REDUCING:
        return None
    inputs = value.inputs
    if operation in ("Mul", "Div"):
        edges = [node and Value(node, index) for node, index in value.node.next_functions]
        varying = inputs if len(inputs) == 1 else [each for each in inputs if not is_of_weights(each)]
        if len(varying) != 1 or (operation == "Div" and varying[0] != edges[0]):
            return None
        if len(inputs) == 2:  # a learnt weight
            return [term._replace(value=varying[0])]
        other = value.node._saved_other if edges[0] else value.node._saved_self
        if not isinstance(other, Tensor):  # only torch's own C++ passes a bare number, as for label smoothing
            is_torchs_mean |= operation == "Div" and not value.shape
        elif operation == "Div":
            divisors += single_number(other)
        else:
            factors += single_number(other)
    elif operation == "Mean" and not value.shape and inputs[0].shape:
        divisors += (math.prod(inputs[0].shape),)
    return [Term(each, factors, divisors, is_torchs_mean) for each in inputs]


def single_number(value: Tensor) -> tuple[Number, ...]:
    if value.dim():
        return ()
    # torch wraps a Python number in a tensor, which then yields to any other's type.
    is_pythons = torch.result_type(value, torch.zeros((), dtype=torch.int8)) != value.dtype
    return (value.tolist() if is_pythons else value.detach(),)  # type: ignore[return-value]


def is_zero(number: Number) -> bool:
    return not isinstance(number, Tensor) and number == 0


def is_made_of_numbers(value: Value) -> bool:
    """A single number, or some that are stacked and perhaps weighted."""
    waiting = [value]
    seen = {value}
    while waiting:
        each = waiting.pop()
        if not each.shape:
            continue
        is_weighting = each.operation in ARITHMETIC and all(inner.shape for inner in each.inputs)
        if not (is_weighting or each.operation in RESHAPING):
            return False
        waiting += set(each.inputs) - seen
        seen.update(each.inputs)
    return True


def has_rows(value: Value, rows: int) -> bool:
    """Whether it has that many, or had them before it was flattened, transposed or joined to others."""
    while value.shape[:1] != (rows,):
        if value.operation in ("Cat", "Stack"):
            return all(has_rows(each, rows) for each in value.inputs)
        as_large = [each for each in value.inputs if math.prod(each.shape) == math.prod(value.shape)]
        if not as_large:
            return False
        value = as_large[0]
    return True


def is_of_weights(value: Value) -> bool:
    """Whether it is computed from parameters and from no sample, as a penalty is."""
    waiting = [value]
    seen = {value}
    while waiting:
        each = waiting.pop()
        if reads_data(each):
            return False
        waiting += set(each.inputs) - seen
        seen.update(each.inputs)
    return True


def reads_data(value: Value) -> bool:
    """The graph leaves out what needs no gradient. A penalty may have such a tensor for each weight, but no more."""
    node = value.node
    if hasattr(node, "variable"):
        return not isinstance(node.variable, nn.Parameter)
    if value.operation in READING_DATA or (isinstance(node, BackwardCFunction) and value.operation != "_DDPSink"):
        return True
    if all(inner is not None for inner, _ in node.next_functions):
        return False
    return value.operation not in (*ARITHMETIC, "MseLoss") or value.shape not in ((), value.inputs[0].shape)
