"""The launch of a compiled GEMM: its grid and its packed parameters."""

from collections.abc import Mapping
from dataclasses import replace

from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.packing import Packer, fast_divmod
from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.gemm.scheduler import schedule
from cutlass_fuse.gemm.sources import pack_sources
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import GemmTemplate
from cutlass_fuse.gemm.tiling import ceil_div, k_tiles, round_up, slices, tile_counts
from cutlass_fuse.launch import Block, Buffer, Launch, Pointer

Grid = tuple[int, int, int]


def _scratch_parts(split_tiles: int, config: TileConfig) -> tuple[int, int]:
    """The bytes of the partial sums, and of the counters after them: one for each warpgroup."""
    return split_tiles * config.m * config.n * 4, round_up(split_tiles * 2 * 4, 128)


def scratch_bytes(product: Product, config: TileConfig, target: Target) -> int:
    """The workspace of serial split-K and stream-K. It must start on 128 bytes."""
    if not config.reduces_in_kernel:
        return 0
    return sum(_scratch_parts(schedule(product, config, target).split_tiles, config))


def band(config: TileConfig) -> int:
    """The rows of tiles that `walk` takes together. Without clusters, twice as many pay."""
    return 2 * config.swizzle


def ragged_grid(template: GemmTemplate, clusters: int, target: Target) -> Grid:
    """For at most `clusters` clusters of work: persistent on Hopper, else one CTA for each."""
    width = template.cluster[1]
    if template.has_tma:
        clusters = min(clusters, target.resident_clusters(width))
    return clusters, width, 1


def launch_of(template: GemmTemplate, grid: Grid, arguments: Packer, operands: Block) -> Launch:
    size = arguments.layout["Operands"]
    if any(operands.data[size:]):
        raise ValueError(f"the visitor's Operands has {size} bytes, not {len(operands.data)}")
    return Launch(
        grid,
        template.threads,
        (*template.cluster, 1),
        template.shared_bytes,
        (arguments.block(), Block(operands.data[:size].ljust(size, b"\0"), operands.patches)),
        dependent=template.has_tma,
    )


def gemm_launch(
    template: GemmTemplate,
    layout: Mapping[str, int],
    product: Product,
    config: TileConfig,
    target: Target,
    operands: Block,
    scratch: Buffer | None = None,
) -> Launch:
    """The launch of a dense or grouped product. `scratch` must have its final slot."""
    packer = Packer(layout, bytearray(layout["Arguments"]))
    start = layout["Arguments_tiles"]
    pack_sources(packer, start + layout["Tiles_sources"], template, product)
    tiles_m, tiles_n = tile_counts(product, config)
    count = slices(product, config)
    depth = ceil_div(k_tiles(product, config), count)
    packer.fields("Tiles", start, k_tiles=depth, band=band(config))

    if product.offsets is not None:
        tiles_n //= config.cluster[1]
        packer.fields(
            "Tiles",
            start,
            offsets=product.offsets,
            group_count=product.batch,
            rows=product.size.m,
            tiles_n=tiles_n,
        )
        # Each offset can end a tile early, and no tile is empty.
        most = min(tiles_m + product.batch, product.size.m) * tiles_n
        return launch_of(template, ragged_grid(template, most, target), packer, operands)

    packer.fields("Tiles", start, slices=fast_divmod(count), tiles_m=tiles_m, tiles_n=tiles_n)
    if not template.has_tma:
        grid = (tiles_m * tiles_n * product.batch * count, 1, 1)
        return launch_of(template, grid, packer, operands)

    plan = schedule(product, config, target)
    packer.fields("Scheduler", layout["Arguments_scheduler"], **plan.fields)
    if not plan.split_tiles:
        return launch_of(template, plan.grid, packer, operands)
    sums, counters = _scratch_parts(plan.split_tiles, config)
    if scratch is None or scratch.nbytes < sums + counters:
        raise ValueError(f"{config} needs {sums + counters} bytes of scratch")
    packer.fields("Scheduler", layout["Arguments_scheduler"], reduction_workspace_=Pointer(scratch))
    zeroed = replace(scratch, name="counters", slot=scratch.slot + sums, nbytes=counters)
    launch = launch_of(template, plan.grid, packer, operands)
    return replace(launch, dependent=False, zeroed=(zeroed,))
