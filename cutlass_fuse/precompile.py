"""Builds the kernels for a range of M, planning only as many M as it takes to find them all."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import groupby, islice
from typing import Any

from cutlass_fuse.binding import Bound
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import Argument
from cutlass_fuse.frontend.binding import Path
from cutlass_fuse.frontend.trees import children, rebuild
from cutlass_fuse.ir import IdMappingMode, IdModel, nodes
from cutlass_fuse.ir.val_graph import axes_of
from cutlass_fuse.planner import Kernel
from cutlass_fuse.runtime import Problem
from cutlass_fuse.runtime.library import describe, element_spec
from cutlass_fuse.runtime.placement import device_for, target_of
from cutlass_fuse.runtime.upload import LARGE, SMALL, upload_binary
from cutlass_fuse.specs import TensorSpec

MAX_SIZES = 1 << 20
_VECTOR = 16  # elements in the widest access, so higher powers of two in M change no code
_TILE_STEP = 64  # rows; past the narrow tiles, a count of tiles changes only at its multiples


def precompile(
    given: Bound,
    out: Sequence[Any] | None,
    rebind: Callable[[Callable[[Any], Any]], Bound],
    m: Iterable[int] | None,
    arch: str | None,
) -> int:
    """`rebind` binds the call again, with its arguments passed through a function."""
    device, target = device_for(given.operands, arch), target_of(arch, given.operands)
    problem = given.runner.problem(given.operands, device, out)
    kernels: dict[str, Kernel] = {}

    def sources(problem: Problem) -> list[str]:
        found = {kernel.source: kernel for kernel in problem.plan(target).kernels}
        kernels.update(found)
        return list(found)

    def sources_at(rows: _Rows, shaping: Sequence[int | None], size: int) -> list[str]:
        extents = [size if extent is None else extent for extent in shaping]
        bound = rebind(partial(rows.resize, extents=extents))
        layouts = zip(problem.outputs or (), bound.trace.fusion.outputs, strict=False)
        outputs = [_reshaped(spec, value.shape) for spec, value in layouts]
        return sources(bound.runner.problem(bound.operands, device, outputs or None))

    if m is None:
        sources(problem)
    else:
        sizes, rows = _sizes(m), _Rows(given)
        extents = {extent for value in given.trace.fusion.vals for extent in value.shape}
        for shaping in rows.shapings():
            fixed = math.prod(filter(None, shaping))
            code = cache(partial(sources_at, rows, shaping))
            _survey([size // fixed for size in sizes if size % fixed == 0], code)
            for size in _coincidences(sizes, extents):
                if size % fixed == 0:
                    code(size // fixed)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda kernel: kernel.binary, kernels.values()))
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


def _coincidences(sizes: list[int], extents: set[int]) -> list[int]:
    """The sizes at which two passes may cover as many rows, and so become one."""
    long = [extent for extent in extents if extent >= _TILE_STEP]
    return [size for size in sizes if any(size % n == 0 or n % size == 0 for n in long)]


def _survey(sizes: list[int], code: Callable[[int], object]) -> None:
    """Call `code`, which caches, until every value it takes over `sizes` (ascending) is seen.

    Among sizes of like divisibility, code changes at thresholds, which bisection finds. The tile
    config can come and go with each count of tiles, so the first class is cut at every step; that
    shows where the other classes need cutting.
    """

    def bisect(run: list[int]) -> None:
        if code(run[0]) != code(run[-1]) and len(run) > 2:
            bisect(run[: len(run) // 2 + 1])
            bisect(run[len(run) // 2 :])

    def step_of(size: int) -> int:
        return (size - 1) // _TILE_STEP if size > _TILE_STEP else -size.bit_length()

    classes: dict[int, list[int]] = {}
    for size in sizes:
        classes.setdefault(math.gcd(size, _VECTOR), []).append(size)
    # Steps share a number if the first class gives one and the same code all through them.
    stretch_of: dict[int, Hashable] = {}
    for members in sorted(classes.values(), key=len, reverse=True):
        is_first = not stretch_of
        runs = groupby(members, lambda size: stretch_of.get(step_of(size), (step_of(size),)))
        previous: object = None
        stretch = 0
        for run in [list(each) for _, each in runs]:
            bisect(run)
            if is_first:
                is_steady = code(run[0]) == code(run[-1])
                stretch += not is_steady or code(run[0]) != previous
                stretch_of[step_of(run[0])] = stretch
                previous = code(run[0]) if is_steady else None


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

    def shapings(self) -> list[tuple[int | None, ...]]:
        """Extents for the factors of M. One, None, varies; the others are as given, or all 1."""
        given = [axis.extent for axis in self._factors]
        found = [
            (*others[:position], None, *others[position + 1 :])
            for position in range(len(given))
            for others in (given, [1] * len(given))
        ]
        return list(dict.fromkeys(found))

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
