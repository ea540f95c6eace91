"""The fusion IR. It knows nothing of CUDA."""

from cutlass_fuse.ir import ops
from cutlass_fuse.ir.autodiff import Derivative
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.evaluator import evaluate
from cutlass_fuse.ir.id_model import IdMappingMode, IdModel, axis_pairs
from cutlass_fuse.ir.nodes import (
    BroadcastOp,
    CastOp,
    CatOp,
    Constant,
    ExpandOp,
    Expr,
    Fusion,
    GatherOp,
    IotaOp,
    IterDomain,
    LoopOp,
    MatmulOp,
    Merge,
    PermuteOp,
    Pointwise,
    ReductionOp,
    ReshapeOp,
    SliceOp,
    Split,
    SqueezeOp,
    Val,
    ViewOp,
)
from cutlass_fuse.ir.op import Op
from cutlass_fuse.ir.printer import format_fusion
from cutlass_fuse.ir.simplify import SimplifyingIrBuilder, Swizzle
from cutlass_fuse.ir.val_graph import DisjointSets, ValGraph

__all__ = [
    "BroadcastOp",
    "CastOp",
    "CatOp",
    "Constant",
    "Derivative",
    "DisjointSets",
    "ExpandOp",
    "Expr",
    "Fusion",
    "GatherOp",
    "IdMappingMode",
    "IdModel",
    "IotaOp",
    "IrBuilder",
    "IrCloner",
    "IterDomain",
    "LoopOp",
    "MatmulOp",
    "Merge",
    "Op",
    "PermuteOp",
    "Pointwise",
    "ReductionOp",
    "ReshapeOp",
    "SimplifyingIrBuilder",
    "SliceOp",
    "Split",
    "SqueezeOp",
    "Swizzle",
    "Val",
    "ValGraph",
    "ViewOp",
    "axis_pairs",
    "evaluate",
    "format_fusion",
    "ops",
]
