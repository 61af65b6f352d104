"""What a loss is a mean or a sum over, as far as torch's own losses leave that in the autograd graph."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import UserError

MEAN, SUM = 1, 2  # torch's numbers for `reduction`
LINEAR = ("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "ToCopy", "Clone", "Stack", "Squeeze", "View", "_DDPSink")
# The graphs of the losses that torch composes of other operations: L1, KL, and cross-entropy with soft labels.
COMPOSED_SUMS = (
    ["Sum", "Abs", "Sub"],
    ["Sum", "Sub", "Mul"],
    ["Sum", "Mul", "LogSoftmax"],
    ["Sum", "Mul", "Mul", "LogSoftmax"],
)
SMOOTHING = ["Sum", "MaskedFill", "Neg"]  # the second term of cross-entropy with label_smoothing
COUNT_NEEDED = (
    "the loss has a term with class weights or ignored targets beside other terms, and its batch is split, so the "
    "micro-batches cannot be weighed. Say what it is a mean over: accelerator.backward(loss, count=n)."
)


class Term(NamedTuple):
    node: Any
    factors: tuple[Any, ...]  # the nodes that multiply or divide it


class Reduction(NamedTuple):
    is_sum: bool = False
    targets: Tensor | None = None  # what torch has divided by: those that are not ignored, by their classes' weights
    has_class_weights: bool = False
    is_doubtful: Any = False  # no one weight suits all terms; a tensor, so that the host need not wait for it


def read(loss: Tensor, samples: int, is_split: bool) -> Reduction:
    found = [term for term in terms(loss.grad_fn, ()) if names(term.node, 3) != SMOOTHING] if loss.grad_fn else []
    sums = [term for term in found if is_sum(term) and not is_averaged(term, samples)]
    if sums and len(sums) == len(found) and not any(map(is_scaled, sums)):
        return Reduction(is_sum=True)
    # A composed one that is scaled may be a mean of the script's own.
    if is_split and any(hasattr(term.node, "_saved_reduction") or not term.factors for term in sums):
        raise UserError(
            'a loss with reduction="sum" is scaled or added to other terms, and its batch is split, so the '
            'micro-batches cannot be weighed. If the whole is a sum, call accelerator.backward(loss, reduction="sum"). '
            'If it is a mean, pass count= for what it is a mean over, or reduction="mean" for the samples.'
        )
    # Private, as all the names in the graph: they are those of torch's derivatives.yaml.
    means = [node for node, _ in found if hasattr(node, "_saved_total_weight") and node._saved_reduction == MEAN]
    if not means:
        return Reduction()
    totals = [node._saved_total_weight.detach() for node in means]
    has_class_weights = any(node._saved_weight is not None for node in means)
    if len(means) == len(found):
        return Reduction(False, totals[0], has_class_weights, sum(total != totals[0] for total in totals[1:]))
    return Reduction(is_doubtful=sum(total != node._saved_target.numel() for node, total in zip(means, totals)))


def terms(node: Any, factors: tuple[Any, ...]) -> Iterator[Term]:
    first, *inner = names(node, 2)
    if first not in LINEAR and not (first in ("Sum", "Mean") and inner == ["Stack"]):
        yield Term(node, factors)
        return
    for each, _ in node.next_functions:
        if each is not None:
            yield from terms(each, (*factors, node) if first in ("Mul", "Div", "Mean") else factors)


def names(node: Any, depth: int) -> list[str]:
    """Of the node, of its first input, and so on."""
    found: list[str] = []
    while node is not None and len(found) < depth:
        found.append(node.name().partition("Backward")[0])
        node = next((each for each, _ in node.next_functions if each is not None), None)
    return found


def is_sum(term: Term) -> bool:
    if hasattr(term.node, "_saved_reduction"):
        return term.node._saved_reduction == SUM
    path = names(term.node, 4)
    is_of_weights = "AccumulateGrad" in path[-1]  # as a penalty is
    return not is_of_weights and any(path[: len(each)] == each for each in COMPOSED_SUMS)


def is_scaled(term: Term) -> bool:
    """Label smoothing scales its first term by itself, with another operation than a script's `*` is."""
    return any(node.name() != "MulBackward1" for node in term.factors)


def is_averaged(term: Term, samples: int) -> bool:
    """Whether the script divides it by the micro-batch's samples, or by the number of its values."""
    node = term.node
    shape = tuple(node._saved_self.shape if hasattr(node, "_saved_reduction") else node._saved_self_sym_sizes)
    counts = {samples, *shape[:1], math.prod(shape), math.prod(shape[:1] + shape[2:])}
    for factor in term.factors:
        other = getattr(factor, "_saved_other", None)
        if other is not None and not getattr(other, "is_cuda", False) and math.prod(getattr(other, "shape", ())) == 1:
            number = float(other)
            divisor = number if factor.name().startswith("Div") else 1 / (number or math.inf)
            if any(math.isclose(divisor, count) for count in counts):
                return True
    return False
