"""The configs worth trying for a product, and the one used when nothing was tuned."""

from collections.abc import Iterator
from dataclasses import replace

from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.cost import estimate_seconds
from cutlass_fuse.gemm.legality import accepts, can_pair, check, multiplies, refusal
from cutlass_fuse.gemm.problem import EpilogueCost, GemmUniversalMode, Product
from cutlass_fuse.gemm.scheduler import loses_slices
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import is_k_major, promotes
from cutlass_fuse.gemm.tiling import k_tiles, tile_counts

__all__ = ["accepts", "can_pair", "candidates", "check", "default_config", "multiplies"]


def _configs(text: str) -> tuple[TileConfig, ...]:
    return tuple(TileConfig.parse(word) for word in text.split())


# An untuned call chooses among six instantiations at most, whatever its M: two narrow ones, these
# three, and one that splits K. The other configs are there for the tuner.
_USUAL = _configs("128x128-pingpong 192x128-pingpong-c1x2 128x256-cooperative-c2x1")
_OTHERS = _configs(
    "128x128-pingpong-c2x1 128x192-pingpong-c2x1 128x208-pingpong-c2x1 64x128-pingpong "
    "128x128-cooperative 256x128-cooperative-c1x2 256x192-cooperative-c1x2"
)
# Accurate fp8 and f32 sums take a second set of accumulators.
_USUAL_PROMOTING = _configs("64x128-pingpong 128x128-cooperative-c2x1 128x192-cooperative-c2x1")
_OTHERS_PROMOTING = _configs("64x128-pingpong-c2x1 128x128-cooperative 128x256-cooperative-c2x1")
_USUAL_GROUPED = _configs("64x128-pingpong 128x128-pingpong 128x256-cooperative")
_USUAL_ARRAY = _configs("128x128-cooperative 128x256-cooperative")
_OTHERS_RAGGED = _configs("128x128-pingpong-c1x2 256x128-cooperative-c1x2")
_USUAL_MULTISTAGE = _configs("128x128-multistage 64x128-multistage")
_OTHERS_MULTISTAGE = _configs("256x128-multistage 128x64-multistage")
# With 128 accumulators, the multistage loop has no registers left for more sums or more addresses.
_USUAL_CROWDED = _configs("128x64-multistage 64x128-multistage")
_SPLITTING = TileConfig(128, 128)
_STREAMING = TileConfig(128, 128, split="stream")

_LEAST_K_TILES_PER_SLICE = 8  # Fewer, and a slice mostly fills and drains its pipeline.


def _wide_tiles(
    product: Product, target: Target
) -> tuple[tuple[TileConfig, ...], tuple[TileConfig, ...]]:
    """The usual and the other configs for a product with many rows."""
    if not target.is_hopper:
        if promotes(product) or (
            len(product.b) == 2 and not is_k_major(product.b[0], product.size.k)
        ):
            return _USUAL_CROWDED, ()
        return _USUAL_MULTISTAGE, _OTHERS_MULTISTAGE
    if product.in_array or product.offsets is not None:
        usual = _USUAL_ARRAY if product.in_array else _USUAL_GROUPED
        if promotes(product):  # Only the first has room for the second set.
            return usual[:1], usual[1:] + _OTHERS_RAGGED
        return usual, _OTHERS_RAGGED
    if promotes(product):
        return _USUAL_PROMOTING, _OTHERS_PROMOTING
    return _USUAL, _OTHERS


def _filling_split(product: Product, config: TileConfig, target: Target) -> TileConfig:
    """`config`, with as many slices of K as give the idle SMs work."""
    tiles_m, tiles_n = tile_counts(product, config)
    places = target.sm_count * (1 if target.is_hopper else 2)
    count = min(
        places // max(1, tiles_m * tiles_n * product.batch),
        k_tiles(product, config) // _LEAST_K_TILES_PER_SLICE,
        8 if target.is_hopper else 64,  # Serial slices hand their sums on one after another.
    )
    if count < 2 or product.in_array or product.offsets is not None:
        return config
    return replace(config, split_k=count, split="serial" if target.is_hopper else "parallel")


