"""Cuts a program into steps: each product with its epilogue, and the passes between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.candidates import candidates, default_config
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.legality import check, refusal
from cutlass_fuse.gemm.problem import EpilogueCost, GemmUniversalMode, Product
from cutlass_fuse.gemm.scheduler import loses_slices, serial_slices
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import GemmTemplate, template_for
from cutlass_fuse.gemm.tiling import slices
from cutlass_fuse.ir import program
from cutlass_fuse.ir.nodes import Expr, Fusion, Val
from cutlass_fuse.planner.epilogue import Draft, raw_slices
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.memory import Memory
from cutlass_fuse.planner.notes import Notes, name_of
from cutlass_fuse.planner.operands import locate
from cutlass_fuse.planner.options import Options
from cutlass_fuse.planner.partition import Partitioner
from cutlass_fuse.planner.passes import Passes
from cutlass_fuse.planner.region import Region
from cutlass_fuse.planner.rewrites import prepare
from cutlass_fuse.planner.tile_needs import TileNeeds
from cutlass_fuse.specs import TensorSpec


@dataclass(frozen=True)
class GemmStep:
    """A product with its epilogue, and how it is to run."""

    product: Product
    epilogue: program.Epilogue
    config: TileConfig
    template: GemmTemplate
    mode: GemmUniversalMode
    cost: EpilogueCost
    fingerprint: str
    needs: TileNeeds


Step = GemmStep | program.Sweep


@dataclass
class ArrayContext:
    """What the items of an `Array` launch share. The first to plan a product sets its config."""

    count: int
    configs: dict[tuple[DType, TileNeeds], TileConfig]


@dataclass
class Scheduler:
    """Plans one fusion. `first_slots` are those of its first input and its first output."""

    target: Target
    options: Options
    notes: Notes
    array: ArrayContext | None = None

    def schedule(
        self,
        fusion: Fusion,
        inputs: Sequence[TensorSpec | None],
        outputs: Sequence[TensorSpec],
        first_slots: tuple[int, int] = (0, 0),
    ) -> list[Step]:
        builder = prepare(fusion, self.target, self.notes)
        graph = Graph(builder.fusion)
        memory = Memory(builder, inputs, outputs, first_slots)
        passes = Passes(memory)
        # Every operand gets its place first, so that the epilogue that computes one can write it.
        operands = {
            expr.output: locate(expr, memory, self.target, self.notes, self.array is not None)
            for expr in graph.products
        }
        partitioner = Partitioner(
            graph, memory, operands, self.target, self.notes, self._has_config
        )
        steps: list[Step] = []
        for expr in graph.products:
            if expr.output not in operands:
                continue  # It ran as the partner of an earlier one.
            region, kept = partitioner.best_region(expr.output)
            sources = [value for root in region.roots for value in operands.pop(root).sources]
            if any(value in memory.pending for value in sources):
                # Outputs that are ready go along, since they often share loads with an operand.
                unplanned = ~partitioner.planned
                ready = [
                    v for v in builder.fusion.outputs if not graph.products_behind(v) & unplanned
                ]
                passes.write(sources + ready)
            try:
                step = self._gemm(region, kept, memory, passes)
            except FusionError as error:
                error.location = error.location or expr.location
                raise
            self._note_fewer_slices(expr, step)
            steps += [*passes.take_sweeps(), step]
            partitioner.planned |= sum(graph.bit[root] for root in region.roots)
        passes.write(list(memory.pending))
        return steps + passes.take_sweeps()

    def _gemm(self, region: Region, kept: list[Val], memory: Memory, passes: Passes) -> GemmStep:
        for value in kept:
            memory.keep(value)
        written = [value for value in region.pieces if value in memory.pending]
        while (draft := Draft(region, memory, written)).missing:
            passes.write(draft.missing)
        product = region.product
        cost, fingerprint = draft.summarize()
        config = self._choose(region, cost, fingerprint)
        template = template_for(product, config, self.target)
        if config.split == "parallel":
            for value in kept:
                del memory.pending[value]
            epilogue = raw_slices(region, memory, slices(product, config))
        else:
            epilogue = draft.finish(config)
            for refused, reason in region.refusals.values():
                if kept:
                    self.notes.add(refused, f"`{name_of(refused)}` is not fused: {reason}")
        return GemmStep(
            product,
            epilogue,
            config,
            template,
            self._mode(region, config),
            cost,
            fingerprint,
            region.needs,
        )

    def _note_fewer_slices(self, expr: Expr, step: GemmStep) -> None:
        product, config = step.product, step.config
        if loses_slices(product, config, self.target):
            count = serial_slices(product, config, self.target)
            text = f"the serial split uses {count} of the {config.split_k} slices of {config}"
            self.notes.add(expr, f"{text}, since they must all run at once")

    def _has_config(self, product: Product, needs: TileNeeds) -> bool:
        """Decode keeps its swapped tiles: what they cannot fuse is small."""
        options = self.options
        if options.config is not None:
            return needs.allows(options.config)
        found = candidates(product, EpilogueCost(), self.target, options.mode, options.split_k)
        return not found[0].swap and any(map(needs.allows, found))

    def _choose(self, region: Region, cost: EpilogueCost, fingerprint: str) -> TileConfig:
        product, needs, options, target = region.product, region.needs, self.options, self.target
        if options.config is not None:
            check(options.config, product, target)
            return options.config
        config = options.tuned(fingerprint, product) if options.tuned else None
        if config is not None and needs.allows(config) and not refusal(config, product, target):
            return config
        if self.array is None or not product.in_array:
            return self._untuned(product, needs, cost)
        key = product.a.base.buffer.dtype, needs
        if key not in self.array.configs:
            together = replace(product, batch=self.array.count)
            self.array.configs[key] = self._untuned(together, needs, cost)
        return self.array.configs[key]

    def _untuned(self, product: Product, needs: TileNeeds, cost: EpilogueCost) -> TileConfig:
        problem = product, cost, self.target, self.options.mode, self.options.split_k
        config = default_config(*problem)
        if needs.suits(config):
            return config
        allowed = list(filter(needs.allows, candidates(*problem)))
        return next(filter(needs.suits, allowed), allowed[0])

    def _mode(self, region: Region, config: TileConfig) -> GemmUniversalMode:
        if config.split == "parallel":
            return GemmUniversalMode.GemmSplitKParallel
        if region.product.in_array or region.product.offsets is not None:
            return GemmUniversalMode.Array
        is_batched = region.roots[0].ndim == 3 or region.product.batch > 1
        if is_batched or self.options.mode is GemmUniversalMode.Batched:
            return GemmUniversalMode.Batched
        return GemmUniversalMode.Gemm
