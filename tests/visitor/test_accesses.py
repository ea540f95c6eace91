"""Every way that an element travels between a visitor's registers and memory."""

import numpy as np
import pytest

from cutlass_fuse.emitters.visitor_access import place_in_box
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.ir.index import ZERO
from support.configs import AMPERE, COOPERATIVE, PINGPONG, SWAPPED, SWAPPED_PAIRS
from support.devices import open_device
from support.epilogues import Bench

on_ampere = pytest.mark.device(arch="sm_80")


def calls(source):
    """How many accesses go by TMA and how many directly: loads, then stores."""
    return [
        source.count(f"{name}<")
        for name in ("read_box", "load_fragment", "write_box", "store_fragment")
    ]


def mixed_operands(bench):
    """One operand of each class."""
    scale = bench.load(bench.batch * bench.shape[1] + bench.row, "f32")
    tile = bench.load(bench.rows())
    return bench.acc * scale + bench.load(bench.column) * bench.load(ZERO, "f32") + tile


@pytest.mark.parametrize("config", [COOPERATIVE, PINGPONG, SWAPPED, AMPERE], ids=str)
@pytest.mark.parametrize("n", [136, 131])
def test_operands_of_each_class_on_a_ragged_batch(config, n):
    bench = Bench(37 if config.swap else 130, n, batch=2)
    bench.store(bench.rows(), mixed_operands(bench))
    with open_device("sm_80" if config is AMPERE else "sm_90a") as device:
        source = bench.check(device, config)
    boxed = n % 8 == 0 and config in (COOPERATIVE, PINGPONG)
    assert calls(source) == ([1, 0, 1, 0] if boxed else [0, 1, 0, 1])


@pytest.mark.parametrize("config", [PINGPONG, AMPERE], ids=str)
@pytest.mark.parametrize("dtypes", ["f32 f16", "e4m3 e5m2", "i64 i8", "i32 i16 u8 bool"])
def test_every_dtype_is_loaded_and_stored(config, dtypes):
    bench = Bench(70, 144)
    for dtype in dtypes.split():
        value = bench.load(bench.rows(), dtype).to("f32") + bench.load(bench.column, dtype).to(
            "f32"
        )
        value = value + bench.load(bench.row, dtype).to("f32") + bench.acc
        bench.store(
            bench.rows(),
            (value * value if dtype == "bool" else value).to("i32").to(dtype),
            dtype=dtype,
        )
    with open_device("sm_80" if config is AMPERE else "sm_90a") as device:
        source = bench.check(device, config)
    assert ("write_box" in source) == (config is PINGPONG)


@pytest.mark.parametrize(
    ("stride", "alignment", "n", "width"),
    [(136, 16, 136, 8), (136, 8, 136, 4), (134, 16, 134, 2), (136, 2, 136, 1), (136, 16, 131, 8)],
)
@on_ampere
def test_direct_accesses_are_as_wide_as_alignment_allows(device, stride, alignment, n, width):
    bench = Bench(70, n)
    value = bench.acc + bench.load(bench.rows(stride), alignment=alignment)
    bench.store(bench.rows(stride), value, alignment=alignment)
    assert f"bf16, {width}," in bench.check(device, AMPERE)


def test_a_corner_of_a_larger_matrix_leaves_the_rest_untouched(device):
    bench = Bench(100, 104)
    corner = bench.rows(320) + 8
    bench.store(corner, bench.acc + bench.load(corner))
    assert calls(bench.check(device, COOPERATIVE)) == [1, 0, 1, 0]


def test_a_row_that_ends_inside_16_bytes_is_loaded_but_not_stored_by_tma(device):
    bench = Bench(100, 131)
    bench.store(bench.rows(136), bench.acc + bench.load(bench.rows(136)))
    assert calls(bench.check(device, PINGPONG)) == [1, 0, 0, 1]


@pytest.mark.parametrize(("sequence", "boxed"), [(64, True), (40, False)])
def test_heads_are_stored_by_tma_unless_a_box_would_straddle_sequences(device, sequence, boxed):
    bench = Bench(3 * sequence, 5 * 32)
    (entry, place), (head, within) = divmod(bench.row, sequence), divmod(bench.column, 32)
    cosine = bench.load(place * 32 + within, "f32")
    bench.store(((entry * 5 + head) * sequence + place) * 32 + within, bench.acc * cosine)
    assert calls(bench.check(device, PINGPONG)) == ([1, 0, 1, 0] if boxed else [0, 1, 0, 1])


@pytest.mark.parametrize("config", [COOPERATIVE, PINGPONG, SWAPPED], ids=str)
def test_transposed_operands(device, config):
    bench = Bench(72, 137)
    transposed = bench.column * 72 + bench.row
    value = bench.acc + bench.load(transposed)
    bench.store(transposed, value)
    bench.store(transposed, value, dtype="f32")
    assert calls(bench.check(device, config)) == ([1, 0, 2, 0] if config.swap else [1, 0, 1, 1])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_boxes_are_moved_eight_columns_at_a_time(device, is_transposed):
    bench = Bench(72, 136)
    address = bench.column * 72 + bench.row if is_transposed else bench.rows()
    bench.store(address, bench.acc + bench.load(address))
    bench.reduce("sum", bench.acc, 1, 8)
    assert calls(bench.check(device, PINGPONG)) == [1, 0, 1, 0]


