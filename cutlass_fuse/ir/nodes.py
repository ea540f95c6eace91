"""Values, the expressions that define them, and the container that owns both.

A value's dtype is the one torch would give it. It is *held* in `dtype.compute`, and rounded to its
dtype only by a `CastOp`, as a matrix operand, and as an output. Only `IrBuilder` makes values.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import Location

if TYPE_CHECKING:
    from cutlass_fuse.ir.ops import Op

Shape = tuple[int, ...]
Number = bool | int | float

# "deviation" is the sum of squared distances from the mean, which `var` divides. "sumexp" is
# softmax's denominator, `exp(x - x.amax().detach()).sum()`. The rest are torch's: NaN goes through
# amax and amin, and argmax and argmin give the first NaN or first best.
Reduction = Literal["sum", "amax", "amin", "argmax", "argmin", "logsumexp", "sumexp", "deviation"]


@dataclass(eq=False, repr=False)
class IterDomain:
    """One axis of one value. An extent of 1 makes it a broadcast."""

    name: str
    extent: int
    definition: Split | Merge | None = None

    @property
    def is_broadcast(self) -> bool:
        return self.extent == 1

    def __repr__(self) -> str:
        return f"{'b' if self.is_broadcast else 'i'}{self.name}{{{self.extent}}}"


@dataclass(eq=False, repr=False)
class Split:
    """`source = outer * inner.extent + inner`."""

    source: IterDomain
    outer: IterDomain
    inner: IterDomain

    def __repr__(self) -> str:
        return f"Split: {self.source} -> {self.outer}, {self.inner}"


@dataclass(eq=False, repr=False)
class Merge:
    """`result = outer * inner.extent + inner`."""

    outer: IterDomain
    inner: IterDomain
    result: IterDomain

    def __repr__(self) -> str:
        return f"Merge: {self.outer}, {self.inner} -> {self.result}"


@dataclass(eq=False, repr=False)
class Val:
    """A tensor, or at rank 0 a scalar. `label` is the user's name for it, and means nothing."""

    fusion: Fusion
    number: int
    dtype: DType
    shape: Shape
    definition: Expr | None = None
    label: str | None = None

    @cached_property
    def domain(self) -> tuple[IterDomain, ...]:
        return tuple(IterDomain(f"{self.number}.{i}", n) for i, n in enumerate(self.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> tuple[Val, ...]:
        return () if self.definition is None else self.definition.inputs

    def __repr__(self) -> str:
        return f"T{self.number}"


@dataclass(unsafe_hash=True, repr=False)
class Expr:
    """An operation. Expressions are equal when they apply the same thing to the same values."""

    inputs: tuple[Val, ...] = field(default=(), kw_only=True)
    outputs: tuple[Val, ...] = field(default=(), kw_only=True, compare=False, repr=False)
    location: Location | None = field(default=None, kw_only=True, compare=False, repr=False)

    @property
    def output(self) -> Val:
        return self.outputs[0]


@dataclass(unsafe_hash=True)
class Constant(Expr):
    """A scalar. One that `varies` comes from a size: kernels get it as a parameter, not as text."""

    value: Number = field(compare=False)
    varies: bool = False
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.text = repr(self.value)  # Tells 0.0 from -0.0, and makes NaN equal itself.


@dataclass(unsafe_hash=True)
class IotaOp(Expr):
    """0, 1, 2, ... along its one axis."""


@dataclass(unsafe_hash=True)
class Pointwise(Expr):
    """An entry of the op table. Each input has rank 0, or the output's rank with extents that are
    equal or 1. All inputs but a condition are held in the same type."""

    op: Op


@dataclass(unsafe_hash=True)
class CastOp(Expr):
    """Rounds to the output's dtype, even if the input has that dtype. Saturates to fp8."""


@dataclass(unsafe_hash=True)
class ViewOp(Expr):
    """Rearranges one input without computing anything."""


@dataclass(unsafe_hash=True)
class BroadcastOp(ViewOp):
    """Adds axes of extent 1, at these positions of the output."""

    axes: tuple[int, ...]


@dataclass(unsafe_hash=True)
class SqueezeOp(ViewOp):
    """Drops these axes of the input, each of extent 1."""

    axes: tuple[int, ...]


@dataclass(unsafe_hash=True)
class ReshapeOp(ViewOp):
    """Derives the output's domain from `root`, a copy of the input's, through `transforms`."""

    root: tuple[IterDomain, ...] = field(default=(), compare=False)
    transforms: tuple[Split | Merge, ...] = field(default=(), compare=False)


@dataclass(unsafe_hash=True)
class PermuteOp(ViewOp):
    """Output axis i is input axis `order[i]`."""

    order: tuple[int, ...]


@dataclass(unsafe_hash=True)
class ExpandOp(ViewOp):
    """Repeats axes of extent 1, up to the output's shape."""


@dataclass(unsafe_hash=True)
class SliceOp(ViewOp):
    """Element i along `axis` is the input's `start + i * step`. The step is positive."""

    axis: int
    start: int
    step: int


@dataclass(unsafe_hash=True)
class CatOp(Expr):
    """Joins non-empty inputs, all held in the output's type, along `axis`."""

    axis: int


@dataclass(unsafe_hash=True)
class GatherOp(Expr):
    """`torch.gather(source, axis, index)`, where the shapes agree off that axis.

    A kernel cannot raise, so an index out of range gives NaN, or 0 for types without one.
    """

    axis: int


@dataclass(unsafe_hash=True)
class ReductionOp(Expr):
    """Reduces `axes` (ascending) and drops them. argmax and argmin count through them row-major.

    With `first_wins`, tied extremes do not share the gradient, as in torch's `max(dim)`.
    """

    kind: Reduction
    axes: tuple[int, ...]
    first_wins: bool = False


@dataclass(unsafe_hash=True)
class MatmulOp(Expr):
    """(M, K) @ (K, N), or (B, M, K) @ (B, K, N) where either B may be 1.

    With a third input, i32 offsets of shape (G,), it is `torch.nn.functional.grouped_mm`:
    (M, K) @ (G, K, N) -> (M, N), and rows past the last offset are 0.
    """

    allow_tf32: bool = False
    fast_accumulation: bool = False


@dataclass(unsafe_hash=True)
class LoopOp(Expr):
    """A loop that each element runs for itself: `while carried[0]: carried = body(*inputs)`.

    `body` holds scalars only and has one input for each of the loop's. The first `len(outputs)`
    are carried, and the body's outputs are their next values; the rest do not change. Carried value
    0 is the boolean condition. Inputs broadcast as a `Pointwise`'s do.
    """

    body: Fusion
    unroll: int = 1  # a hint


class Fusion:
    """Owns values and expressions. `exprs` is in an order in which they can run.

    `frozen_outputs` are the positions of the outputs that nobody changes before the backward pass,
    which may therefore read them.
    """

    def __init__(self) -> None:
        self.vals: list[Val] = []
        self.inputs: list[Val] = []
        self.outputs: list[Val] = []
        self.exprs: list[Expr] = []
        self.frozen_outputs: tuple[int, ...] = ()

    def live_exprs(self) -> list[Expr]:
        """The expressions that the outputs need."""
        return exprs_for(self.outputs)

    def __str__(self) -> str:
        from cutlass_fuse.ir.printer import format_fusion

        return format_fusion(self)


def exprs_for(values: Iterable[Val], known: Container[Val] = ()) -> list[Expr]:
    """The expressions that lead from `known` values and inputs to `values`, in running order."""
    found: dict[int, Expr] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        expr = value.definition
        if expr is not None and value not in known and expr.output.number not in found:
            found[expr.output.number] = expr
            pending.extend(expr.inputs)
    return [found[number] for number in sorted(found)]


def under_views(value: Val) -> Val:
    """The value that `value` is a view of, or itself."""
    while isinstance(value.definition, ViewOp):
        value = value.operands[0]
    return value


def is_exact(value: Val) -> bool:
    """Whether storing the value in its dtype loses nothing."""
    value = under_views(value)
    is_rounded = value.definition is None or isinstance(value.definition, CastOp)
    return is_rounded or value.dtype.compute is value.dtype
