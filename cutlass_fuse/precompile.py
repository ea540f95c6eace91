"""Builds the kernels for a range of M. Every M is planned, so that none can need another."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from cutlass_fuse.binding import Bound
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import Argument
from cutlass_fuse.frontend.binding import Path
from cutlass_fuse.frontend.trees import children, rebuild
from cutlass_fuse.ir import IdMappingMode, IdModel, nodes
from cutlass_fuse.ir.val_graph import axes_of
from cutlass_fuse.planner.kernels import Kernel, compile_all
from cutlass_fuse.runtime import Problem
from cutlass_fuse.runtime.library import describe, element_spec
from cutlass_fuse.runtime.placement import planned_device, target_of
from cutlass_fuse.runtime.upload import LARGE, SMALL, upload_binary
from cutlass_fuse.specs import TensorSpec

MAX_SIZES = 1 << 16  # Each takes a few milliseconds to plan.


def precompile(
    given: Bound,
    out: Sequence[Any] | None,
    rebind: Callable[[Callable[[Any], Any]], Bound],
    m: Iterable[int] | None,
    arch: str | None,
) -> int:
    """`rebind` binds the call again, with its arguments passed through a function."""
    device, target = planned_device(given.operands, arch), target_of(arch, given.operands)
    problem = given.runner.problem(given.operands, device, out)
    kernels: dict[str, Kernel] = {}

    def collect(problem: Problem) -> None:
        kernels.update((kernel.source, kernel) for kernel in problem.plan(target).kernels)

    if m is None:
        collect(problem)
    else:
        sizes, rows = _sizes(m), _Rows(given)
        for extents in dict.fromkeys(each for size in sizes for each in rows.factorings(size)):
            bound = rebind(partial(rows.resize, extents=extents))
            layouts = zip(problem.outputs or (), bound.trace.fusion.outputs, strict=False)
            outputs = [_reshaped(spec, value.shape) for spec, value in layouts]
            collect(bound.runner.problem(bound.operands, device, outputs or None))

    compile_all(list(kernels.values()))
    # A GPU is measured with the small one, and `Array` mode uploads its tables with either.
    for capacity in (SMALL, LARGE):
        upload_binary(capacity, target.arch)
    return len(kernels)


def _sizes(m: Iterable[int] | int) -> list[int]:
    sizes = list(islice([m] if isinstance(m, int) else m, MAX_SIZES + 1))
    if len(sizes) > MAX_SIZES:
        raise FusionError(f"m has more than {MAX_SIZES} sizes")
    if any(size < 0 for size in sizes):
        raise FusionError(f"m has a negative size: {min(sizes)}")
    return sorted({int(size) for size in sizes if size})


class _Rows:
    """Which axes of the arguments make up the M of the first product, as [B, S] may."""

    def __init__(self, bound: Bound) -> None:
        fusion = bound.trace.fusion
        product = next((e for e in fusion.live_exprs() if isinstance(e, nodes.MatmulOp)), None)
        if product is None or bound.runner.is_array:
            what = "has no product" if product is None else "is over lists"
            raise FusionError(f"cannot vary m in a call that {what}", hint="leave m out")
        self._graph = IdModel(fusion).maybe_build_graph(IdMappingMode.EXACT)
        arguments = {
            source.path: value
            for source, value in zip(bound.trace.sources, fusion.inputs, strict=True)
            if isinstance(source, Argument)
        }
        rows = product.output.domain[-2]
        parts = self._parts(rows)
        found = (
            [axis for axis in value.domain if self._graph.class_of(axis) in parts]
            for value in arguments.values()
        )
        whole = [
            axes for axes in found if axes and math.prod(a.extent for a in axes) == rows.extent
        ]
        if not whole or not rows.extent:
            raise FusionError(
                "cannot tell which axes of the arguments are M",
                hint="give example arguments with a few rows, or leave m out",
            )
        self._factors = max(whole, key=len)
        self._values = arguments

    def _parts(self, axis: nodes.IterDomain) -> set[nodes.IterDomain]:
        """The class of an axis, and of all that it is split into or merged from."""
        class_of = self._graph.class_of
        parts = {class_of(axis)}
        for _ in self._graph.transforms:
            for whole, outer, inner in map(axes_of, self._graph.transforms):
                if class_of(whole) in parts:
                    parts |= {class_of(outer), class_of(inner)}
        return parts

    def factorings(self, size: int) -> Iterator[tuple[int, ...]]:
        """Extents for the factors of an M of `size`: all but one are as given, or are 1."""
        given = [axis.extent for axis in self._factors]
        for position in range(len(given)):
            for others in (given, [1] * len(given)):
                before, after = others[:position], others[position + 1 :]
                extent, rest = divmod(size, math.prod(before + after))
                if not rest:
                    yield (*before, extent, *after)

    def resize(self, tree: Any, extents: Sequence[int], path: Path = ()) -> Any:
        """The arguments, with a spec of these extents for each tensor that has a part of M."""
        if (entries := children(tree)) is not None:
            return rebuild(
                tree, [self.resize(item, extents, (*path, key)) for key, item in entries]
            )
        spec = describe(tree)
        if spec is None or path not in self._values:
            return tree
        shape = list(spec.shape)
        for position, axis in enumerate(self._values[path].domain):
            parts = self._parts(axis)
            for factor, extent in zip(self._factors, extents, strict=True):
                if self._graph.class_of(factor) in parts:
                    shape[position] = shape[position] // factor.extent * extent
        return tree if tuple(shape) == spec.shape else _reshaped(spec, shape)


def _reshaped(spec: TensorSpec, shape: Sequence[int]) -> TensorSpec:
    """With the axes in the same order in memory, and the same padding below the resized ones."""
    strides = list(spec.strides)
    reach = None  # elements that the axes so far span, once one of them is resized
    for axis in sorted(range(len(shape)), key=lambda axis: (spec.strides[axis], -axis)):
        if strides[axis] and (reach is not None or shape[axis] != spec.shape[axis]):
            strides[axis] = reach or strides[axis]
            reach = strides[axis] * shape[axis]
    return element_spec(shape, spec.dtype, strides, spec.alignment)
