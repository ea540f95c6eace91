"""The parameters and grids of CUTLASS's Hopper tile schedulers, which NVRTC cannot compute.

Field names are those of `tile_scheduler_params.h`, against which a test holds every value.
"""

import math
from dataclasses import dataclass

from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.packing import (
    Value,
    fast_divmod,
    fast_divmod_power_of_two,
    fast_divmod_u64,
    long,
)
from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.tiling import k_tiles, raster, round_up, slices, tile_counts

_LEAST_UNIT = 8  # K tiles in a stream-K unit
_MOST_GROUPS = 8


@dataclass(frozen=True, slots=True)
class Plan:
    """A scheduler's `Params`, but for the workspace pointer."""

    grid: tuple[int, int, int]
    fields: dict[str, Value]
    split_tiles: int = 0  # tiles that several CTAs add to


def _stream_k_groups(lines: int, tiles: int, units: int, depth: int) -> int:
    """Into how many groups the units go, so that those of a group read the same K range.

    `tiles` and `units` count clusters. A count that divides the tiles too is preferred.
    """
    valid = [
        groups
        for groups in range(min(lines, _MOST_GROUPS), 1, -1)
        if units % groups == 0 and tiles // groups * depth // (units // groups) >= _LEAST_UNIT
    ]
    return next((groups for groups in valid if tiles % groups == 0), valid[0] if valid else 1)


def _split_fields(tiles: int, depth: int, splits: int, cluster: int) -> dict[str, Value]:
    return {
        "divmod_clusters_mnl_": fast_divmod_u64(tiles // cluster),
        "divmod_sk_groups_": fast_divmod_u64(1),
        "divmod_sk_units_per_group_": fast_divmod_u64(1),
        "divmod_splits_": fast_divmod(splits),
        "units_per_problem_": long(tiles),
        "big_units_": depth % splits,
        "divmod_k_tiles_per_sk_unit_": fast_divmod(depth // splits),
        "divmod_k_tiles_per_sk_big_unit_": fast_divmod(depth // splits + 1),
    }


def _stream_fields(
    tiles: int, streamed: int, depth: int, wave: int, cluster: int, lines: int
) -> dict[str, Value]:
    units = min(wave, streamed * depth // _LEAST_UNIT // cluster * cluster)
    groups = _stream_k_groups(lines, streamed // cluster, units // cluster, depth)
    group_depth = streamed // cluster // groups * cluster * depth
    unit_depth = group_depth // (units // groups)
    return {
        "divmod_clusters_mnl_": fast_divmod_u64(units // cluster),
        "divmod_sk_groups_": fast_divmod_u64(groups),
        "divmod_sk_units_per_group_": fast_divmod_u64(units // groups),
        "divmod_splits_": fast_divmod(1),
        "units_per_problem_": long(tiles - streamed + units),
        "big_units_": group_depth % units // cluster,
        "big_groups_": streamed // cluster % groups,
        "sk_tiles_": streamed,
        "sk_units_": units,
        "divmod_k_tiles_per_sk_unit_": fast_divmod(unit_depth),
        "divmod_k_tiles_per_sk_big_unit_": fast_divmod(unit_depth + 1),
        "divmod_epilogue_subtile_": fast_divmod_u64(1),
    }


def _padded_tile_counts(product: Product, config: TileConfig) -> tuple[int, int]:
    """CUTLASS's schedulers pad both counts to the swizzle."""
    _, log_swizzle = raster(product, config)
    (tiles_m, tiles_n), (cluster_m, cluster_n) = tile_counts(product, config), config.cluster
    return round_up(tiles_m, cluster_m << log_swizzle), round_up(tiles_n, cluster_n << log_swizzle)


def _wave(config: TileConfig, target: Target) -> int:
    """How many CTAs run at once."""
    cluster = math.prod(config.cluster)
    return target.resident_clusters(cluster) * cluster


def serial_slices(product: Product, config: TileConfig, target: Target) -> int:
    """The slices of a serial split: `split_k`, or as many as fit one wave.

    A slice waits for the one before it. Within one wave, that is in a CTA with a lower number,
    which the GPU has started already. In a second wave, CTA 0 would wait for a later CTA, which
    never starts if other work holds some SMs. Stream-K, too, shares tiles only in its first wave.
    """
    tiles = math.prod(_padded_tile_counts(product, config)) * product.batch
    room = _wave(config, target) // max(1, tiles)
    return max(1, min(config.split_k, k_tiles(product, config), room))


def loses_slices(product: Product, config: TileConfig, target: Target) -> bool:
    """Whether it is a serial split of more slices than fit one wave."""
    wanted = min(config.split_k, k_tiles(product, config))
    return config.split == "serial" and serial_slices(product, config, target) < wanted


def schedule(product: Product, config: TileConfig, target: Target) -> Plan:
    """For the persistent scheduler or, if the config reduces in the kernel, the stream-K one."""
    along_n, log_swizzle = raster(product, config)
    cluster_m, cluster_n = config.cluster
    cluster = cluster_m * cluster_n
    tiles_m, tiles_n = _padded_tile_counts(product, config)
    batch = product.batch * slices(product, config)
    tiles = tiles_m * tiles_n * batch
    # "Major" is the axis along which tiles are walked.
    major, minor = (cluster_n, cluster_m) if along_n else (cluster_m, cluster_n)
    lines = (tiles_n if along_n else tiles_m) // major
    wave = _wave(config, target)
    length = (wave if config.reduces_in_kernel else min(wave, tiles)) // minor
    grid = (minor, length, 1) if along_n else (length, minor, 1)
    fields: dict[str, Value] = {
        "divmod_cluster_shape_major_": fast_divmod_power_of_two(major),
        "divmod_cluster_shape_minor_": fast_divmod_power_of_two(minor),
        "divmod_batch_": fast_divmod_u64(tiles_m * tiles_n),
        "divmod_cluster_blk_major_": fast_divmod_u64(lines),
        "log_swizzle_size_": log_swizzle,
        "raster_order_": int(along_n),
    }
    if not config.reduces_in_kernel:
        fields |= {
            "blocks_per_problem_": long(tiles),
            "problem_tiles_m_": tiles_m // cluster_m,
            "problem_tiles_n_": tiles_n // cluster_n,
            "problem_tiles_l_": batch,
            "cluster_shape_m_": cluster_m,
            "cluster_shape_n_": cluster_n,
        }
        return Plan(grid, fields)

    # `reduction_mode_` stays 0, which is Deterministic.
    depth = k_tiles(product, config)
    fields |= {
        "divmod_tiles_per_output_tile_": fast_divmod(depth),
        "ktile_start_alignment_count_": 1,
    }
    if config.split == "stream" and tiles % wave and depth > _LEAST_UNIT:
        # The last whole wave is streamed together with the partial one after it.
        streamed = tiles - max(0, tiles // wave - 1) * wave
        fields |= _stream_fields(tiles, streamed, depth, wave, cluster, lines)
        return Plan(grid, fields, streamed)
    splits = serial_slices(product, config, target)
    fields |= _split_fields(tiles, depth, splits, cluster)
    return Plan(grid, fields, tiles if splits > 1 else 0)
