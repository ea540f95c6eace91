"""What a plan tells its reader beyond the list of kernels."""

from pathlib import PurePath

from cutlass_fuse.ir import nodes, program
from cutlass_fuse.ir.nodes import Expr


def name_of(expr: Expr) -> str:
    """What the user would call the operation."""
    match expr:
        case nodes.Pointwise(op):
            return op.name
        case nodes.ReductionOp(kind) | program.Fold(kind) | program.TileFold(kind):
            return "var" if kind == "deviation" else kind
    return type(expr).__name__.removesuffix("Op").lower()


class Notes:
    """Remarks on expressions, each kept once, in order."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}

    def add(self, expr: Expr, text: str) -> None:
        where = expr.location
        prefix = "" if where is None else f"{PurePath(where.filename).name}:{where.line}: "
        self.lines[prefix + text] = None
