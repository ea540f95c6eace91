"""The kernels of a plan. Each is emitted and compiled when that is first asked for."""

import abc
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from cutlass_fuse import compiler
from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.gemm import gemm_source
from cutlass_fuse.emitters.sweep import SweepCode, emit_sweep_array
from cutlass_fuse.emitters.visitor import Visitor, emit_visitor
from cutlass_fuse.gemm.array import array_launch, table_bytes
from cutlass_fuse.gemm.candidates import candidates
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.cost import LAUNCH_SECONDS, estimate_seconds
from cutlass_fuse.gemm.params import gemm_launch, scratch_bytes
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.ir import nodes, program
from cutlass_fuse.launch import Buffer, Launch
from cutlass_fuse.planner.accesses import Accesses
from cutlass_fuse.planner.memory import workspace
from cutlass_fuse.planner.notes import name_of
from cutlass_fuse.planner.options import Options
from cutlass_fuse.planner.schedule import GemmStep, Step


class Kernel(abc.ABC):
    """One launch. It runs one step, or in `Array` mode the same step of several items."""

    def __init__(self, name: str, steps: Sequence[Step], target: Target) -> None:
        self.name = name
        self.target = target
        self.accesses = [Accesses(step) for step in steps]
        self.scratch: list[Buffer] = []  # workspace that only this launch uses
        self._binary: compiler.Binary | None = None
        self._launch: Launch | None = None

    @property
    @abc.abstractmethod
    def source(self) -> str:
        """The whole kernel, as CUDA C++."""

    @abc.abstractmethod
    def _build(self) -> compiler.Binary: ...

    @abc.abstractmethod
    def _describe_launch(self) -> Launch: ...

    @property
    def binary(self) -> compiler.Binary:
        # Python 3.11's cached_property has one lock for all instances, so one compile at a time.
        self._binary = self._binary or self._build()
        return self._binary

    @property
    def launch(self) -> Launch:
        self._launch = self._launch or self._describe_launch()
        return self._launch

    @property
    def ptx(self) -> str:
        return self.binary.ptx

    @property
    def cubin(self) -> bytes:
        return self.binary.cubin

    @property
    def resources(self) -> compiler.Resources:
        return self.binary.resources

    @property
    def bytes_moved(self) -> int:
        return sum(sum(each.read.values()) + sum(each.written.values()) for each in self.accesses)

    @property
    def estimated_seconds(self) -> float:
        """From the cost model. It is not a measurement."""
        return LAUNCH_SECONDS + self.bytes_moved / self.target.bandwidth

    @property
    def fused(self) -> list[str]:
        """The names of the ops that it computes."""
        names = []
        for loop in self.accesses[0].loops:
            for expr in loop.exprs:
                if isinstance(
                    expr,
                    nodes.Pointwise | nodes.CastOp | nodes.LoopOp | program.Fold | program.TileFold,
                ):
                    names.append(name_of(expr))
            names += [partial.kind for partial in loop.partials]
        return list(dict.fromkeys(names))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def compile_all(kernels: Sequence[Kernel]) -> None:
    """Builds them several at a time. One alone, the usual case, starts no thread."""
    if len(kernels) == 1:
        _ = kernels[0].binary
        return
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda kernel: kernel.binary, kernels))


class SweepKernel(Kernel):
    """A kernel without a product."""

    def __init__(self, sweeps: Sequence[program.Sweep], target: Target) -> None:
        super().__init__("pass", sweeps, target)
        self.sweeps = sweeps
        self.scratch = [sweep.counter for sweep in sweeps if sweep.counter is not None]
        if len(sweeps) > 1:
            self.scratch += [table for table, _ in self._code.launch.uploads]

    @cached_property
    def _code(self) -> SweepCode:
        (code,) = emit_sweep_array(self.sweeps, self.target)
        return code

    @property
    def source(self) -> str:
        return self._code.source

    def _build(self) -> compiler.Binary:
        return compiler.build_kernel(self.source, self.target.arch)

    def _describe_launch(self) -> Launch:
        return self._code.launch


class GemmKernel(Kernel):
    """A CUTLASS GEMM with a generated epilogue. In `Array` mode, `problem` is the first item's."""

    def __init__(
        self,
        steps: Sequence[GemmStep],
        target: Target,
        options: Options,
        visitors: Sequence[Visitor] = (),
    ) -> None:
        super().__init__("gemm", steps, target)
        self.steps = steps
        self._options = options
        self._visitors = visitors
        first = steps[0]
        self.product, self.problem, self.mode = first.product, first.product.size, first.mode
        self.config, self.template = first.config, first.template
        self.cost, self.fingerprint = first.cost, first.fingerprint
        if self.template.array:
            size = table_bytes(len(steps), len(self.visitor.operands.data))
        else:
            size = scratch_bytes(self.product, self.config, target)
        if size:
            self.scratch.append(workspace("gemm_scratch", DType.u8, size))

    @property
    def visitor(self) -> Visitor:
        """The generated epilogue."""
        self._visitors = self._visitors or [emit_visitor(self.steps[0].epilogue, self.template)]
        return self._visitors[0]

    @property
    def source(self) -> str:
        return gemm_source(self.template, self.visitor.source)

    @property
    def flops(self) -> int:
        products = (step.product for step in self.steps)
        return sum(
            2 * each.size.m * each.size.n * each.size.k * (1 if each.offsets else each.batch)
            for each in products
        )

    @property
    def estimated_seconds(self) -> float:
        each = (estimate_seconds(s.product, s.config, s.cost, self.target) for s in self.steps)
        return LAUNCH_SECONDS + sum(seconds - LAUNCH_SECONDS for seconds in each)

    def candidates(self) -> list[TileConfig]:
        """The legal configs, most promising first."""
        options = self._options
        legal = candidates(self.product, self.cost, self.target, options.mode, options.split_k)
        found = list(filter(self.steps[0].needs.allows, legal))
        return (
            sorted(found, key=lambda config: config != self.config) if not options.config else found
        )

    def _build(self) -> compiler.Binary:
        return compiler.build_gemm(self.template, self.visitor.source)

    def _describe_launch(self) -> Launch:
        template, layout, scratch = (
            self.template,
            self.binary.layout,
            next(iter(self.scratch), None),
        )
        if not template.array:
            operands = self.visitor.operands
            return gemm_launch(
                template, layout, self.product, self.config, self.target, operands, scratch
            )
        assert scratch is not None
        products = [step.product for step in self.steps]
        blocks = [visitor.operands for visitor in self._visitors]
        return array_launch(template, layout, products, self.config, self.target, blocks, scratch)