@pytest.mark.parametrize("config", [COOPERATIVE, SWAPPED_PAIRS], ids=str)
def test_pairs_are_gated_rotated_and_interleaved(device, config):
    bench = Bench(20 if config.swap else 130, 192, paired=True)
    first, second = bench.acc + bench.load(bench.column), bench.other * bench.load(bench.row)
    bench.store(bench.rows(), first * second)
    head, within = divmod(bench.column, 64)
    halves = bench.row * 384 + head * 128 + within
    rotated = bench.output(bench.shape[1] * 384, "bf16")
    bench.store(halves, first - second, into=rotated)
    bench.store(halves + 64, first + second, into=rotated)
    bench.store(bench.rows() * 2, first, second)
    assert ("write_box" in bench.check(device, config)) != config.swap


@pytest.mark.parametrize("config", [PINGPONG, AMPERE], ids=str)
def test_interleaved_stores_of_each_size(config):
    bench = Bench(70, 72)
    first, second = bench.acc, bench.acc * 0.5 + 1
    for dtype, alignment in (("f32", 16), ("e5m2", 16), ("bf16", 4), ("bf16", 16)):
        bench.store(bench.rows() * 2, first, second, dtype=dtype, alignment=alignment)
    with open_device("sm_80" if config is AMPERE else "sm_90a") as device:
        bench.check(device, config)


@pytest.mark.parametrize(("sequence", "direct"), [(128, 0), (96, 1)])
def test_a_vector_for_each_sequence_is_fetched_once_if_no_tile_has_two(device, sequence, direct):
    bench = Bench(3 * sequence, 72)
    gate = bench.load(divmod(bench.row, sequence)[0] * 72 + bench.column)
    bench.store(bench.rows(), bench.acc * gate + gate.sin())
    assert calls(bench.check(device, COOPERATIVE)) == [0, direct, 1, 0]


def test_addresses_that_are_looked_up(device):
    bench = Bench(70, 72)
    order = bench.lookup(bench.load(bench.row, "i64", bench.random.permutation(70)), 70)
    columns = bench.lookup(bench.load(bench.column, "i32", bench.random.permutation(72)), 72)
    signs = bench.lookup((bench.acc > 0).to("i32"), 2)
    value = bench.acc + bench.load(order * 72 + bench.column) + bench.load(signs, "f32")
    value = value + bench.load(bench.row * 72 + columns) + bench.load(columns)
    bench.store(order * 72 + bench.column, value)
    bench.store(bench.row * 72 + columns, value)
    assert calls(bench.check(device, PINGPONG)) == [0, 1, 0, 1]


def test_positions_and_addresses_that_carry_between_digits(device):
    bench = Bench(70, 72)
    high, low = divmod(bench.rows() + 5, 35)
    value = bench.acc + bench.load(low * 150 + high) + bench.position(bench.column + 3).to("f32")
    far = bench.position(divmod(bench.rows(2**27), 1000)[1])
    bench.store(bench.rows(), value + far.to("f32"), dtype="f32")
    bench.check(device, PINGPONG)


def test_an_input_may_be_the_memory_of_an_output(device):
    for n in (264, 130):
        bench = Bench(200, n)
        residual = bench.load(bench.rows())
        bench.store(bench.rows(), bench.acc, into=residual)
        bench.store(bench.rows(), residual * 2)
        bench.check(device, COOPERATIVE)


def test_operands_beyond_shared_memory_go_directly(device):
    bench = Bench(70, 72)
    total = bench.acc
    for _ in range(5):
        total = total + bench.load(bench.rows(), "f32")
    for _ in range(12):
        total = total + bench.load(bench.column)
    bench.store(bench.rows(), total, dtype="f32")
    source = bench.check(device, COOPERATIVE)
    boxed, direct, *_ = calls(source)
    assert boxed > 0 < direct and 0 < source.count("read_columns") < 12


@pytest.mark.parametrize("config", [COOPERATIVE, AMPERE], ids=str)
def test_costly_row_and_column_formulas_are_not_repeated_for_each_element(config):
    bench = Bench(130, 136)
    scalar = bench.load(ZERO, "f32")
    column = (bench.load(bench.column) * scalar).sin()
    cheap = bench.position(bench.column).to("f32") * scalar
    bench.store(bench.rows(), (bench.acc * bench.load(bench.row).sin() + column) * scalar + cheap)
    with open_device("sm_80" if config is AMPERE else "sm_90a") as device:
        source = bench.check(device, config)
    assert "cf::sin" not in source[source.index("for (int k") :]


