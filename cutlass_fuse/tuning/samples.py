"""Chooses as many elements of a result as NumPy can compute in about a second."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.nodes import Fusion, Shape, Val
from cutlass_fuse.ir.sampling import Grid, Positions, Sample, sample, shape_of
from cutlass_fuse.runtime.problem import Problem

# What the evaluator does in about a second, on one core.
_FLOPS = 2**35
_ELEMENTS = 2**27
_MOST_SECONDS = 4  # for the thinnest sample, past which there is none
_MOST_SAMPLED = 2**22
_FEWEST_TERMS = 8
# From dense to thin: one position in each run of so many, and the fewest that an axis keeps.
_DENSITIES = ((1, 1), (4, 32), (16, 32), (64, 32), (64, 4), (256, 4), (1024, 4), (2**31, 4))


class Choice(NamedTuple):
    grid: Grid
    sample: Sample


def _positions(extent: int, run: int, fewest: int) -> Positions | None:
    """Both ends, and one at random from each run between."""
    count = max(ceil_div(extent, run), fewest)
    if count >= extent:
        return None
    edges = np.arange(count + 1) * extent // count
    inner = np.random.default_rng(extent).integers(edges[:-1], edges[1:])
    return np.union1d(inner, [0, extent - 1])


def _grid(shape: Shape, run: int, fewest: int) -> Grid:
    return tuple(_positions(extent, run, fewest) for extent in shape)


def _seconds(fusion: Fusion) -> float:
    elements, flops = sum(value.numel for value in fusion.inputs), 0
    for expr in fusion.live_exprs():
        if not isinstance(expr, nodes.ViewOp):
            elements += expr.output.numel
        if isinstance(expr, nodes.MatmulOp):
            flops += 2 * expr.output.numel * expr.inputs[0].shape[-1]
    return elements / _ELEMENTS + flops / _FLOPS


def choose(value: Val, seconds: float = 1) -> Choice | None:
    """The densest sample that takes `seconds`, or little more than the thinnest one does."""

    def attempt(density: tuple[int, int]) -> Choice | None:
        grid = _grid(value.shape, *density)
        if math.prod(shape_of(grid, value.shape)) > _MOST_SAMPLED:
            return None
        return Choice(grid, sample(value, grid))

    def takes(choice: Choice, most: float) -> bool:
        return _seconds(choice.sample.fusion) <= most

    thinnest = attempt(_DENSITIES[-1])
    if thinnest is None or not takes(thinnest, _MOST_SECONDS):
        return None
    most = max(seconds, 1.5 * _seconds(thinnest.sample.fusion))
    return next(each for each in map(attempt, _DENSITIES) if each and takes(each, most))


def _shows_tiles(value: Val) -> bool:
    """Whether a sample of it would show a wrong tile. A few totals over many would not."""
    has_product = any(isinstance(expr, nodes.MatmulOp) for expr in nodes.exprs_for([value]))
    return not has_product or (value.numel >= _FEWEST_TERMS and choose(value) is not None)


def with_terms(problem: Problem) -> Problem | None:
    """A total such as a mean loss hides a wrong tile, and may need the whole product. This is the
    problem that also returns the terms of such totals, one for each row. None if there are none."""
    if problem.is_array:
        return None
    (fusion,), cloner = problem.fusions, IrCloner()
    opened = cloner.clone_fusion(fusion)
    totals = {value for value in fusion.outputs if not _shows_tiles(value)}
    for expr in reversed(fusion.live_exprs()):
        if totals.isdisjoint(expr.outputs):
            continue
        if isinstance(expr, nodes.ReductionOp):
            if _shows_tiles(expr.output):
                continue
            terms = cloner.copies[expr.inputs[0]]
            kept = max(expr.axes, key=terms.shape.__getitem__)
            if rest := [axis for axis in expr.axes if axis != kept]:
                terms = cloner.builder.reduce(expr.kind, terms, rest)
            if terms.numel <= _MOST_SAMPLED and _shows_tiles(terms):
                opened.outputs.append(cloner.builder.cast(terms, terms.dtype.compute))
                continue
        totals.update(expr.inputs)
    if len(opened.outputs) == len(fusion.outputs):
        return None
    return replace(problem, fusions=[opened], outputs=None)
