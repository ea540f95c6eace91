"""Searches for the way to deal out a product that leaves the least to go through memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.ir.index import Role
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.memory import Memory, temporary_dtype
from cutlass_fuse.planner.notes import Notes
from cutlass_fuse.planner.operands import (
    Operands,
    batch_columns,
    batch_rows,
    pair_columns,
    pair_products,
)
from cutlass_fuse.planner.region import MOST_SECTIONS, Partition, Region
from cutlass_fuse.planner.tile_needs import TileNeeds

_MOST_TRIES = 12


@dataclass
class Partitioner:
    """`operands` holds the products that have yet to be planned, and `planned` is the rest."""

    graph: Graph
    memory: Memory
    operands: dict[Val, Operands]
    target: Target
    notes: Notes
    has_config: Callable[[Product, TileNeeds], bool]
    planned: int = 0

    def best_region(self, root: Val) -> tuple[Region, list[Val]]:
        """The region, and the values that it must store only because later kernels need them."""
        tried: list[tuple[tuple[int, int], Region, list[Val]]] = []
        obstacles = []
        queue = [Partition()]
        for partition in queue:
            product = self._product(root, partition)
            if isinstance(product, str):
                obstacles.append(product)
                continue
            region = Region(root, product, partition, self.graph, self.planned)
            if region.needs.is_demanding and not self.has_config(product, region.needs):
                continue
            kept = self._to_keep(region)
            # A refused op may read what is stored anyway, such as a saved value. That takes a pass.
            reread = [] if kept else list(region.refusals)
            tried.append(((_bytes(kept), _bytes(reread)), region, kept))
            if not (kept or reread) or len(tried) == _MOST_TRIES:
                break
            queue.extend(new for new in self._refinements(root, region) if new not in queue)
        _, region, kept = min(tried, key=lambda entry: entry[0])
        if kept and obstacles and root.definition is not None:
            self.notes.add(
                root.definition, f"a layout that would fuse more is ruled out: {obstacles[0]}"
            )
        return region, kept

    def _product(self, root: Val, partition: Partition) -> Product | str:
        plain, target = self.operands[root].product, self.target
        product: Product | str = plain
        if partition.partner is not None:
            product = pair_products(plain, self.operands[partition.partner].product, target)
        elif partition.distance:
            product = pair_columns(plain, partition.distance, target)
            if isinstance(product, str) and partition.distance == 1:
                product = plain  # Neighbours share a thread in an ordinary tile too.
        elif partition.batch_columns:
            product = batch_columns(plain, partition.batch_columns, target)
        if partition.batch_rows and isinstance(product, Product):
            product = batch_rows(product, partition.batch_rows, target)
        return product

    def _refinements(self, root: Val, region: Region) -> Iterator[Partition]:
        partition, wishes, product = region.partition, region.wishes, region.product
        proposals = [replace(partition, folds=partition.folds or wishes.folds)]
        if not partition.batch_columns:
            proposals.append(
                replace(partition, cuts=tuple(sorted({*partition.cuts, *wishes.cuts})))
            )
        if region.halves == 1 and not partition.batch_columns:
            proposals += [replace(partition, distance=distance) for distance in wishes.distances]
            proposals += [
                replace(partition, partner=other) for other in self._partners(root, region)
            ]
        if root.ndim == 2 and product.batch == 1 and not (product.offsets or product.in_array):
            for role, run in wishes.batch_runs:
                if role is Role.ROW:
                    proposals.append(replace(partition, batch_rows=run))
                elif region.halves == 1 and not partition.cuts:
                    proposals.append(replace(partition, batch_columns=run))
        for new in proposals:
            period = 2 * new.distance or 1
            edges = (*new.cuts, root.shape[-1])
            if len(edges) <= MOST_SECTIONS and not any(edge % period for edge in edges):
                yield new

    def _partners(self, root: Val, region: Region) -> list[Val]:
        """Products of the same left operand that an op refused here is waiting for."""
        graph = self.graph
        awaited = 0
        for expr, _ in region.refusals.values():
            awaited |= graph.products_behind(expr.output)
        return [
            other
            for other in (use.output for use in graph.uses(root.operands[0]))
            if other is not root
            and other in self.operands
            and other.shape == root.shape
            and graph.products_behind(other) & ~self.planned == graph.bit[other]
            and graph.bit[other] & awaited
        ]

    def _to_keep(self, region: Region) -> list[Val]:
        """What refused ops need, less what can be recomputed from the rest; or, if that is
        smaller, the product itself."""
        stored = {value for value in region.pieces if value in self.memory.pending}
        kept = []
        recomputable: set[Val] = set()
        for value in region.pieces:  # in running order
            sources = [source for source in value.operands if source in region.pieces]
            is_plain = value not in region.roots and value not in region.uses_folds
            if value in stored or (is_plain and recomputable.issuperset(sources)):
                recomputable.add(value)
            elif value in region.refusals:
                recomputable.add(value)
                kept.append(value)
        roots = [root for root in region.roots if root not in stored]
        return min(kept, roots, key=_bytes)


def _bytes(values: list[Val]) -> int:
    return sum(value.numel * temporary_dtype(value).itemsize for value in values)
