"""What the kernels can read and run. Each test gives the reason for a refusal, or None."""

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.problem import Matrix, Product
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import (
    FP8,
    LEAST_VISITOR_BYTES,
    MAX_ACCUMULATORS,
    GemmTemplate,
    is_k_major,
    simplified,
    template_for,
)
from cutlass_fuse.gemm.tiling import MAX_TILES, k_tiles, slices, tile_counts

_FAMILIES = ((DType.bf16,), (DType.f16,), (DType.f32,), FP8, (DType.i8, DType.u8))
# Coordinates are 32-bit and signed, and must hold the padding of the last tiles too.
MAX_EXTENT = 2**31 - 2**16
_GROUPS_ALONG_K = "a group may start at any row, so the rows must be contiguous along K"


def multiplies(dtype_a: DType, dtype_b: DType, target: Target) -> bool:
    """Whether the tensor cores take these operands. They take f32 as TF32."""
    if dtype_a in FP8 and target.capability < 89:
        return False
    return any(dtype_a in family and dtype_b in family for family in _FAMILIES)


def _span(matrix: Matrix, extent: int, k: int) -> int:
    """Elements from the first of a batch entry to its last."""
    runs, run = (extent // matrix.run, matrix.run) if matrix.run else (1, extent)
    return (runs - 1) * matrix.run_stride + (run - 1) * matrix.stride + (k - 1) * matrix.k_stride


def accepts(
    matrix: Matrix, extent: int, k: int, batch: int, target: Target, *, in_groups: bool = False
) -> str | None:
    """Why an operand of `extent` by `k` cannot be read in place.

    `in_groups` marks the A of a grouped product.
    TMA and cp.async both move aligned 16-byte vectors, so the rules hardly differ between targets.
    """
    itemsize = matrix.base.buffer.dtype.itemsize
    if matrix.base.buffer.alignment % 16 or matrix.base.offset % 16:
        return "it does not start on a 16-byte boundary"
    k_major, matrix = is_k_major(matrix, k), simplified(matrix, extent)
    if k_major:
        strides = [matrix.stride] if extent > 1 else []
    elif in_groups:
        return _GROUPS_ALONG_K
    elif matrix.stride != 1 and extent > 1:
        return "neither of its axes is contiguous"
    elif itemsize != 2:
        return f"the tensor cores read {matrix.base.buffer.dtype} operands along K only"
    elif matrix.run % 64:
        return f"it is contiguous in runs of {matrix.run}, which is not a multiple of 64"
    else:
        strides = [matrix.k_stride] if k > 1 else []
    if matrix.run:
        strides.append(matrix.run_stride)
    if batch > 1 and matrix.batch_stride:
        strides.append(matrix.batch_stride)
    if matrix.nesting and matrix.nesting.run_stride:
        strides.append(matrix.nesting.run_stride)
    for stride in strides:
        if stride * itemsize % 16:
            return f"a stride of {stride * itemsize} bytes is not a multiple of 16"
        if not 0 < stride * itemsize < 2**40:
            return f"a stride of {stride * itemsize} bytes is not between 16 and 2^40"
    if not target.is_hopper and _span(matrix, extent, k) * itemsize >= 2**36:
        return "it spans 64 GiB or more"
    return None


def can_pair(product: Product, target: Target) -> str | None:
    """Why the two matrices of `product.b` cannot share tiles."""
    half, k = product.size.n // 2, product.size.k
    first, second = product.b
    if first.base.buffer.dtype is not second.base.buffer.dtype:
        return "the two weights differ in dtype"
    if is_k_major(first, k) != is_k_major(second, k):
        return "only one of the two weights is transposed"
    if first.nesting != second.nesting:
        return "the batch entries of the two weights are laid out differently"
    run = simplified(first, half).run
    if run != simplified(second, half).run or (run and half % run):
        return "the two weights do not come in whole runs of one length"
    if target.is_hopper and run % 8 and 8 % run:
        return f"runs of {run} columns do not fit the 8-row groups that TMA writes"
    return None


def _hopper_refusal(template: GemmTemplate, target: Target) -> str | None:
    if template.tile_m > 256:
        return "m is at most 256"
    if template.accumulator_dtype is DType.i32 and template.tile_n % 16 and template.tile_n > 24:
        return "with integer operands, an n above 24 must be a multiple of 16"
    if template.accumulator_count > MAX_ACCUMULATORS or (
        template.promotes_in_parts and template.dtype_a in FP8
    ):
        return "its accumulators do not fit in registers"
    if template.stream_k and template.schedule != "cooperative":
        return "serial split-K and stream-K need the cooperative schedule"
    if template.array and template.schedule != "cooperative":
        return "Array mode needs the cooperative schedule"
    if template.cluster[0] > 1 and (template.grouped or template.array):
        return "the CTAs of a cluster must share their rows in grouped and Array launches"
    if template.cluster[0] > 1 and template.tile_n % 16:
        return "two CTAs cannot share an n that is not a multiple of 16"
    if target.resident_clusters(template.cluster[0] * template.cluster[1]) < 1:
        return "the GPU cannot run a cluster of that size"
    if template.visitor_shared_bytes < LEAST_VISITOR_BYTES:
        return "its stages leave too little shared memory for the epilogue"
    return None


def _multistage_refusal(template: GemmTemplate, target: Target) -> str | None:
    if template.tile_m not in (64, 128, 256) or template.tile_n not in (32, 64, 128):
        return "multistage tiles have an m of 64, 128 or 256 and an n of 32, 64 or 128"
    if template.tile_n * 4 < template.threads:
        return "an m of 256 needs an n of at least 64"
    if template.cluster != (1, 1):
        return "clusters need Hopper"
    if template.stream_k:
        return "serial split-K and stream-K need Hopper; use a parallel split"
    if template.shared_bytes > target.shared_bytes:
        return f"its stages need more than the {target.shared_bytes} bytes of shared memory"
    return None


def template_refusal(template: GemmTemplate, target: Target) -> str | None:
    """Why this instantiation cannot be built or launched."""
    if not multiplies(template.dtype_a, template.dtype_b, target):
        return f"the tensor cores do not multiply {template.dtype_a} by {template.dtype_b}"
    if template.has_tma != target.is_hopper:
        schedules = "cooperative or pingpong" if target.is_hopper else "multistage"
        return f"the schedule must be {schedules}"
    if template.tile_m % (64 * template.groups):
        return f"m must be a multiple of {64 * template.groups}"
    if template.tile_n % 8 or template.tile_n > 256:
        return "n must be a multiple of 8, up to 256"
    if not 2 <= template.stages <= 32:
        return "it needs from 2 to 32 stages"
    if template.paired and (template.blocks % 2 if template.swap else template.tile_n % 16):
        return "one thread would not hold both members of a pair"
    if template.grouped and template.swap:
        return "a grouped product cannot be swapped"
    if template.grouped and not template.a_k_major:
        return _GROUPS_ALONG_K
    return (_hopper_refusal if template.has_tma else _multistage_refusal)(template, target)


def refusal(config: TileConfig, product: Product, target: Target) -> str | None:
    """Why `config` cannot run `product`."""
    splits = config.reduces_in_kernel or config.split == "parallel"
    if splits and (product.offsets is not None or product.in_array):
        return "grouped and Array launches do not split K"
    if product.offsets is not None and product.in_array:
        return "an Array launch cannot hold grouped products"
    if max(product.size) > MAX_EXTENT:
        return f"M, N and K are at most {MAX_EXTENT}"
    tiles_m, tiles_n = tile_counts(product, config)
    depth = k_tiles(product, config) if config.reduces_in_kernel else slices(product, config)
    if product.offsets is not None:
        tiles = (tiles_m + product.batch) * tiles_n
    else:
        tiles = tiles_m * tiles_n * product.batch * depth
    if tiles > MAX_TILES:
        return "it makes more than 2^30 tiles"
    return template_refusal(template_for(product, config, target), target)


def check(config: TileConfig, product: Product, target: Target) -> None:
    """Refuse a pinned config that cannot run `product`."""
    if reason := refusal(config, product, target):
        raise FusionError(
            f"the config {config} cannot run this product on {target.arch}: {reason}",
            hint="`f.candidates(*args)` lists the configs that can",
        )
