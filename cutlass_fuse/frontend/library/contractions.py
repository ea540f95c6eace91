"""Products over named axes. Each is at most one matrix product, between views."""

import itertools
import math
import string
from collections.abc import Sequence

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import autocast
from cutlass_fuse.frontend.library import views
from cutlass_fuse.frontend.library.arguments import axes_of, integer
from cutlass_fuse.frontend.library.products import matmul, mismatch
from cutlass_fuse.frontend.library.reductions import total
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import AxisPairs, Int
from cutlass_fuse.frontend.trees import leaves
from cutlass_fuse.frontend.values import Traced


@operation(method=False)
def tensordot(a: Traced, b: Traced, dims: Int | AxisPairs = 2) -> Traced:
    if not isinstance(dims, Sequence):
        if not 0 <= integer(dims) <= min(a.ndim, b.ndim):
            raise mismatch(a, b, f"they have no {dims} axes to sum over")
        dims = range(-integer(dims), 0), range(integer(dims))
    left, right = axes_of(dims[0], a.ndim), axes_of(dims[1], b.ndim)
    if len(left) != len(right):
        raise mismatch(a, b, "`dims` must name as many axes of each")
    for i, j in zip(left, right, strict=True):
        if 1 in (a.extents[i], b.extents[j]):  # It broadcasts, so each side is summed alone.
            a, b = (total(x, axis, True, dtype=x.element) for x, axis in ((a, i), (b, j)))
    a, b = views.movedim(a, left, range(-len(left), 0)), views.movedim(b, right, range(len(right)))
    is_dot = math.prod(a.extents[: a.ndim - len(left)] + b.extents[len(right) :]) == 1
    with autocast.lowering_only_if(not is_dot):  # It does not lower the `dot` that torch calls.
        return _multiplied(a, b, 0, len(left))


@operation()
def inner(input: Traced, other: Traced) -> Traced:
    if input.ndim == 0 or other.ndim == 0:
        return input * other
    if input.extents[-1] != other.extents[-1]:
        raise mismatch(input, other, "the last axes must be equal")
    return tensordot(input, other, (-1, -1))


def _multiplied(a: Traced, b: Traced, batch_axes: int, summed_axes: int) -> Traced:
    """(*batch, *m, *k) times (*batch, *k, *n)."""
    m, k = a.extents[batch_axes : a.ndim - summed_axes], a.extents[a.ndim - summed_axes :]
    n = b.extents[batch_axes + summed_axes :]
    if k != b.extents[batch_axes : batch_axes + summed_axes]:
        raise mismatch(a, b, "the summed axes must be equal")
    product = matmul(
        views.reshape(a, (*a.extents[:batch_axes], math.prod(m), math.prod(k))),
        views.reshape(b, (*b.extents[:batch_axes], math.prod(k), math.prod(n))),
    )
    return Traced(views.reshape(product, (*product.extents[:batch_axes], *m, *n)).value)


@operation(method=False)
def einsum(equation: str, *operands: Traced | Sequence[Traced]) -> Traced:
    tensors = list(leaves(operands))
    terms, output = _parse(equation, tensors)
    (a, left), *others = (_diagonals(x, term) for x, term in zip(tensors, terms, strict=True))
    if not others:
        return _arranged(*_summed(_outside_a_product(a), left, output), output)
    b, right = others[0]
    a, left = _summed(a, left, right + output)
    b, right = _summed(b, right, left + output)
    batch = [label for label in output if label in left and label in right]
    rows = [label for label in output if label not in right]
    columns = [label for label in output if label not in left]
    summed = [label for label in left if label not in output]
    if not summed:
        a, b = _outside_a_product(a), _outside_a_product(b)
        return _arranged(a, left, output) * _arranged(b, right, output)
    a, b = _arranged(a, left, batch + rows + summed), _arranged(b, right, batch + summed + columns)
    result = _multiplied(a, b, len(batch), len(summed))
    return Traced(_arranged(result, batch + rows + columns, output).value)


def _outside_a_product(x: Traced) -> Traced:
    """CUDA's autocast lowers all of `einsum`, and the CPU's only its product."""
    return autocast.lowered(x) if x.is_cuda else x


def _parse(equation: str, tensors: Sequence[Traced]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Those under `...` are "-1", "-2", ...."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", "*").partition("->")
    texts = inputs.split(",")
    if not len(texts) == len(tensors) <= 2:
        raise FusionError(
            f"{equation!r} has {len(texts)} terms, for {len(tensors)} tensors",
            hint="`einsum` takes one or two tensors, with a term for each",
        )

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("*")
        if not set(before + after) <= set(string.ascii_letters):
            raise FusionError(f"cannot read {equation!r}", "a term has letters, and one `...`")
        return [*before, *(map(str, range(-hidden, 0)) if dots else ()), *after]

    hidden = [x.ndim - len(text.replace("*", "")) for text, x in zip(texts, tensors, strict=True)]
    terms = [labels(text, count) for text, count in zip(texts, hidden, strict=True)]
    if not arrow:
        output = "*" + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = labels(output, max(hidden))
    fits = all(len(term) == x.ndim for term, x in zip(terms, tensors, strict=True))
    if not fits or len(set(result) & set().union(*terms)) != len(result):
        shapes = " and ".join(str(x.extents) for x in tensors)
        raise FusionError(f"{equation!r} does not fit {shapes}", "give each axis one letter")
    return terms, result


def _diagonals(x: Traced, labels: list[str]) -> tuple[Traced, list[str]]:
    """`x` with one axis for each label: where two have the same, their diagonal."""
    for first, second in itertools.combinations(range(x.ndim), 2):
        if labels[first] == labels[second]:
            if x.extents[first] != x.extents[second]:
                raise FusionError(
                    f"axes {first} and {second} of {x.extents} have no diagonal",
                    hint="use each letter once in a term, or on axes of one size",
                )
            squares = views.movedim(x, (first, second), (-2, -1)).flatten(-2)
            rest = [label for axis, label in enumerate(labels) if axis not in (first, second)]
            return _diagonals(squares[..., :: x.extents[first] + 1], [*rest, labels[first]])
    return x, labels


def _summed(x: Traced, labels: list[str], needed: list[str]) -> tuple[Traced, list[str]]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return total(x, axes) if axes else x, [label for label in labels if label in needed]


def _arranged(x: Traced, labels: list[str], order: list[str]) -> Traced:
    """`x` with its axes in `order`, and an axis of size 1 for each label that it lacks."""
    x = views.permute(x, [labels.index(label) for label in order if label in labels])
    return x[tuple(slice(None) if label in labels else None for label in order)]
