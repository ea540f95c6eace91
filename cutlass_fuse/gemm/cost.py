"""An estimate of a launch's time, to rank configs by. Its constants are not fitted to a GPU."""

from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.problem import EpilogueCost, Product
from cutlass_fuse.gemm.scheduler import serial_slices
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import promotes, tile_k_bytes
from cutlass_fuse.gemm.tiling import ceil_div, k_tiles, raster, slices, tile_counts

LAUNCH_SECONDS = 2.5e-6  # from the launch to the first full stage
_HANDOVER_SECONDS = 1.2e-6  # one CTA passing partial sums to the next, through L2
_ZEROING_SECONDS = 1.5e-6  # clearing the counters of that handover
_TILE_CYCLES = 600  # draining the MMAs, finding the next tile and refilling
_L2_BYTES_PER_CYCLE = 40  # to or from one SM
_SHARED_BYTES_PER_CYCLE = 128
_STAGING_INSTRUCTIONS = 2.0  # per element: conversion, and the way through shared memory
_SMS_TO_FILL_DRAM = 0.75  # the share of SMs that must be loading to reach the full bandwidth


def _overlapped(first: float, second: float) -> float:
    """Two things at once: the longer one, slowed a little by the other."""
    return first + 0.1 * second if first > second else second + 0.1 * first


def _k_tile_seconds(product: Product, config: TileConfig, target: Target) -> float:
    """One SM's time for one K tile: the tensor cores against what feeds them."""
    m, n = config.m, config.n
    depth = tile_k_bytes(config.schedule)
    # A byte of K costs the same in every type: the rate doubles as the element halves.
    multiplying = m * n * depth * target.sm_count / target.flops
    if promotes(product):
        multiplying *= 1.2
    # All of B is read by every warp under mma.sync, and by every block of 64 rows under wgmma.
    readers = (8 if m > 128 else 4) if config.schedule == "multistage" else m // 64
    reads = m + n * readers
    from_shared = reads * depth / _SHARED_BYTES_PER_CYCLE
    from_l2 = (m / config.cluster[1] + n / config.cluster[0]) * depth / _L2_BYTES_PER_CYCLE
    return _overlapped(multiplying, max(from_shared, from_l2) / target.clock)


def _epilogue_seconds(config: TileConfig, epilogue: EpilogueCost, target: Target) -> float:
    """One SM's time for the epilogue of one tile."""
    # Four warps, one to a scheduler, leave more issue slots empty than eight do.
    lanes = 128 * (0.9 if config.schedule == "cooperative" else 0.75)
    issuing = (epilogue.instructions + _STAGING_INSTRUCTIONS) / lanes
    moving = (epilogue.bytes_loaded + epilogue.bytes_stored) / _L2_BYTES_PER_CYCLE
    if config.swap != epilogue.transposed:
        issuing *= 1.05
    return (config.m * config.n * _overlapped(issuing, moving) + _TILE_CYCLES) / target.clock


def _operand_bytes(product: Product, config: TileConfig, target: Target, resident: int) -> float:
    """DRAM traffic of A and B: once each if L2 keeps them, else once for each wave of tiles."""
    m, n, k = product.size
    row_bytes = k * product.a.base.buffer.dtype.itemsize
    a_copies = product.batch if product.a.batch_stride and product.offsets is None else 1
    b_copies = product.batch if product.b[0].batch_stride else 1
    if product.offsets is not None:
        b_copies = min(b_copies, m)
    once = (m * a_copies + n * b_copies) * row_bytes
    if min(m, n) * row_bytes < target.l2_bytes / 4 or product.offsets is not None:
        return once
    tiles_m, tiles_n = tile_counts(product, config)
    along_n, log_swizzle = raster(product, config)
    lines = config.cluster[0 if along_n else 1] << log_swizzle
    length = min(tiles_n if along_n else tiles_m, ceil_div(resident, lines))
    width = min(tiles_m if along_n else tiles_n, ceil_div(resident, length))
    wave_m, wave_n = (width, length) if along_n else (length, width)
    waves = tiles_m * tiles_n * product.batch / resident
    return max(once, waves * (wave_m * config.m + wave_n * config.n) * row_bytes)


def estimate_seconds(
    product: Product, config: TileConfig, epilogue_cost: EpilogueCost, target: Target
) -> float:
    """The GEMM with its epilogue, and the finishing kernel of a parallel split."""
    m, n, _ = product.size
    tiles_m, tiles_n = tile_counts(product, config)
    if product.offsets is None:
        tiles = tiles_m * tiles_n * product.batch
        elements = m * n * product.batch
    else:  # On average, each group ends halfway through a tile.
        tiles = max(tiles_m + product.batch // 2, min(m, product.batch)) * tiles_n
        elements = m * n
    cluster_size = config.cluster[0] * config.cluster[1]
    resident = max(1, target.resident_clusters(cluster_size)) * cluster_size
    depth = k_tiles(product, config)
    epilogue = _epilogue_seconds(config, epilogue_cost, target)
    traffic = _operand_bytes(product, config, target, resident)
    traffic += elements * (epilogue_cost.bytes_loaded + epilogue_cost.bytes_stored)
    handover = _HANDOVER_SECONDS + config.m * config.n * 8 / _L2_BYTES_PER_CYCLE / target.clock

    parts, extra = 1, 0.0
    if config.split == "parallel":
        parts = slices(product, config)
        epilogue = _epilogue_seconds(config, EpilogueCost(bytes_stored=4), target)
        extra = LAUNCH_SECONDS + 8 * parts * elements / target.bandwidth
    elif config.split_k > 1:
        parts = serial_slices(product, config, target)
        extra = _ZEROING_SECONDS + (parts - 1) * handover
    busy = min(max(1, tiles * parts), resident)
    waves = ceil_div(tiles * parts, resident)
    step = _k_tile_seconds(product, config, target)
    mainloop = ceil_div(depth, parts) * step

    if config.split == "stream":
        busy = max(busy, min(resident, tiles * depth // 8))
        extra = _ZEROING_SECONDS + ceil_div(busy, max(1, tiles)) * handover
        computing = tiles * depth / busy * step + waves * epilogue
    elif config.schedule == "cooperative" or (config.schedule == "multistage" and config.m > 128):
        computing = waves * (mainloop + epilogue)
    else:  # One tile's epilogue runs during the next one's MMAs.
        computing = mainloop + (waves - 1) * _overlapped(mainloop, epilogue) + epilogue
    bandwidth = target.bandwidth * min(1.0, busy / (_SMS_TO_FILL_DRAM * target.sm_count))
    return LAUNCH_SECONDS + _overlapped(computing, traffic / bandwidth) + extra
