"""One instantiation of CUTLASS, and the geometry that follows from it."""

from dataclasses import dataclass, replace

from cutlass_fuse.dtypes import DType
from cutlass_fuse.gemm.config import Schedule, TileConfig
from cutlass_fuse.gemm.problem import Matrix, Product
from cutlass_fuse.gemm.target import Target

FP8 = (DType.e4m3, DType.e5m2)

# Hopper's shared memory: the barriers of CUTLASS's pipelines, then the visitor's, then the stages.
HOPPER_SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 1024
LEAST_VISITOR_BYTES = 34 * 1024
_AMPLE_VISITOR_BYTES = 56 * 1024

MAX_ACCUMULATORS = 208  # registers in a thread; the rest hold addresses and operands


@dataclass(frozen=True, slots=True)
class GemmTemplate:
    """All that the compiled GEMM depends on. Sizes, strides, slices and raster are run-time values.

    A and B are the tensor cores' operands, so with `swap` A is the product's B.

    On every architecture a group of 128 threads owns blocks of 64 tile rows: block b of group g
    starts at row `64 * (g + b * groups)`, and is held in registers `b * tile_n / 2` onwards.
    In a paired tile, the first half of the columns (with `swap`, of the rows) comes from the first
    matrix, and the second half from the second.
    """

    arch: str
    schedule: Schedule
    tile_m: int
    tile_n: int
    cluster: tuple[int, int]
    stages: int
    dtype_a: DType
    dtype_b: DType
    a_k_major: bool = True
    b_k_major: bool = True
    swap: bool = False
    paired: bool = False
    grouped: bool = False
    array: bool = False
    nested_batch: bool = False
    stream_k: bool = False  # CUTLASS's stream-K scheduler, which runs serial split-K too
    promotes: bool = False  # see `promotes`

    @property
    def has_tma(self) -> bool:
        return self.schedule != "multistage"

    @property
    def tile_k(self) -> int:
        return tile_k_bytes(self.schedule) // self.dtype_a.itemsize

    @property
    def tile_rows(self) -> int:
        """The step of `Tile.row`: a pair counts once."""
        return self.tile_m // 2 if self.paired and self.swap else self.tile_m

    @property
    def tile_columns(self) -> int:
        """The step of `Tile.column`: a pair counts once."""
        return self.tile_n // 2 if self.paired and not self.swap else self.tile_n

    @property
    def groups(self) -> int:
        """How many groups of 128 threads share one tile."""
        if self.schedule == "multistage":
            return 2 if self.tile_m > 128 else 1
        return 2 if self.schedule == "cooperative" else 1

    @property
    def consumer_warpgroups(self) -> int:
        """How many groups run `visitor_store` at some time. Pingpong's two take turns."""
        return 2 if self.has_tma else self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.consumer_warpgroups + self.has_tma)

    @property
    def blocks(self) -> int:
        """Blocks of 64 rows in each group."""
        return self.tile_m // (64 * self.groups)

    @property
    def accumulator_dtype(self) -> DType:
        return DType.i32 if self.dtype_a.kind == "int" else DType.f32

    @property
    def accumulator_count(self) -> int:
        """Registers in each thread."""
        return self.blocks * self.tile_n // 2

    @property
    def promotes_in_parts(self) -> bool:
        """Whether the tile is promoted a part at a time, with no second set of accumulators.

        Under mma.sync a part is one MMA, which also suits the few bits that Ada keeps of fp8 sums.
        """
        if not self.promotes:
            return False
        if 2 * self.accumulator_count > MAX_ACCUMULATORS:
            return True
        if not self.has_tma:
            return self.dtype_a in FP8
        # CUTLASS's promoting mainloop needs CuTe's TMA atoms, which refuse other widths of TF32.
        return self.dtype_a is DType.f32 and self.tile_n > 16 and self.tile_n % 32 != 0

    @property
    def part_n(self) -> int:
        """The columns of a part on Hopper: the most that divide the tile and fit, or else 8."""
        room = 2 * (MAX_ACCUMULATORS - self.accumulator_count)
        return max((n for n in range(8, room + 1, 8) if self.tile_n % n == 0), default=8)

    @property
    def mainloop_shared_bytes(self) -> int:
        return self.stages * (self.tile_m + self.tile_n) * tile_k_bytes(self.schedule)

    @property
    def visitor_shared_bytes(self) -> int:
        """What the visitor may use, from an address that is a multiple of 1024."""
        if self.has_tma:
            return HOPPER_SHARED_BYTES - BARRIER_BYTES - self.mainloop_shared_bytes
        # A multistage CTA runs one tile, so its visitor takes over the stages.
        return max(self.mainloop_shared_bytes, LEAST_VISITOR_BYTES)

    @property
    def shared_bytes(self) -> int:
        """The launch's dynamic shared memory."""
        return HOPPER_SHARED_BYTES if self.has_tma else self.visitor_shared_bytes


def tile_k_bytes(schedule: Schedule) -> int:
    return 64 if schedule == "multistage" else 128


def promotes(product: Product) -> bool:
    """Whether the tensor cores make only short sums, which ordinary f32 additions then join.

    Tensor cores truncate, so a long sum drifts toward zero. That would cost fp8, whose MMAs keep 13
    bits, most of its accuracy, and leave f32 no better than TF32.
    """
    return product.a.base.buffer.dtype in (*FP8, DType.f32) and not product.fast_accumulation


def is_k_major(matrix: Matrix, k: int) -> bool:
    """Whether the operand is read in vectors along K, rather than along M or N."""
    step = matrix.run_stride if matrix.run == 1 else matrix.stride
    return matrix.k_stride == 1 or (k == 1 and step != 1)


def simplified(matrix: Matrix, extent: int) -> Matrix:
    """The same elements, without runs where a plain stride will do."""
    if matrix.run == 1:
        return replace(matrix, stride=matrix.run_stride, run=0, run_stride=0)
    return replace(matrix, run=0, run_stride=0) if matrix.run >= extent else matrix


def _usual_stages(config: TileConfig, target: Target) -> int:
    stage = (config.m + config.n) * tile_k_bytes(config.schedule)
    if config.schedule == "multistage":
        # Two CTAs of 128 threads share an SM, so that one's epilogue hides behind the other's MMAs.
        room = target.shared_bytes if config.m > 128 else (target.shared_bytes - 1024) // 2
        return max(2, min(5, room // stage))
    room = HOPPER_SHARED_BYTES - BARRIER_BYTES
    # The visitor's room gives way only to keep four stages in flight.
    ample = (room - _AMPLE_VISITOR_BYTES) // stage
    return min(8, max(ample, min(4, (room - LEAST_VISITOR_BYTES) // stage)))


def template_for(product: Product, config: TileConfig, target: Target) -> GemmTemplate:
    """The instantiation that runs `product` under `config`."""
    a, b = (product.b[0], product.a) if config.swap else (product.a, product.b[0])
    return GemmTemplate(
        arch=target.arch,
        schedule=config.schedule,
        tile_m=config.m,
        tile_n=config.n,
        cluster=config.cluster,
        stages=_usual_stages(config, target) if config.stages is None else config.stages,
        dtype_a=a.base.buffer.dtype,
        dtype_b=b.base.buffer.dtype,
        a_k_major=is_k_major(a, product.size.k),
        b_k_major=is_k_major(b, product.size.k),
        swap=config.swap,
        paired=len(product.b) == 2,
        grouped=product.offsets is not None,
        array=product.in_array,
        nested_batch=product.is_nested,
        stream_k=config.reduces_in_kernel,
        promotes=promotes(product),
    )
