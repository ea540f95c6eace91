"""Moves the row scale of a norm from before a product to after it.

Between two products, RMSNorm then needs no pass of its own: the first epilogue stores the unscaled
operand with partial sums of its squares, and the second applies the scale.
"""

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.id_model import IdMappingMode, IdModel
from cutlass_fuse.ir.nodes import MatmulOp, Val
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.views import RESHAPES, under_reshapes

_MOST_FACTORS = 4


def split_row_scale(
    matmul: MatmulOp, graph: Graph, cloner: IrCloner
) -> tuple[Val, ops.Op, Val] | None:
    """Clones of the left operand without its row scale, and of the scale, with its op.

    bf16 and f32 only: they have the range of the unrounded values, which f16 and fp8 lack.
    """
    operand = matmul.inputs[0]
    normed = under_reshapes(operand)
    if operand.dtype not in (DType.bf16, DType.f32) or not _only_multiplied(normed, graph):
        return None
    chain = [normed]
    while len(chain) <= _MOST_FACTORS:
        value, expr = chain[-1], chain[-1].definition
        if not isinstance(expr, nodes.Pointwise) or expr.op not in (ops.MUL, ops.DIV):
            return None
        sides = [expr.inputs, expr.inputs[::-1]] if expr.op is ops.MUL else [expr.inputs]
        sides = [(x, y) for x, y in sides if x.shape == value.shape and graph.products_behind(x)]
        for unscaled, scale in sides:
            if _is_a_root_of_a_sum(scale, graph) and _is_constant_along_k(scale, chain):
                return _rebuild(chain, unscaled, scale, operand, cloner)
        if not sides or len(graph.uses(sides[0][0])) > 1:
            return None
        chain.append(sides[0][0])
    return None


def _only_multiplied(value: Val, graph: Graph) -> bool:
    """Whether the value is nothing but a left operand, so that nothing needs it scaled."""
    return value not in graph.outputs and all(
        _only_multiplied(use.output, graph)
        if isinstance(use, RESHAPES)
        else isinstance(use, MatmulOp) and value not in use.inputs[1:]
        for use in graph.uses(value)
    )


def _is_a_root_of_a_sum(scale: Val, graph: Graph) -> bool:
    """As a norm's scale is. Values whose squares fit in f32 cannot overflow a product unscaled."""
    has_root = False
    value = scale
    while not isinstance(expr := value.definition, nodes.ReductionOp):
        derived = [operand for operand in value.operands if graph.products_behind(operand)]
        if not derived or isinstance(expr, MatmulOp):
            return False
        has_root |= isinstance(expr, nodes.Pointwise) and expr.op in (ops.SQRT, ops.RSQRT)
        value = derived[-1]
    return has_root and expr.kind == "sum"


def _is_constant_along_k(scale: Val, chain: list[Val]) -> bool:
    """Whether no axis of `scale` is the last axis of the operand."""
    local = IrCloner()
    for factor in (x for value in chain for x in value.operands if x not in chain):
        local.copies[factor] = local.builder.input(factor.dtype, factor.shape)
    k = local.clone(chain[0]).domain[-1]
    axes = IdModel(local.builder.fusion).maybe_build_graph(IdMappingMode.EXACT).disjoint_val_sets()
    return not any(axes.strict_are_mapped(axis, k) for axis in local.copies[scale].domain)


def _rebuild(
    chain: list[Val], unscaled: Val, scale: Val, operand: Val, cloner: IrCloner
) -> tuple[Val, ops.Op, Val]:
    builder = cloner.builder
    local = IrCloner(builder)
    local.copies = {x: cloner.clone(x) for value in chain for x in value.operands if x not in chain}
    local.copies[chain[-1]] = cloner.clone(unscaled)
    rows = builder.expand(cloner.clone(scale), (*chain[0].shape[:-1], 1))
    scaling = chain[-1].definition
    assert isinstance(scaling, nodes.Pointwise)
    return (
        builder.reshape(local.clone(chain[0]), operand.shape),
        scaling.op,
        builder.reshape(rows, (*operand.shape[:-1], 1)),
    )
