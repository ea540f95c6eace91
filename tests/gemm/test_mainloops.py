"""Raw sums, bit for bit against float64. The `exhaustive` cases need compiles of their own."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cutlass_fuse.gemm.config import TileConfig
from support import configs
from support.devices import open_device
from support.products import expected, operand, run_array, run_product


def case(config, *values, exhaustive=False):
    config = TileConfig.parse(config) if isinstance(config, str) else config
    marks = [pytest.mark.exhaustive] if exhaustive else []
    return pytest.param(config, *values, marks=marks, id="-".join(map(str, (config, *values))))


def rare(config, *values):
    return case(config, *values, exhaustive=True)


def device_for(config, arch="sm_80", **settings):
    return open_device(arch if config.schedule == "multistage" else "sm_90a", **settings)


def check(device, config, a, weights, **fields):
    result = run_product(device, config, a, weights, **fields)
    assert_array_equal(result.sums, expected(a, weights))
    return result


SHARED = [
    case(configs.COOPERATIVE),
    case(configs.PINGPONG),
    case(configs.SWAPPED),
    case(configs.AMPERE),
]


@pytest.mark.parametrize("config", SHARED)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (7, 33, 17), (130, 264, 456)])
def test_ragged_sizes(config, m, n, k):
    m = min(m, 35) if config.swap else m
    with device_for(config) as device:
        check(device, config, operand(m, k), [operand(n, k, seed=1)])


@pytest.mark.parametrize("config", SHARED)
@pytest.mark.parametrize(("a_batch", "b_batch"), [(3, 3), (1, 3), (3, 1)])
def test_batches_broadcast(config, a_batch, b_batch):
    a, b = operand(20, 72, batch=a_batch), operand(136, 72, batch=b_batch, seed=1)
    with device_for(config, mode="shuffled", sm_count=2) as device:
        check(device, config, a, [b])


@pytest.mark.parametrize(
    ("config", "m", "n"),
    [
        case(replace(configs.PINGPONG, swizzle=2, raster="m"), 500, 700),
        case(replace(configs.PINGPONG, swizzle=1, raster="n"), 300, 600),
        case(replace(configs.COOPERATIVE, swizzle=2, raster="n"), 1000, 500),
        case(replace(configs.COOPERATIVE, swizzle=1, raster="m"), 600, 520),
        case(replace(configs.AMPERE, swizzle=1), 600, 300),
        rare("128x128-pingpong-c2x2", 600, 700),
        rare("192x128-pingpong-c1x2", 600, 700),
        rare("128x208-pingpong-c2x1", 300, 700),
        rare("256x192-cooperative-c1x2", 600, 700),
        rare("256x128-multistage", 600, 300),
    ],
)
def test_every_raster_covers_every_tile(config, m, n):
    with device_for(config) as device:
        check(device, config, operand(m, 8), [operand(n, 8, seed=1)])


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        case(configs.COOPERATIVE, "mn"),
        rare(configs.COOPERATIVE, "mk"),
        rare(configs.PINGPONG, "kn"),
        rare("192x96-pingpong-c1x2", "mn"),
        rare("128x8-cooperative-swap", "mn"),
        rare(configs.SWAPPED, "mn"),
        rare(configs.AMPERE, "mn"),
        rare("128x32-multistage-swap", "mn"),
    ],
)
def test_operands_contiguous_along_m_or_n(config, layout):
    m = 21 if config.swap else 141
    a = operand(m, 139, "f16", batch=2, k_major=layout[0] == "k")
    b = operand(259, 139, "f16", k_major=layout[1] == "k", seed=1)
    with device_for(config) as device:
        check(device, config, a, [b])


@pytest.mark.parametrize(
    ("config", "arch", "a_dtype", "b_dtype", "fast"),
    [
        rare("64x128-pingpong", "sm_90a", "e4m3", "e4m3", False),
        rare("128x192-cooperative-c2x1", "sm_90a", "e4m3", "e5m2", False),
        rare(configs.SWAPPED, "sm_90a", "e5m2", "e4m3", True),
        rare(configs.PINGPONG, "sm_90a", "u8", "i8", False),
        rare(configs.SERIAL_SPLIT, "sm_90a", "i8", "i8", False),
        rare(configs.PINGPONG, "sm_90a", "f32", "f32", False),
        rare(configs.AMPERE, "sm_86", "u8", "i8", False),
        rare(configs.AMPERE, "sm_89", "e4m3", "e5m2", False),
        rare(configs.AMPERE, "sm_120", "e4m3", "e4m3", True),
        rare(configs.AMPERE, "sm_100", "f32", "f32", False),
    ],
)
def test_element_types(config, arch, a_dtype, b_dtype, fast):
    a, b = operand(70, 403, a_dtype), operand(200, 403, b_dtype, seed=1)
    with device_for(config, arch) as device:
        check(device, config, a, [b], fast_accumulation=fast)


def paired_weights(form, pairs, k, k_major=True):
    """Two views of one weight, or two weights. An integer `form` is the length of a run."""
    if form == "separate":
        return [operand(pairs, k, k_major=k_major, seed=seed) for seed in (1, 2)]
    run = pairs if form == "concatenated" else form
    whole = operand(2 * pairs, k, k_major=k_major, seed=1).reshape(1, pairs // run, 2, run, k)
    return [whole[:, :, 0], whole[:, :, 1]]


@pytest.mark.parametrize("form", ["separate", "concatenated", 1, 4, 32, 40, 96, 160])
@pytest.mark.parametrize(
    "config",
    [
        case(configs.COOPERATIVE),
        case(configs.PINGPONG),
        case(configs.SWAPPED_PAIRS),
        rare("128x16-pingpong-c1x2-swap"),
        rare("128x208-pingpong-c2x1"),
        rare(configs.AMPERE),
        rare("128x32-multistage-swap"),
    ],
)
def test_pairs(config, form):
    pairs = 139 if isinstance(form, str) else form * (140 // form + 1)
    with device_for(config) as device:
        check(device, config, operand(18, 72), paired_weights(form, pairs, 72))


@pytest.mark.parametrize(("form", "pairs"), [("separate", 139), ("concatenated", 136), (64, 192)])
@pytest.mark.parametrize(
    "config", [rare(configs.COOPERATIVE), rare("128x192-pingpong"), rare(configs.AMPERE)]
)
def test_pairs_contiguous_along_n(config, form, pairs):
    with device_for(config) as device:
        check(device, config, operand(18, 72), paired_weights(form, pairs, 72, k_major=False))


@pytest.mark.parametrize(
    "config",
    [
        case(configs.SERIAL_SPLIT),
        case(configs.STREAM_K),
        case(replace(configs.SWAPPED, split_k=4)),
        rare("128x256-cooperative-c2x1-stream"),
        rare("128x256-cooperative-c2x1-serial2"),
    ],
)
def test_splits_in_the_kernel_really_split_and_repeat_bit_for_bit(config):
    generator = np.random.default_rng(0)
    a, b = operand(10, 1736), operand(700, 1736)
    for each in (a, b):
        each[...] = generator.standard_normal(each.shape)
    results = []
    for seed in range(3):
        sm_count = 4 if config.split == "stream" else 24  # Serial slices must fit one wave.
        with device_for(config, mode="shuffled", seed=seed, sm_count=sm_count) as device:
            results.append(run_product(device, config, a, [b]))
    np.testing.assert_allclose(results[0].sums, expected(a, [b]), atol=1e-3)
    for result in results:
        assert result.counters.any()  # They count the K tiles that were handed on.
        assert_array_equal(result.sums, results[0].sums)


@pytest.mark.parametrize("seed", range(6))
def test_stream_k_covers_any_shape(seed):
    m, n, k, sm_count, batch = np.random.default_rng(seed).integers(1, (300, 500, 1300, 12, 3))
    a, b = operand(int(m), int(k), batch=int(batch)), operand(int(n), int(k), seed=1)
    with open_device(sm_count=int(sm_count)) as device:
        check(device, configs.STREAM_K, a, [b])


def test_more_serial_slices_than_k_tiles(device):
    config = replace(configs.SERIAL_SPLIT, split_k=50)
    check(device, config, operand(9, 130), [operand(9, 130, seed=1)])


@pytest.mark.parametrize("tile", [case(configs.PINGPONG), case(configs.AMPERE)])
def test_parallel_slices_each_cover_their_share_of_k(tile):
    config = replace(tile, split_k=3, split="parallel")
    a, b = operand(20, 330, batch=2), operand(136, 330, seed=1)
    with device_for(config) as device:
        result = check(device, config, a, [b])
    for index, start in enumerate(range(0, 330, 128)):
        share = np.s_[..., start : start + 128]
        assert_array_equal(result.slices[:, index], expected(a[share], [b[share]]))


GROUPED = [
    case("64x128-pingpong", 1),
    rare("128x256-cooperative-c1x2", 2),
    rare(configs.AMPERE, 1),
]


@pytest.mark.parametrize(("config", "halves"), GROUPED)
@pytest.mark.parametrize(
    ("offsets", "ends"),
    [
        ([0, 150, 150, 151, 300], [0, 150, 150, 151, 300]),
        ([10, 20, 30, 40, 50], [10, 20, 30, 40, 50]),
        ([0, 0, 0, 0, 0], [0, 0, 0, 0, 0]),
        ([-5, 90, 40, 2**31 - 1, 7], [0, 90, 90, 300, 300]),
    ],
    ids=["empty groups", "rows left over", "no rows", "bad offsets"],
)
def test_groups(config, halves, offsets, ends):
    a = operand(300, 72)
    a[:, ends[-1] :] = np.nan  # Rows of no group give zeros, whatever they hold.
    weights = [operand(136, 72, batch=5, seed=1 + half) for half in range(halves)]
    wanted = np.zeros((1, halves, 300, 136))
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        wanted[:, :, rows] = expected(a[:, rows], [w[group, None] for w in weights])
    with device_for(config, mode="shuffled") as device:
        assert_array_equal(run_product(device, config, a, weights, offsets).sums, wanted)


@pytest.mark.parametrize(
    ("config", "halves"),
    [
        case("128x128-cooperative", 1),
        rare("128x256-cooperative-c1x2", 2),
        rare(configs.AMPERE, 2),
    ],
)
def test_array_items_of_any_sizes_share_a_launch(config, halves):
    sizes = [(1, 1, 1), (260, 136, 200), (5, 300, 17), (128, 128, 64), (130, 8, 400)]
    items = [
        (operand(m, k, seed=m), [operand(n, k, seed=half) for half in range(halves)])
        for m, n, k in sizes
    ]
    with device_for(config, mode="shuffled") as device:
        for sums, item in zip(run_array(device, config, items), items, strict=True):
            assert_array_equal(sums, expected(*item))
