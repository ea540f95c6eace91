"""Cuts a program into steps: each product with its epilogue, and the passes between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.candidates import candidates, default_config
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.legality import check, refusal
from cutlass_fuse.gemm.problem import EpilogueCost, GemmUniversalMode, Product
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import GemmTemplate, template_for
from cutlass_fuse.gemm.tiling import slices
from cutlass_fuse.ir import program
from cutlass_fuse.ir.nodes import Fusion, Val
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


Step = GemmStep | program.Sweep


@dataclass
class ArrayContext:
    """What the items of an `Array` launch share. The first to plan a product sets its config."""

    count: int
    configs: dict[tuple[str, int], TileConfig]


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
        partitioner = Partitioner(graph, memory, operands, self.target, self.notes)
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
            epilogue = draft.finish(template)
            for refused, reason in region.refusals.values():
                if kept:
                    self.notes.add(refused, f"`{name_of(refused)}` is not fused: {reason}")
        return GemmStep(
            product, epilogue, config, template, self._mode(region, config), cost, fingerprint
        )

    def _choose(self, region: Region, cost: EpilogueCost, fingerprint: str) -> TileConfig:
        product, options, target = region.product, self.options, self.target
        if options.config is not None:
            check(options.config, product, target)
            return options.config
        config = options.tuned and options.tuned(fingerprint, product)
        if config and not refusal(config, product, target):
            return config
        if self.array is not None and product.in_array:
            key = (str(product.a.base.buffer.dtype), len(product.b))
            if key not in self.array.configs:
                together = replace(product, batch=self.array.count)
                chosen = default_config(together, cost, target, options.mode, options.split_k)
                self.array.configs[key] = chosen
            return self.array.configs[key]

        def fits_sections(config: TileConfig) -> bool:
            width = config.n // len(product.b)
            return config.swap or not any(start % width for start in region.starts)

        config = default_config(product, cost, target, options.mode, options.split_k)
        if fits_sections(config):
            return config
        others = candidates(product, cost, target, options.mode, options.split_k)
        return next(filter(fits_sections, others), config)

    def _mode(self, region: Region, config: TileConfig) -> GemmUniversalMode:
        if config.split == "parallel":
            return GemmUniversalMode.GemmSplitKParallel
        if region.product.in_array or region.product.offsets is not None:
            return GemmUniversalMode.Array
        is_batched = region.roots[0].ndim == 3 or region.product.batch > 1
        if is_batched or self.options.mode is GemmUniversalMode.Batched:
            return GemmUniversalMode.Batched
        return GemmUniversalMode.Gemm
