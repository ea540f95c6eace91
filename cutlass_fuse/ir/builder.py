"""The one maker of values. It checks shapes and types, and never builds the same thing twice."""

import math
from collections.abc import Sequence

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import Location
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.axes import with_axis, without_axes
from cutlass_fuse.ir.nodes import Expr, Fusion, Number, Shape, Val
from cutlass_fuse.ir.ops import Op
from cutlass_fuse.ir.reshape import derive_domain

_IDENTITIES = {"sum": 0, "deviation": 0, "sumexp": 0, "logsumexp": -math.inf}


def broadcast_shape(values: Sequence[Val]) -> Shape:
    """The shape that `values` broadcast to, by NumPy's rule."""
    shapes = {value.shape for value in values if value.shape}
    if len(shapes) <= 1:
        return shapes.pop() if shapes else ()
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            raise ValueError(f"shapes {sorted(shapes)} do not broadcast")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


class IrBuilder:
    """Adds to a fusion. Misuse raises ValueError: the frontend words the errors that users see.

    Axes count from 0. `location` is stamped on each new expression.
    """

    def __init__(self, fusion: Fusion | None = None) -> None:
        self.fusion = fusion or Fusion()
        self.location: Location | None = None
        self._built: dict[tuple[Expr, tuple[DType, ...], Shape], Expr] = {}

    def input(self, dtype: DType, shape: Sequence[int] = (), label: str | None = None) -> Val:
        value = self._new_val(dtype, tuple(shape), None)
        value.label = label
        self.fusion.inputs.append(value)
        return value

    def insert(self, expr: Expr, dtypes: tuple[DType, ...], shape: Shape = ()) -> Expr:
        """Gives `expr` one output for each dtype, or returns an equal expression built earlier."""
        known = self._built.setdefault((expr, dtypes, shape), expr)
        if known is not expr:
            return known
        if any(value.fusion is not self.fusion for value in expr.inputs):
            raise ValueError("a value belongs to another fusion; copy it with IrCloner")
        expr.location = self.location
        expr.outputs = tuple(self._new_val(dtype, shape, expr) for dtype in dtypes)
        if isinstance(expr, nodes.ReshapeOp):
            derive_domain(expr)
        self.fusion.exprs.append(expr)
        return expr

    def define(self, expr: Expr, dtype: DType, shape: Shape = ()) -> Val:
        """`insert`, for an expression with one output."""
        return self.insert(expr, (dtype,), shape).output

    def _new_val(self, dtype: DType, shape: Shape, definition: Expr | None) -> Val:
        value = Val(self.fusion, len(self.fusion.vals), dtype, shape, definition)
        self.fusion.vals.append(value)
        return value

    def constant(self, value: Number, dtype: DType, varies: bool = False) -> Val:
        exact = {"bool": bool, "int": int, "float": float}[dtype.kind](value)
        return self.define(nodes.Constant(exact, varies), dtype)

    def full(self, shape: Sequence[int], value: Number, dtype: DType) -> Val:
        return self.expand(self.constant(value, dtype), shape)

    def iota(self, extent: int, dtype: DType = DType.i64) -> Val:
        return self.define(nodes.IotaOp(), dtype, (extent,))

    def pointwise(self, op: Op, *inputs: Val, dtype: DType | None = None) -> Val:
        """Broadcasts by NumPy's rule. By default the result has the last input's dtype."""
        if len(inputs) != op.arity:
            raise ValueError(f"{op.name} takes {op.arity} inputs, not {len(inputs)}")
        shape = broadcast_shape(inputs)
        dtype = dtype or op.result or inputs[-1].dtype
        return self.define(nodes.Pointwise(op, inputs=self._ranked(inputs, shape)), dtype, shape)

    def _ranked(self, inputs: Sequence[Val], shape: Shape) -> tuple[Val, ...]:
        return tuple(self.broadcast(x, range(len(shape) - x.ndim)) if x.ndim else x for x in inputs)

    def cast(self, x: Val, dtype: DType) -> Val:
        if x.dtype is dtype and dtype.compute is dtype:
            return x
        return self.define(nodes.CastOp(inputs=(x,)), dtype, x.shape)

    def broadcast(self, x: Val, axes: Sequence[int]) -> Val:
        if not axes:
            return x
        shape = list(x.shape)
        for axis in sorted(axes):
            shape.insert(axis, 1)
        expr = nodes.BroadcastOp(tuple(sorted(axes)), inputs=(x,))
        return self.define(expr, x.dtype, tuple(shape))

    def squeeze(self, x: Val, axes: Sequence[int]) -> Val:
        if not axes:
            return x
        if any(x.shape[axis] != 1 for axis in axes):
            raise ValueError(f"cannot squeeze axes {tuple(axes)} of {x.shape}")
        expr = nodes.SqueezeOp(tuple(sorted(axes)), inputs=(x,))
        return self.define(expr, x.dtype, without_axes(x.shape, axes))

    def reshape(self, x: Val, shape: Sequence[int]) -> Val:
        """A squeeze, then merges and splits, then a broadcast; each only if it is needed."""
        shape = tuple(shape)
        if math.prod(shape) != x.numel:
            raise ValueError(f"cannot reshape {x.shape} to {shape}")
        if shape == x.shape:
            return x
        if x.numel == 0:
            return self.full(shape, 0, x.dtype)
        x = self.squeeze(x, _unit_axes(x.shape))
        core = without_axes(shape, _unit_axes(shape))
        if core != x.shape:
            x = self.define(nodes.ReshapeOp(inputs=(x,)), x.dtype, core)
        return self.broadcast(x, _unit_axes(shape))

    def permute(self, x: Val, order: Sequence[int]) -> Val:
        order = tuple(order)
        if sorted(order) != list(range(x.ndim)):
            raise ValueError(f"{order} does not permute {x.ndim} axes")
        if order == tuple(range(x.ndim)):
            return x
        shape = tuple(x.shape[axis] for axis in order)
        return self.define(nodes.PermuteOp(order, inputs=(x,)), x.dtype, shape)

    def expand(self, x: Val, shape: Sequence[int]) -> Val:
        """Adds leading axes as needed."""
        shape = tuple(shape)
        x = self.broadcast(x, range(len(shape) - x.ndim))
        if any(old not in (1, new) for old, new in zip(x.shape, shape, strict=True)):
            raise ValueError(f"cannot expand {x.shape} to {shape}")
        return x if x.shape == shape else self.define(nodes.ExpandOp(inputs=(x,)), x.dtype, shape)

    def slice(self, x: Val, axis: int, start: int, stop: int, step: int = 1) -> Val:
        if not (0 <= start <= stop <= x.shape[axis] and step > 0):
            raise ValueError(f"cannot take {start}:{stop}:{step} of axis {axis} of {x.shape}")
        shape = with_axis(x.shape, axis, len(range(start, stop, step)))
        if shape == x.shape:
            return x
        return self.define(nodes.SliceOp(axis, start, step, inputs=(x,)), x.dtype, shape)

    def cat(self, parts: Sequence[Val], axis: int, dtype: DType | None = None) -> Val:
        if len({without_axes(part.shape, [axis]) for part in parts}) != 1:
            raise ValueError(f"cannot join {[part.shape for part in parts]} along axis {axis}")
        dtype = dtype or parts[0].dtype
        shape = with_axis(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        filled = tuple(part for part in parts if part.numel)
        if not filled:
            return self.full(shape, 0, dtype)
        if len(filled) == 1 and filled[0].dtype is dtype:
            return filled[0]
        return self.define(nodes.CatOp(axis, inputs=filled), dtype, shape)

    def gather(self, source: Val, axis: int, index: Val) -> Val:
        if without_axes(source.shape, [axis]) != without_axes(index.shape, [axis]):
            raise ValueError(f"cannot gather {index.shape} from {source.shape} along axis {axis}")
        if source.numel == 0:
            missing = math.nan if source.dtype.kind == "float" else 0
            return self.full(index.shape, missing, source.dtype)
        return self.define(nodes.GatherOp(axis, inputs=(source, index)), source.dtype, index.shape)

    def reduce(
        self, kind: nodes.Reduction, x: Val, axes: Sequence[int], first_wins: bool = False
    ) -> Val:
        """The result has the input's dtype, or i64 for a position. Booleans must be cast first."""
        axes = tuple(sorted(axes))
        dtype = DType.i64 if kind in ("argmax", "argmin") else x.dtype
        shape = without_axes(x.shape, axes)
        if any(x.shape[axis] == 0 for axis in axes):
            if kind not in _IDENTITIES:
                raise ValueError(f"{kind} of no elements")
            return self.full(shape, _IDENTITIES[kind], dtype)
        if math.prod(shape) == x.numel > 0 and kind in ("sum", "amax", "amin"):
            return self.squeeze(x, axes)
        return self.define(nodes.ReductionOp(kind, axes, first_wins, inputs=(x,)), dtype, shape)

    def matmul(
        self,
        a: Val,
        b: Val,
        offsets: Val | None = None,
        *,
        allow_tf32: bool = False,
        fast_accumulation: bool = False,
    ) -> Val:
        """A product of fp8 operands is f32, of 8-bit integers i32, and otherwise of their dtype."""
        ranks = [(2, 2), (3, 3)] if offsets is None else [(2, 3)]
        if (a.ndim, b.ndim) not in ranks or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
        shape = (a.shape[-2], b.shape[-1])
        batch = (b.shape[0] if a.shape[0] == 1 else a.shape[0],) if a.ndim == 3 else ()
        dtype = a.dtype
        if dtype.itemsize == 1:
            dtype = DType.f32 if dtype.kind == "float" else DType.i32
        if a.numel == 0 or b.numel == 0:
            return self.full((*batch, *shape), 0, dtype)
        inputs = (a, b) if offsets is None else (a, b, offsets)
        expr = nodes.MatmulOp(allow_tf32, fast_accumulation, inputs=inputs)
        return self.define(expr, dtype, (*batch, *shape))

    def loop(self, body: Fusion, inputs: Sequence[Val], unroll: int = 1) -> tuple[Val, ...]:
        """The last values of the carried variables. See `LoopOp`."""
        if len(inputs) != len(body.inputs) or body.outputs[0].dtype is not DType.bool:
            raise ValueError("a loop's body takes all its inputs, and gives the condition first")
        shape = broadcast_shape(inputs)
        expr = nodes.LoopOp(body, unroll, inputs=self._ranked(inputs, shape))
        return self.insert(expr, tuple(value.dtype for value in body.outputs), shape).outputs


def _unit_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent == 1]
