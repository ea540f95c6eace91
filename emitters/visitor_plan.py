"""Decides where a visitor computes each value, and shares out its shared memory.

A group of 128 threads takes its blocks of 64 rows in turn. It crosses each in *steps*, which are
what TMA moves and what barriers separate, and a step in *chunks*, which are what it loads, computes
and stores at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cutlass_fuse.emitters.expressions import instructions
from cutlass_fuse.emitters.visitor_access import BLOCK_ROWS, Access
from cutlass_fuse.emitters.visitor_values import LEAST_COLUMNS, SectionPlan
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.template import GemmTemplate
from cutlass_fuse.gemm.tiling import round_up
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.ir.program import Epilogue, Load

_STEPS = (64, 32, 16, LEAST_COLUMNS)
_MOST_LOAD_STAGES = 8
_MOST_STORE_STAGES = 4

# The producer warp has 24 registers. It takes the vectors whose formulas are no longer than this.
_PRODUCER_INSTRUCTIONS = 10
_PRODUCER_LOADS = 4
# A column's formula this short is repeated by every thread, which beats reading its result.
_TRIVIAL_INSTRUCTIONS = 2
# Past this many instructions in a thread, unrolling costs more compile time and instruction cache
# than the two instructions for each element that a real loop adds.
_UNROLLED_INSTRUCTIONS = 5000
# What the accumulators and a chunk's inputs may take together; the rest is for addresses and sums.
_REGISTERS = 216


@dataclass
class Area:
    """Shared memory for `copies` of something: a ring's slots, or one for each group."""

    bytes: int = 0
    copies: int = 1
    offset: int = 0

    @property
    def total(self) -> int:
        return self.bytes * self.copies


@dataclass
class VisitorPlan:
    template: GemmTemplate
    sections: list[SectionPlan]
    step: int = _STEPS[-1]
    outbox: Area = field(default_factory=Area)  # a step's stores, for each group and stage
    tiles: Area = field(default_factory=Area)  # a step's loads for all groups, for each stage
    vectors: Area = field(default_factory=Area)  # what the producer fetches, for each stage
    filled: Area = field(default_factory=Area)  # the columns that a group fills, for each group
    scratch: Area = field(default_factory=Area)  # a step's reducers, twice for each group

    @property
    def blocks(self) -> int:
        return self.template.tile_rows // (BLOCK_ROWS * self.template.groups)

    @property
    def steps(self) -> int:
        """Steps in a block."""
        return self.template.tile_columns // self.step

    @property
    def turns(self) -> int:
        """Steps in a tile."""
        return self.blocks * self.steps

    @property
    def store_stages(self) -> int:
        return self.outbox.copies // self.template.groups

    @property
    def areas(self) -> list[Area]:
        """In the order of their addresses. Boxes come first, as they need the most alignment."""
        return [self.outbox, self.tiles, self.vectors, self.filled, self.scratch]

    @property
    def free_bytes(self) -> int:
        return self.template.visitor_shared_bytes - sum(area.total for area in self.areas)


def plan_visitor(epilogue: Epilogue, template: GemmTemplate) -> VisitorPlan:
    sections = [SectionPlan(epilogue, section, template) for section in epilogue.sections]
    plan = VisitorPlan(template, sections)
    _place_vectors(plan)
    _choose_step(plan)
    _deepen_rings(plan)
    offset = 0
    for area in plan.areas:
        area.offset = offset
        offset += area.total
    for section in sections:
        _choose_chunk(plan, section)
    return plan


