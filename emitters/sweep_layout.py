"""Cuts a pass into loops over a row, and chooses their vectors and the threads that share a row."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_fuse.emitters.expressions import Variables, dependencies, instructions, looked_up
from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.ir.index import Index, Variable
from cutlass_fuse.ir.nodes import Val, exprs_for
from cutlass_fuse.ir.program import Fold, Load, Pass, Store, Sweep
from cutlass_fuse.launch import Buffer
from cutlass_fuse.specs import MAX_ALIGNMENT

_THREADS = 256  # of a block, as a rule
_MOST_THREADS = 1024  # They have 64 registers each.
_SECTOR_BYTES = 32  # the least that memory moves
_LOAD_REGISTERS = 32  # what a thread may spend on loads in flight
_UNROLLED_INSTRUCTIONS = 1500  # Past this, arithmetic hides the loads with no unrolling.


class Access(NamedTuple):
    """A load or a store."""

    buffer: Buffer
    address: Index

    def step(self, variable: Variable) -> int:
        """How far the address mostly moves when the variable rises by one."""
        digits = self.address.terms
        return sum(scale for d, scale in digits if d.source is variable and d.divisor == 1)

    def run_step(self, variable: Variable, width: int) -> int | None:
        """The step within every aligned run of `width` positions; None if it is not even."""
        for digit, scale in self.address.terms:
            if digit.source is not variable:
                if variable in Index(((digit, scale),)).sources():
                    return None
            elif (digit.divisor if digit.divisor > 1 else digit.wraps * digit.extent) % width:
                return None
        return self.step(variable)

    def is_vector(self, variable: Variable, width: int) -> bool:
        """Whether each such run is one aligned access."""
        if self.run_step(variable, width) != 1:
            return False
        itemsize = self.buffer.dtype.itemsize
        needed = min(width * itemsize, MAX_ALIGNMENT)
        offsets = [self.address.constant]
        offsets += [s for d, s in self.address.terms if d.source is not variable or d.divisor > 1]
        return all(
            n % needed == 0 for n in [self.buffer.alignment, *(o * itemsize for o in offsets)]
        )


def store_inputs(stores: Iterable[Store]) -> list[Val]:
    """What must be computed for the stores."""
    return [value for store in stores for value in (*store.values, *looked_up(store.address))]


@dataclass
class Loop:
    """One walk along a row, which feeds `folds` or writes `stores`.

    `invariants` are what it needs that is the same for the whole row. A thread takes `width`
    adjacent positions in a step, and issues the `loads` of `steps` steps before it uses any.
    """

    variable: Variable
    folds: list[Fold]
    stores: list[Store]
    invariants: list[Val]
    loads: list[Load]
    accesses: list[Access]  # those whose address is known beforehand
    width: int
    steps: int

    @property
    def vectors(self) -> int:
        return ceil_div(self.variable.extent, self.width)


class Teams(NamedTuple):
    """The arguments of `Team` in sweep.cuh, and the blocks that they come to."""

    size: int
    spacing: int
    per_row: int
    blocks: int


def plan_loops(work: Pass) -> list[Loop]:
    """The loops in running order. Folds that need not wait for each other share one."""
    needs = dependencies(store_inputs(work.stores + work.row_stores))
    depths: dict[Val, int] = {}
    groups: dict[tuple[int, Variable], list[Fold]] = {}
    for value, variables in needs.items():
        depths[value] = max((depths[operand] for operand in value.operands), default=0)
        if isinstance(fold := value.definition, Fold):
            if variables - {work.row}:
                raise ValueError("a fold's result may depend on the row alone")
            depths[value] += 1
            groups.setdefault((depths[value], fold.variable), []).append(fold)
    loops = [
        _plan_loop(work.row, variable, folds, [], needs)
        for (_, variable), folds in sorted(groups.items(), key=lambda group: group[0][0])
    ]
    if work.stores:
        loops.append(_plan_loop(work.row, work.column, [], work.stores, needs))
    return loops


def _plan_loop(
    row: Variable,
    variable: Variable,
    folds: list[Fold],
    stores: list[Store],
    needs: dict[Val, Variables],
) -> Loop:
    results = [fold.inputs[0] for fold in folds] + store_inputs(stores)
    fixed = {value for value, variables in needs.items() if variable not in variables}
    body = exprs_for(results, fixed)
    used = [*results, *(value for expr in body for value in expr.inputs)]
    loads = [expr for expr in body if isinstance(expr, Load) and fixed.issuperset(expr.inputs)]
    read = [Access(load.buffer, load.address) for load in loads]
    written = [
        Access(s.buffer, s.address) for s in stores if fixed.issuperset(looked_up(s.address))
    ]

    def registers(width: int) -> int:
        whole = [a.is_vector(variable, width) for a in read]
        sizes = [a.buffer.dtype.itemsize for a in read]
        return sum(
            ceil_div(size * width, 4) if w else width for size, w in zip(sizes, whole, strict=True)
        )

    width = _widest_vector(read + written, row, variable)
    while width > 1 and registers(width) > 2 * _LOAD_REGISTERS:
        width //= 2
    steps, cost = 8 if width == 1 else 4, width * instructions(results, fixed)
    while steps > 1 and (
        steps * registers(width) > _LOAD_REGISTERS or steps * cost > _UNROLLED_INSTRUCTIONS
    ):
        steps //= 2
    invariants = [value for value in dict.fromkeys(used) if value in fixed]
    return Loop(variable, folds, stores, invariants, loads, read + written, width, steps)


def _widest_vector(accesses: list[Access], row: Variable, variable: Variable) -> int:
    """What every contiguous access allows, except those that all rows share and so are cached."""
    contiguous = [each for each in accesses if each.step(variable) == 1]
    contiguous = [each for each in contiguous if row in each.address.sources()] or contiguous
    if not contiguous:
        return 1
    largest = max(each.buffer.dtype.itemsize for each in contiguous)
    width = MAX_ALIGNMENT // largest
    while width > 1 and not all(each.is_vector(variable, width) for each in contiguous):
        width //= 2
    return width


def block_threads(sweep: Sweep) -> int:
    """A tail's one block waits a memory latency for each visit, so more threads shorten it.

    They are used only if no loop is short of registers.
    """
    if not sweep.tail:
        return _THREADS
    loops = [loop for work in sweep.passes + sweep.tail for loop in plan_loops(work)]
    is_light = all(loop.steps >= 4 and len(loop.folds) <= 4 for loop in loops)
    return _MOST_THREADS if is_light else _THREADS


def plan_teams(row: Variable, loops: list[Loop], threads: int, sm_count: int) -> Teams:
    """Puts neighbouring threads where memory is contiguous, and gives each one visit's work."""
    longest = max(loops, key=lambda loop: loop.vectors)
    has_folds = any(loop.folds for loop in loops)
    size = min(_power_above(ceil_div(longest.vectors, longest.steps)), threads)
    along = across = 0  # bytes of a row that lie closest along it, and across the rows
    for loop in loops:
        for access in loop.accesses:
            weight = loop.variable.extent * access.buffer.dtype.itemsize
            if 0 < access.step(row) < access.step(loop.variable):
                across += weight
            elif access.step(row):
                along += weight

    spacing = 1
    if across and not has_folds and longest.width > 1 and row.extent >= 16:
        # A transposition: just enough threads run along the row to fill a sector, the rest across.
        narrowest = min(access.buffer.dtype.itemsize for access in longest.accesses)
        size = min(size, max(_SECTOR_BYTES // (longest.width * narrowest), 2), 8)
    elif across and across >= along and row.extent >= 4:
        # Small teams merge quickly, but each SM needs a block. Eight rows fill a sector.
        block_rows = min(max(_power_below(row.extent // sm_count), 8), threads // 8)
        size = min(size, threads // min(block_rows, _power_above(row.extent)))
        spacing = threads // size
    elif longest.width > 1 or longest.vectors > longest.steps:
        size = max(size, min(_power_below(longest.vectors), 8))  # whole sectors

    # A fold needs its whole row in one block.
    per_row = 1 if has_folds else max(ceil_div(longest.vectors, size * longest.steps), 1)
    return Teams(size, spacing, per_row, ceil_div(row.extent * size, threads) * per_row)


def _power_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _power_below(count: int) -> int:
    return _power_above(count + 1) // 2
