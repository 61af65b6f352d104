"""What a loss is a mean or a sum over. It is recognised by the reductions that it ends in, or the script is asked."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import graph
from .graph import Term

TORCHS_REDUCTIONS = {1: "Mean", 2: "Sum"}
SAY_WHAT_IT_IS = (
    "so the micro-batches of a split batch cannot be weighed. Tell accelerator.backward what the loss is: count=n for "
    'a mean over n tokens or pixels, reduction="mean" for a mean over the samples, or reduction="sum".'
)
TERMS_DISAGREE = (
    "the loss's terms are means or sums over different things, as a masked or class-weighted term beside another is, "
    "so no one weight suits them in a split batch. A call of accelerator.backward for each term is exact: give all "
    'but the last retain_graph=True. To weigh all terms alike, pass reduction="sum" or "mean", which count= may join.'
)


class Kind(enum.Enum):
    MEAN = enum.auto()  # over the samples
    SUM = enum.auto()
    TARGETS = enum.auto()  # a mean of torch's over the targets that are not ignored, by their classes' weights
    EMPTY = enum.auto()  # the zero that stands in where a micro-batch has no target
    # Each of the others says why the script must be asked.
    DIVIDED = "is divided by a number of the script's"
    SELECTED = "is a mean over a selection, and not over the samples"
    MIXED = "has a sum and a mean in a row, of which either may be over the samples"
    OPAQUE = "ends in a root, a ratio, or a compiled or custom function"


class Reduction(NamedTuple):
    kind: Kind
    targets: Tensor | int = 0
    has_class_weights: bool = False
    question: str = ""  # if the script must say what the loss is
    disagrees: Any = False  # a tensor, so that the host need not wait for it


def read(loss: Tensor, samples: int, earlier: Kind | None) -> Reduction:
    """`earlier` is what this call of `backward` has been given before."""
    terms = list(graph.terms(loss))
    if not terms:
        return Reduction(Kind.EMPTY)
    found = [(term, kind_of(term, samples, earlier)) for term in terms]
    has_penalty = False
    if {kind for _, kind in found} not in ({Kind.MEAN}, {Kind.TARGETS}):
        found = [(term, kind) for term, kind in found if not graph.is_of_weights(term.value)]
        has_penalty = len(found) < len(terms)
    kinds = {kind for _, kind in found}

    if Kind.TARGETS in kinds and kinds <= {Kind.TARGETS, Kind.MEAN, Kind.DIVIDED}:
        return read_targets(found)
    if reason := next((kind.value for kind in Kind if kind in kinds and isinstance(kind.value, str)), None):
        return Reduction(Kind.MEAN, question=f"the loss {reason}, {SAY_WHAT_IT_IS}")
    if Kind.SUM not in kinds:
        return Reduction(Kind.MEAN)
    if has_penalty or len(kinds) > 1:
        return Reduction(Kind.MEAN, question=TERMS_DISAGREE)
    return Reduction(Kind.SUM)


def read_targets(found: list[tuple[Term, Kind]]) -> Reduction:
    """Of a loss with terms that count their targets. With no target ignored or weighted, they suit any mean."""
    nodes = [term.value.node for term, kind in found if kind is Kind.TARGETS]
    totals = [node._saved_total_weight.detach() for node in nodes]
    has_class_weights = any(node._saved_weight is not None for node in nodes)
    if len(found) == 1:
        return Reduction(Kind.TARGETS, totals[0], has_class_weights)

    strays: Any = 0  # label smoothing adds a sum that is divided by the same total
    for term in (term for term, kind in found if kind is Kind.DIVIDED):
        counts = [each for each in term.divisors if isinstance(each, Tensor)]
        if len(counts) != 1:
            return Reduction(Kind.MEAN, question=TERMS_DISAGREE)
        strays = strays + math.prod(differs(total, counts[0]) for total in totals)
    is_masked: Any = sum(differs(total, node._saved_target.numel()) for node, total in zip(nodes, totals))
    if any(kind is Kind.MEAN for _, kind in found):
        return Reduction(Kind.MEAN, disagrees=strays + is_masked)
    are_unequal = sum(differs(total, totals[0]) for total in totals)
    return Reduction(Kind.TARGETS, sum(totals[1:], totals[0]), has_class_weights, "", strays + is_masked * are_unequal)


def disagrees_with_count(loss: Tensor) -> Any:
    """Whether a term that counts its targets stands beside a mean over something else. No count suits both."""
    values = [term.value for term in graph.terms(loss)]
    nodes = [value.node for value in values if counts_targets(value)]
    if not nodes or len(values) == 1:
        return False
    means = [value for value in values if reduction_of(value) == "Mean" and not counts_targets(value)]
    sizes = [value.inputs[0].shape[0] for value in means if not graph.is_of_weights(value)]
    sizes += [node._saved_total_weight.detach() for node in nodes]
    is_masked = sum(differs(node._saved_total_weight.detach(), node._saved_target.numel()) for node in nodes)
    return is_masked * sum(differs(sizes[-1], size) for size in sizes)


def differs(total: Any, other: Any) -> Any:
    """Beyond rounding."""
    return (total - other).abs() > total.abs() * max(1e-5, torch.finfo(total.dtype).eps)


def reduction_of(value: graph.Value) -> str | None:
    if value.operation in graph.REDUCING:
        return value.operation
    return TORCHS_REDUCTIONS.get(getattr(value.node, "_saved_reduction", 0))


def counts_targets(value: graph.Value) -> bool:
    return value.operation.startswith("NllLoss") and reduction_of(value) == "Mean"


def kind_of(term: Term, samples: int, earlier: Kind | None) -> Kind:
    reduction = reduction_of(term.value)
    if not reduction:
        return Kind.OPAQUE
    shape = term.value.inputs[0].shape
    divisors = list(term.divisors)
    for inner in linear_steps_before(term.value):
        divisors += inner.divisors
        if not earlier and is_other_reduction_of_rows(inner.value, reduction, samples):
            return Kind.MIXED
    if any(isinstance(each, Tensor) for each in divisors):
        return Kind.OPAQUE if counts_targets(term.value) else Kind.DIVIDED
    if counts_targets(term.value):
        return Kind.TARGETS
    if reduction == "Mean":
        is_of_one_sample = samples in divisors or 1 / samples in (x for x in term.factors if isinstance(x, float))
        return Kind.MEAN if math.prod(shape) % samples == 0 or is_of_one_sample else Kind.SELECTED

    sizes = samples, *shape[:1], math.prod(shape), math.prod(shape[:1] + shape[2:])
    counts = [size for size in sizes if size % samples == 0]
    if samples > 1 or earlier is Kind.SUM:  # else 1 may be the number of samples
        divisors = [each for each in divisors if each != 1]
    if divisors:
        return Kind.MEAN if any(each in counts for each in divisors) else Kind.DIVIDED
    return kind_of_scaled_sum(term.factors, counts, earlier)


def kind_of_scaled_sum(factors: tuple[graph.Number, ...], counts: list[int], earlier: Kind | None) -> Kind:
    """A factor may be a constant, as 0.5 or 3 is, or stand for 1 / count."""
    for factor in factors:
        if isinstance(factor, Tensor):
            return Kind.DIVIDED
        count = 1 / abs(factor)
        has_one_digit = float(f"{factor:.1g}") == factor
        if round(count) in counts and math.isclose(count, round(count)):
            return (earlier or Kind.DIVIDED) if has_one_digit else Kind.MEAN
        if math.isclose(count, round(count)) and not has_one_digit:
            return Kind.DIVIDED
    return Kind.SUM


def linear_steps_before(reduction: graph.Value) -> list[Term]:
    """They may divide the values, or reduce some of their dimensions."""
    steps = [Term(reduction.inputs[0])] if reduction.operation in graph.REDUCING else []
    while steps and len(steps[-1].value.inputs) == 1 and (inner := graph.one_step_in(Term(steps[-1].value))):
        steps += inner
    return steps


def is_other_reduction_of_rows(value: graph.Value, reduction: str, samples: int) -> bool:
    if value.operation not in graph.REDUCING or value.operation == reduction:
        return False
    return 0 in getattr(value.node, "_saved_dim", ()) and value.inputs[0].shape[0] % samples == 0