def _place_vectors(plan: VisitorPlan) -> None:
    """Moves row and column values into shared memory, as far as a quarter of it goes."""
    template = plan.template
    # Pingpong's epilogues follow each other with no mainloop between them to hide a fetch.
    plan.vectors.copies = 2 if template.schedule == "pingpong" else 1
    plan.filled.copies = template.groups

    def place(value: Val, length: int, area: Area, offsets: dict[Val, int]) -> bool:
        size = round_up(length, 32) * value.dtype.compute.itemsize
        used = plan.vectors.total + plan.filled.total + size * area.copies
        if used > template.visitor_shared_bytes // 4:
            return False
        offsets[value] = area.bytes
        area.bytes += size
        return True

    def stage(section: SectionPlan, value: Val, along_columns: bool) -> bool:
        loads, cost = efforts[value]
        if not loads and (cost <= _TRIVIAL_INSTRUCTIONS or not along_columns):
            return False
        fetches = template.has_tma and cost <= _PRODUCER_INSTRUCTIONS and loads <= _PRODUCER_LOADS
        if not along_columns:
            return fetches and place(value, template.tile_rows, plan.vectors, section.fetched_rows)
        if fetches:
            return place(value, template.tile_columns, plan.vectors, section.fetched_columns)
        return place(value, template.tile_columns, plan.filled, section.filled_columns)

    for section in plan.sections:
        efforts = _efforts(section)
        section.columns = [value for value in section.columns if not stage(section, value, True)]
        section.rows = [value for value in section.rows if not stage(section, value, False)]
        section.scalars = [value for value in section.scalars if not stage(section, value, False)]


def _efforts(section: SectionPlan) -> dict[Val, tuple[float, float]]:
    """The loads and instructions behind each value that is not computed for every element.

    What a formula uses twice counts twice, which keeps this to one pass.
    """
    efforts: dict[Val, tuple[float, float]] = {}
    for value, variables in section.variables.items():
        if not (section.row in variables and section.column in variables):
            before = [efforts[operand] for operand in set(value.operands)]
            own = (isinstance(value.definition, Load), instructions([value], value.operands))
            loads, cost = map(sum, zip(own, *before, strict=True))
            efforts[value] = (float(loads), cost)
    return efforts


def _choose_step(plan: VisitorPlan) -> None:
    """Takes the step that lets TMA move the most, and among those the widest."""
    widths = [plan.template.tile_columns]
    widths += [
        cells.columns
        for section in plan.sections
        for cells in section.cells
        if cells.rows > 1 and cells.columns > 1
    ]
    accesses = sum(len(section.accesses) for section in plan.sections)
    best: tuple[int, int] | None = None
    for step in _STEPS:
        if any(width % step for width in widths) or not _place_scratch(plan, step):
            continue
        boxed = _place_boxes(plan)
        if boxed == accesses or not plan.template.has_tma:
            return
        best = max(best or (boxed, step), (boxed, step))
    if best is None:
        raise FusionError(
            "this function has too many reductions across rows for one GEMM's shared memory",
            hint="split it into two functions",
        )
    _place_scratch(plan, best[1])
    _place_boxes(plan)


def _place_scratch(plan: VisitorPlan, step: int) -> bool:
    """Starts over with this step, and says whether the reductions' scratch fits."""
    plan.step = step
    plan.outbox = Area(copies=2 * plan.template.groups)
    plan.tiles = Area(copies=2)
    plan.scratch = Area(copies=2 * plan.template.groups)
    for section in plan.sections:
        size = 0
        for cells in section.cells:
            cells.scratch_offset = size
            size += cells.scratch_bytes(step)
        plan.scratch.bytes = max(plan.scratch.bytes, size)
    return plan.free_bytes >= 0