@pytest.mark.parametrize("config", [COOPERATIVE, PINGPONG], ids=str)
@pytest.mark.parametrize(
    "spans",
    [
        [(0, 256), (256, 256), (512, 40)],
        [(256, 72)],
        [(0, 100), (100, 92), (192, 320)],
        [(0, 512), (0, 64), (7, 300)],
    ],
    ids=["aligned", "with gaps", "straddling", "overlapping"],
)
def test_sections(device, config, spans):
    bench = Bench(200, 552)
    for number, span in enumerate(spans):
        bench.section(*span)
        value = bench.acc + bench.load(bench.column)
        bench.store(bench.rows(), value if number == 1 else value + bench.load(bench.rows()))
    assert "write_box" in bench.check(device, config)


def test_sections_of_a_swapped_tile(device):
    bench = Bench(9, 300)
    for span in ((0, 100), (100, 200)):
        bench.section(*span)
        bench.store(bench.rows(), mixed_operands(bench))
    bench.check(device, SWAPPED)


def test_grouped_tiles_stop_at_the_end_of_their_group(device):
    bench = Bench(300, 136, offsets=[5, 5, 170, 300])
    value = mixed_operands(bench)
    bench.store(bench.rows(), value)
    bench.reduce("sum", value, 1, 128)
    assert calls(bench.check(device, PINGPONG)) == [1, 0, 0, 1]


@pytest.mark.exhaustive
def test_integer_accumulators(device):
    bench = Bench(130, 144, dtype="i8")
    value = bench.acc * 1000003 - bench.load(bench.column, "i32")
    bench.store(bench.rows(), value, dtype="i32")
    bench.reduce("amax", value, 64, 1)
    bench.check(device, PINGPONG)


@pytest.mark.parametrize("box", [(64, 2, False), (32, 2, False), (16, 2, False), (64, 2, True)])
def test_each_matrix_of_a_box_lies_in_all_32_banks(box):
    warp, lane = np.indices((4, 32))
    places = eval(place_in_box(*box), {"warp": warp, "lane": lane})  # It reads the same in Python.
    assert (np.sort(places.reshape(-1, 8) % 128) == np.arange(0, 128, 16)).all()


def random_address(bench, is_store):
    """The digits of the row and of the column, permuted, padded and, for a load, repeated."""
    pick = bench.random.choice
    digits = []
    for index in (bench.batch, bench.row, bench.column):
        factors = [f for f in (8, 16, 24, 32, 64, 128) if f < index.extent]
        digits += divmod(index, int(pick(factors))) if factors and pick(2) else [index]
    last = [digits.pop(int(pick([-1, -1, -1, -2, -3])))]
    bench.random.shuffle(digits)
    address, stride = ZERO + int(pick([0, 0, 8, 1])), 1
    for digit in last + digits:
        if is_store or pick(5):
            address += digit * stride
            stride *= digit.extent + int(pick([0, 0, 0, 8, 1]))
    return address


EXTRA = [
    TileConfig.parse(text)
    for text in (
        "192x128-pingpong-c1x2",
        "128x208-pingpong-c2x1",
        "256x128-cooperative-c1x2",
        "128x64-cooperative-swap",
        "256x128-multistage",
    )
]


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(12, 150))]
)
def test_random_addresses(seed):
    random = np.random.default_rng(seed)
    configs = [COOPERATIVE, PINGPONG, PINGPONG, SWAPPED, AMPERE, *EXTRA * (seed >= 12)]
    config = configs[seed % len(configs)]
    m, n = (int(random.choice([1, 24, 64, 128, 130, 192, 256, 264])) for _ in range(2))
    bench = Bench(m, n, batch=int(random.integers(1, 3)), seed=seed)
    value = bench.acc
    for _ in range(random.integers(1, 3)):
        load, store = (str(random.choice(["bf16", "bf16", "f32", "e4m3"])) for _ in range(2))
        value = value + bench.load(random_address(bench, False), load)
        bench.store(random_address(bench, True), value, dtype=store)
    if config in EXTRA:
        kind = str(random.choice(["sum", "amax", "argmin", "logsumexp", "deviation"]))
        cell = [(1, config.n), (64, 1)][random.integers(2)]
        bench.reduce(kind, value, *cell[:: -1 if config.swap else 1])
    arch = "sm_80" if config.schedule == "multistage" else "sm_90a"
    with open_device(arch, mode="shuffled", seed=seed) as device:
        bench.check(device, config)


@pytest.mark.parametrize("config", [COOPERATIVE, AMPERE], ids=str)
def test_pairs_of_adjacent_columns(config):
    bench = Bench(70, 200, paired=True, adjacent=True)
    gated = (bench.acc + bench.load(bench.column)) * bench.other + bench.load(bench.rows())
    bench.store(bench.rows(), gated)
    bench.reduce("argmax", bench.other, 1, 64)
    with open_device("sm_80" if config is AMPERE else "sm_90a") as device:
        bench.check(device, config)
