"""What a loss is a mean or a sum over. It is recognised by the reductions that it ends in, or the script is asked."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import graph
from .graph import Term

TORCHS_REDUCTIONS = {1: "Mean", 2: "Sum"}
SAY_WHAT_IT_IS = """so the micro-batches of a split batch cannot be weighed. Write one of these:
  accelerator.backward(loss, reduction="mean")    # a mean over the samples, or a sum that is divided by len(batch)
  accelerator.backward(loss, reduction="sum")     # a sum over the samples, times any constant
  accelerator.backward(loss, count=n)             # a mean over n tokens or pixels"""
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
    SCALED_SUM = "is a sum with a factor, which may be a constant or follow the batch's size"
    TIMES_SIZE = "is a mean times a number that is the micro-batch's size, which may be a constant or follow that size"
    SELECTED = "is a mean whose rows are not the samples"
    MIXED = "has a sum and a mean in a row, of which either may be over the samples"
    OPAQUE = "ends in a root, a ratio, or a compiled or custom function"


class Reduction(NamedTuple):
    kind: Kind
    targets: Tensor | int = 0
    has_class_weights: bool = False
    question: str = ""  # if the script must say what the loss is
    disagrees: Any = False  # a tensor, so that the host need not wait for it


def read(loss: Tensor, samples: int, is_first: bool) -> Reduction:
    """Only at first is a coincidence a reason to ask: a constant may well equal a later, shorter batch's size."""
    terms = list(graph.terms(loss))
    if not terms:
        return Reduction(Kind.EMPTY)
    found = [(term, kind_of(term, samples, is_first)) for term in terms]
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
        if not counts:
            return Reduction(Kind.MEAN, question=f"the loss {Kind.DIVIDED.value}, {SAY_WHAT_IT_IS}")
        if len(counts) > 1:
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


def kind_of(term: Term, samples: int, is_first: bool) -> Kind:
    """No meaning is taken from a constant's value: one micro-batch cannot tell `sum / 2` from `sum / len(batch)`."""
    reduction = reduction_of(term.value)
    if not reduction:
        return Kind.OPAQUE
    reduced = term.value.inputs[0]
    inner_steps = linear_steps_before(term.value)
    if is_first and any(is_other_reduction_of_rows(each.value, reduction, samples) for each in inner_steps):
        return Kind.MIXED
    factors = [factor for each in (term, *inner_steps) for factor in each.factors]
    divisors = [divisor for each in (term, *inner_steps) for divisor in each.divisors]
    if any(isinstance(each, Tensor) for each in divisors):
        return Kind.OPAQUE if counts_targets(term.value) else Kind.DIVIDED
    if reduction == "Sum" and not term.is_torchs_mean:
        if divisors:
            return Kind.DIVIDED
        return Kind.SCALED_SUM if factors else Kind.SUM

    sizes = {samples, math.prod(reduced.shape)} if samples > 1 and not counts_targets(term.value) else {samples}
    if is_first and any(abs(float(each)) in sizes for each in factors):
        return Kind.TIMES_SIZE
    if counts_targets(term.value):
        return Kind.TARGETS
    return Kind.MEAN if graph.has_rows(reduced, samples) else Kind.SELECTED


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
