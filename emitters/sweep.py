"""Kernels without a product: pointwise passes, copies, whole-row reductions, and finishing."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import Code
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.emitters.sweep_layout import block_threads
from cutlass_fuse.emitters.sweep_pass import write_pass
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.ir.program import Pass, Sweep
from cutlass_fuse.launch import Block, Buffer, Launch, Pointer

ENTRY = "cutfuse_sweep"

_MAX_ITEMS = 65535  # a grid's limit along y


@dataclass(frozen=True)
class SweepCode:
    """The source holds no size: those are in the launch."""

    source: str
    launch: Launch


@dataclass(frozen=True)
class _Body:
    """C++ that defines `Operands` and `run_sweep(p)`, and what to run it with."""

    source: str
    operands: Block
    blocks: int
    threads: int
    counters: tuple[Buffer, ...]


def emit_sweep(sweep: Sweep, target: Target) -> SweepCode:
    body = _emit_body(sweep, target)
    source = body.source + _entry(body, "const __grid_constant__ Operands p", "run_sweep(p);")
    return SweepCode(source, _launch([body], body.operands, target))


def emit_sweep_array(sweeps: Sequence[Sweep], target: Target) -> list[SweepCode]:
    """Runs independent sweeps, in one launch for all those that have the same source.

    Such a launch reads its items' operands from a table. That is a new workspace buffer, the one in
    `launch.uploads`, whose slot the caller must settle.
    """
    alike: dict[str, list[tuple[Sweep, _Body]]] = {}
    for sweep in sweeps:
        body = _emit_body(sweep, target)
        alike.setdefault(body.source, []).append((sweep, body))
    return [
        _emit_items([body for _, body in items[start : start + _MAX_ITEMS]], target)
        if len(items) > 1
        else emit_sweep(items[0][0], target)
        for items in alike.values()
        for start in range(0, len(items), _MAX_ITEMS)
    ]


def _emit_items(bodies: list[_Body], target: Target) -> SweepCode:
    size = len(bodies[0].operands.data)
    contents = Block(
        b"".join(body.operands.data for body in bodies),
        tuple(
            (item * size + offset, patch)
            for item, body in enumerate(bodies)
            for offset, patch in body.operands.patches
        ),
    )
    table = Buffer("item_operands", DType.u8, "workspace", 0, 16, len(contents.data))
    # A copy, which the compiler knows that no store changes.
    entry = _entry(bodies[0], "Operands const* items", "run_sweep(Operands(items[blockIdx.y]));")
    parameter = Block(bytes(8), ((0, Pointer(table)),))
    return SweepCode(
        bodies[0].source + entry, _launch(bodies, parameter, target, (table, contents))
    )


def _entry(body: _Body, parameter: str, statement: str) -> str:
    code = Code()
    code.line()
    with code.block(
        f'extern "C" __global__ __launch_bounds__({body.threads}) void {ENTRY}({parameter})'
    ):
        code.line("cutfuse::await_earlier_kernels();")
        code.line(statement)
    return str(code)


def _launch(
    bodies: list[_Body], parameter: Block, target: Target, *uploads: tuple[Buffer, Block]
) -> Launch:
    return Launch(
        grid=(max(body.blocks for body in bodies), len(bodies), 1),
        threads=bodies[0].threads,
        cluster=(1, 1, 1),
        shared_bytes=0,
        parameters=(parameter,),
        dependent=target.capability >= 90,
        zeroed=tuple(counter for body in bodies for counter in body.counters),
        uploads=uploads,
    )


def _emit_body(sweep: Sweep, target: Target) -> _Body:
    code, operands = Code(), Operands()
    threads = block_threads(sweep)

    def function(work: Pass, sm_count: int) -> tuple[str, int]:
        name = code.name("pass")
        code.line()
        with code.block(f"CUTFUSE_INLINE void {name}(Operands const& p, unsigned block)"):
            return name, write_pass(code, operands, work, threads, sm_count)

    passes = [function(work, target.sm_count) for work in sweep.passes]
    tail = [function(work, sm_count=1) for work in sweep.tail]
    blocks = max(sum(count for _, count in passes), 1)
    code.line()
    with code.block("CUTFUSE_INLINE void run_sweep(Operands const& p)"):
        total = operands.number("blocks", blocks)
        code.line(f"if (blockIdx.x >= {total}) return;")
        code.line("unsigned block = blockIdx.x;")
        for name, count in passes:
            limit = operands.number(f"{name}_blocks", count)
            code.line(f"if (block < {limit}) {name}(p, block);")
            if name != passes[-1][0]:
                code.line(f"block -= {limit};  // Where that has run, this wraps past every limit.")
        counters: tuple[Buffer, ...] = ()
        if tail:
            if sweep.counter is None:
                raise ValueError("a sweep with a tail needs a counter")
            counters = (sweep.counter,)
            counter = operands.pointer(sweep.counter, writes=True)
            code.line(f"if (!cutfuse::is_last_block({counter}, {total})) return;")
        for name, count in tail:
            limit = operands.number(f"{name}_blocks", count)
            code.line("#pragma unroll 1")
            code.line(f"for (block = 0; block < {limit}; ++block) {name}(p, block);")
            if name != tail[-1][0]:
                code.line("__syncthreads();")
    struct, block = operands.finish()
    source = f'#include "math.cuh"\n#include "sweep.cuh"\n\n{struct}{code}'
    return _Body(source, block, blocks, threads, counters)
