"""Fusions as text, for people to read."""

import dataclasses

from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.nodes import Expr, Fusion, Val

_NOT_SHOWN = {"inputs", "outputs", "location", "root", "transforms", "body", "op"}


def format_fusion(fusion: Fusion) -> str:
    """One line for each expression that the outputs need, or for all while there are no outputs."""
    lines = [f"input {_declare(value)}{_comment(value)}" for value in fusion.inputs]
    for expr in fusion.live_exprs() if fusion.outputs else fusion.exprs:
        results = ", ".join(map(_declare, expr.outputs))
        lines.append(f"{results} = {format_expr(expr)}{_comment(expr.output)}")
        if isinstance(expr, nodes.ReshapeOp):
            lines += [f"  {transform}" for transform in expr.transforms]
        elif isinstance(expr, nodes.LoopOp):
            lines += [f"  {line}" for line in format_fusion(expr.body).splitlines()]
    if fusion.outputs:
        lines.append("return " + ", ".join(map(repr, fusion.outputs)))
    return "\n".join(["Fusion {", *(f"  {line}" for line in lines), "}"])


def format_expr(expr: Expr) -> str:
    """Such as `add(T1, T2)` or `PermuteOp(T0, order=(1, 0))`. Defaults are left out."""
    if isinstance(expr, nodes.Constant):
        return expr.text + (" (varies)" if expr.varies else "")
    name = expr.op.name if isinstance(expr, nodes.Pointwise) else type(expr).__name__
    settings = [
        f"{field.name}={getattr(expr, field.name)!r}"
        for field in dataclasses.fields(expr)
        if field.name not in _NOT_SHOWN and getattr(expr, field.name) != field.default
    ]
    return f"{name}({', '.join([*map(repr, expr.inputs), *settings])})"


def _declare(value: Val) -> str:
    return f"{value}: {value.dtype}{list(value.domain) if value.shape else ''}"


def _comment(value: Val) -> str:
    return f"  # {value.label}" if value.label else ""