def _narrow_tile(product: Product, target: Target) -> TileConfig | None:
    """For decode: the weights along the tile's m, and all the rows in its n."""
    if product.size.m > 64 or product.offsets is not None or product.in_array:
        return None
    if not target.is_hopper:
        return TileConfig(128, 32 if product.size.m <= 32 else 64, "multistage", swap=True)
    return TileConfig(128 * len(product.b), 16 if product.size.m <= 16 else 64, swap=True)


def _usual(product: Product, target: Target) -> Iterator[TileConfig]:
    if narrow := _narrow_tile(product, target):
        yield _filling_split(product, narrow, target)
        return
    for config in _wide_tiles(product, target)[0]:
        yield config
        if not target.is_hopper:
            yield _filling_split(product, config, target)
    if target.is_hopper and k_tiles(product, _SPLITTING) >= 2 * _LEAST_K_TILES_PER_SLICE:
        split = _filling_split(product, _SPLITTING, target)
        yield split if split.split_k > 1 else _STREAMING


def _others(product: Product, target: Target) -> Iterator[TileConfig]:
    usual, others = _wide_tiles(product, target)
    narrow = _narrow_tile(product, target)
    if narrow is None:
        yield from others
        return
    yield from (narrow, usual[0])
    if target.is_hopper:
        split = _filling_split(product, narrow, target)
        yield replace(narrow, split="stream")
        yield replace(narrow, m=narrow.m // 2, schedule="pingpong")
        if split.split_k > 1:
            yield replace(split, split="parallel")
        if 16 < product.size.m <= 32:
            yield replace(split, n=32)


def _forced(
    configs: Iterator[TileConfig],
    product: Product,
    target: Target,
    mode: GemmUniversalMode | None,
    split_k: int | None,
) -> Iterator[TileConfig]:
    """The same tiles, with K split as the user asked.

    `split_k` alone gives a serial split if its slices fit one wave, and otherwise a parallel one.
    """
    only_way = mode is None and split_k not in (None, 1) and not target.is_hopper
    for config in configs:
        if mode is GemmUniversalMode.GemmSplitKParallel or only_way:
            count = split_k or max(2, _filling_split(product, config, target).split_k)
            yield replace(config, split_k=count, split="parallel")
        elif split_k is not None:
            serial = replace(config, split_k=split_k, split="serial")
            in_parallel = mode is None and loses_slices(product, serial, target)
            yield replace(serial, split="parallel") if in_parallel else serial
        elif mode is None or config.split != "parallel":
            yield config
        else:
            yield replace(config, split_k=1, split="serial")


def _ranked(
    configs: Iterator[TileConfig], product: Product, epilogue_cost: EpilogueCost, target: Target
) -> list[TileConfig]:
    def rank(config: TileConfig) -> tuple[bool, float]:
        seconds = estimate_seconds(product, config, epilogue_cost, target)
        return loses_slices(product, config, target), seconds

    legal = [config for config in dict.fromkeys(configs) if not refusal(config, product, target)]
    return sorted(legal, key=rank)


def default_config(
    product: Product,
    epilogue_cost: EpilogueCost,
    target: Target,
    mode: GemmUniversalMode | None = None,
    split_k: int | None = None,
) -> TileConfig:
    """The first of `candidates`, without ranking the rest."""
    if mode is GemmUniversalMode.Invalid:
        raise FusionError("GemmUniversalMode.Invalid cannot be run")
    usual = list(_forced(_usual(product, target), product, target, mode, split_k))
    if len(product.b) == 2 and epilogue_cost.tile_loads:
        # RoPE and its kin hold two values and their tables, which spills beside 192 accumulators.
        usual = [each for each in usual if each.schedule != "pingpong" or each.m <= 128]
    if ranked := _ranked(iter(usual), product, epilogue_cost, target):
        return ranked[0]
    reason = refusal(usual[0], product, target)
    raise FusionError(f"no kernel runs this product on {target.arch}: {reason}")


def candidates(
    product: Product,
    epilogue_cost: EpilogueCost,
    target: Target,
    mode: GemmUniversalMode | None = None,
    split_k: int | None = None,
) -> list[TileConfig]:
    """The legal configs: the untuned choice, then the others from the lowest estimate up."""
    first = default_config(product, epilogue_cost, target, mode, split_k)
    configs = iter([*_usual(product, target), *_others(product, target)])
    forced = _forced(configs, product, target, mode, split_k)
    rest = _ranked(forced, product, epilogue_cost, target)
    return [first, *(config for config in rest if config != first)]
