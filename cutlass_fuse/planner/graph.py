"""Who uses each value, and which products it waits for."""

from cutlass_fuse.ir.nodes import Expr, Fusion, MatmulOp, Val, exprs_for


class Graph:
    """The part of a fusion that its non-empty outputs need. Sets of products are bit masks."""

    def __init__(self, fusion: Fusion) -> None:
        self.outputs = set(fusion.outputs)
        self.exprs = exprs_for(value for value in fusion.outputs if value.numel)
        self.products: list[MatmulOp] = []
        self.bit: dict[Val, int] = {}
        self._uses: dict[Val, list[Expr]] = {}
        self._products_behind: dict[Val, int] = {}
        for expr in self.exprs:
            behind = 0
            for value in dict.fromkeys(expr.inputs):
                self._uses.setdefault(value, []).append(expr)
                behind |= self.products_behind(value)
            if isinstance(expr, MatmulOp):
                self.bit[expr.output] = 1 << len(self.products)
                behind |= self.bit[expr.output]
                self.products.append(expr)
            self._products_behind.update(dict.fromkeys(expr.outputs, behind))

    def uses(self, value: Val) -> list[Expr]:
        return self._uses.get(value, [])

    def products_behind(self, value: Val) -> int:
        """The products that `value` depends on, or is."""
        return self._products_behind.get(value, 0)
