"""How many tiles and slices a config cuts a product into."""

from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.gemm.template import tile_k_bytes

MAX_TILES = 2**30  # Tile indices are 32-bit, and run a little past the end.


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def tile_counts(product: Product, config: TileConfig) -> tuple[int, int]:
    """Tiles along the config's m and n in one batch entry, in whole clusters."""
    m, n, _ = product.size
    rows, columns = (n, m) if config.swap else (m, n)
    cluster_m, cluster_n = config.cluster
    return (
        ceil_div(rows, config.m * cluster_m) * cluster_m,
        ceil_div(columns, config.n * cluster_n) * cluster_n,
    )


def k_tiles(product: Product, config: TileConfig) -> int:
    itemsize = product.a.base.buffer.dtype.itemsize
    return max(1, ceil_div(product.size.k * itemsize, tile_k_bytes(config.schedule)))


def slices(product: Product, config: TileConfig) -> int:
    """The slices of a parallel split, none of them empty; 1 for any other config.

    `Tile.batch` is `batch * slices + slice`.
    """
    if config.split != "parallel":
        return 1
    count = k_tiles(product, config)
    return ceil_div(count, ceil_div(count, config.split_k))


def raster(product: Product, config: TileConfig) -> tuple[bool, int]:
    """Whether tiles are walked along n, and log2 of how many lines are walked together.

    CUTLASS pads both tile counts to the swizzle and multiplies the padding like any other tile,
    so the swizzle shrinks until that costs under 2%.
    """
    tiles_m, tiles_n = tile_counts(product, config)
    cluster_m, cluster_n = config.cluster
    swizzle = config.swizzle
    while True:
        padded_m = round_up(tiles_m, swizzle * cluster_m)
        padded_n = round_up(tiles_n, swizzle * cluster_n)
        if padded_m * padded_n * 50 <= tiles_m * tiles_n * 51:
            break
        swizzle //= 2
    along_n = padded_n <= padded_m if config.raster == "auto" else config.raster == "n"
    return along_n, swizzle.bit_length() - 1