def _place_boxes(plan: VisitorPlan) -> int:
    """Gives boxes to as many accesses as allow it and fit, loads first. Returns how many."""
    template = plan.template
    # An Array launch would have to encode, upload and fence tensor maps for each of its items.
    has_maps = template.has_tma and not template.array
    row_multiple = 1 if template.grouped else BLOCK_ROWS  # A group starts at any row.

    def place(accesses: list[Access], allowed: bool, area: Area, groups: int) -> int:
        size = count = 0
        for access in accesses:
            end = size + access.box_bytes(plan.step)
            growth = max(0, end * groups - area.bytes)
            fits = allowed and growth * area.copies <= plan.free_bytes
            # A decode tile is too small to repay the host's work on a tensor map.
            fits &= not (access.is_transposed and template.tile_columns < BLOCK_ROWS)
            access.box_offset = size if fits and access.fits_box(plan.step, row_multiple) else None
            if access.box_offset is not None:
                size, count = end, count + 1
                area.bytes += growth
        return count

    boxed = 0
    tile = template.tile_rows if template.swap else template.tile_columns
    taken: list[range] = []
    for section in plan.sections:
        # A tile goes round the ring of loads once, so at most one of its sections may use it.
        start = section.section.start
        end = start + section.section.column.extent
        alone = start % tile == 0 and all(end <= span.start or span.stop <= start for span in taken)
        count = place([*section.loads.values()], has_maps and alone, plan.tiles, template.groups)
        taken += [range(start, end)] * (count > 0)
        boxed += count
    for section in plan.sections:
        # TMA clips a store at the tensor's far end only: not at a group's, and not before column 0.
        aligned = section.row_start % BLOCK_ROWS == 0 and section.column_start % plan.step == 0
        allowed = has_maps and aligned and not template.grouped
        boxed += place([access for _, access in section.stores], allowed, plan.outbox, 1)
    return boxed


def _deepen_rings(plan: VisitorPlan) -> None:
    """Spends the memory that is left on more stages, the most useful first."""
    if plan.tiles.bytes:
        most = min(2 + plan.free_bytes // plan.tiles.bytes, _MOST_LOAD_STAGES, max(2, plan.turns))
        # With a number that divides the turns, each turn's slot is known when compiling.
        even = [count for count in (8, 4) if count <= most and plan.turns % count == 0]
        plan.tiles.copies = even[0] if even else most
    if plan.vectors.bytes <= plan.free_bytes:
        plan.vectors.copies = 2
    if plan.outbox.bytes:
        groups = plan.template.groups
        most = min(2 + plan.free_bytes // (plan.outbox.bytes * groups), _MOST_STORE_STAGES)
        plan.outbox.copies = groups * min(most, max(2, plan.turns))


def _registers(section: SectionPlan, template: GemmTemplate) -> tuple[float, float]:
    """Roughly what a thread holds throughout, and for each column of a chunk.

    A thread has a quarter of the columns, in two rows.
    """

    def words(values: Iterable[Val]) -> int:
        return sum(max(1, value.dtype.compute.itemsize // 4) for value in values)

    direct = [access for access in section.accesses if access.box_offset is None]
    fixed = template.accumulator_count + 4 * len(direct)  # with each row's address
    fixed += 2 * words([*section.rows, *section.fetched_rows])
    per_column = words([*section.columns, *section.fetched_columns, *section.filled_columns]) / 4
    for access in section.loads.values():
        is_loose = access in direct and access.width(section.column_start) == 1
        per_column += max(access.column_bytes, 4 * is_loose) / 8
    per_column += sum(cells.scratch_bytes(1) for cells in section.cells if cells.columns == 1) / 64
    per_column += section.masks_columns * (1 + len(section.cells)) / 4
    per_column += 0 if section.unrolls else (1 + template.paired)
    return fixed, per_column


def _choose_chunk(plan: VisitorPlan, section: SectionPlan) -> None:
    """Takes the widest chunk whose inputs fit in registers, so that loads run far ahead of use."""
    template = plan.template
    cost = section.cost
    section.unrolls = cost * plan.blocks * template.tile_columns / 2 <= _UNROLLED_INSTRUCTIONS
    fixed, per_column = _registers(section, template)
    widths = [plan.step, *section.runs.values()]
    widths += [cells.columns for cells in section.cells if cells.columns > 1]
    for chunk in _STEPS:
        roomy = chunk <= 16 or fixed + per_column * chunk <= _REGISTERS
        short = section.unrolls or cost * chunk / 2 <= _UNROLLED_INSTRUCTIONS / 4
        if roomy and short and all(width % chunk == 0 for width in widths):
            section.chunk = chunk
            return
