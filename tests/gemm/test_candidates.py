"""Choosing configs, which compiles nothing."""

from dataclasses import replace

import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.candidates import accepts, can_pair, candidates, check, default_config
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.cost import estimate_seconds
from cutlass_fuse.gemm.problem import EpilogueCost, GemmUniversalMode, Matrix
from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.gemm.template import template_for
from cutlass_fuse.gemm.tiling import slices, tile_counts
from cutlass_fuse.launch import Buffer, Pointer
from support import configs
from support.products import described

H100, A100 = target_for("sm_90a"), target_for("sm_80")
LIGHT = EpilogueCost(instructions=1, bytes_stored=2)
HEAVY = EpilogueCost(instructions=25, bytes_stored=2)


@pytest.mark.parametrize(
    "text",
    [
        "128x256-cooperative",
        "192x128-pingpong-c1x2-s3-r2m",
        "128x16-cooperative-r1-swap-serial4",
        "128x128-cooperative-stream",
        "128x32-multistage-swap-parallel1",
    ],
)
def test_configs_print_as_they_parse(text):
    assert str(TileConfig.parse(text)) == text
    assert TileConfig.parse(f" {text.upper()}\n") == TileConfig.parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("128x256", "not a tile config"),
        ("128x256-warp", "schedule must be one of"),
        ("128x256-pingpong-c3x1", "cluster must be one of"),
        ("0x256-pingpong", "m must be a positive"),
        ("128x128-cooperative-stream4", "chooses its own slices"),
    ],
)
def test_malformed_configs_are_refused(text, message):
    with pytest.raises(FusionError, match=message):
        TileConfig.parse(text)


@pytest.mark.parametrize(
    ("text", "target", "fields", "reason"),
    [
        ("128x128-pingpong", A100, {}, "must be multistage"),
        ("128x128-multistage", H100, {}, "cooperative or pingpong"),
        ("64x128-cooperative", H100, {}, "multiple of 128"),
        ("256x256-cooperative", H100, {}, "do not fit in registers"),
        ("128x256-cooperative", H100, {"dtype": "e4m3"}, "do not fit in registers"),
        ("128x256-cooperative-s5", H100, {}, "too little shared memory"),
        ("128x128-pingpong-serial2", H100, {}, "need the cooperative"),
        ("128x16-cooperative-swap", H100, {"paired": True}, "both members of a pair"),
        ("128x128-cooperative-stream", H100, {"in_array": True}, "do not split K"),
        ("256x128-multistage-s5", target_for("sm_86"), {}, "shared memory"),
        ("128x128-multistage", A100, {"dtype": "e4m3"}, "do not multiply"),
    ],
)
def test_illegal_configs_are_refused_with_the_reason(text, target, fields, reason):
    with pytest.raises(FusionError, match=reason):
        check(TileConfig.parse(text), described(512, 512, 512, **fields), target)


def test_architectures():
    assert target_for("SM_90") == H100
    assert not target_for("sm_120a").is_hopper
    with pytest.raises(FusionError, match="too old"):
        target_for("sm_75")
    with pytest.raises(FusionError, match="unknown GPU"):
        target_for("gfx942")


def matrix(stride, k_stride, dtype=DType.bf16, offset=0, **fields):
    base = Pointer(Buffer("x", dtype, "input", 0, 256, 0), offset)
    return Matrix(base, stride, k_stride, **fields)


@pytest.mark.parametrize(
    ("operand", "extent", "reason"),
    [
        (matrix(24, 1), 40, None),
        (matrix(1, 40), 40, None),
        (matrix(17, 1), 1, None),
        (matrix(2**31, 1), 40, None),
        (matrix(17, 1), 40, "34 bytes"),
        (matrix(0, 1), 40, "0 bytes"),
        (matrix(-24, 1), 40, "-48 bytes"),
        (matrix(24, 1, offset=2), 40, "16-byte boundary"),
        (matrix(24, 1, batch_stride=961), 40, "1922 bytes"),
        (matrix(48, 2), 40, "neither of its axes"),
        (matrix(1, 48, DType.i8), 40, "along K only"),
        (matrix(1, 256, run=32, run_stride=64), 128, "runs of 32"),
        (matrix(1, 256, run=1, run_stride=2), 128, "neither of its axes"),
    ],
)
def test_operands_read_in_place(operand, extent, reason):
    found = accepts(operand, extent, 17, 2, H100)
    assert found is None if reason is None else reason in found


def test_groups_start_at_any_row_so_their_rows_run_along_k():
    assert accepts(matrix(24, 1), 40, 17, 1, H100, in_groups=True) is None
    assert "any row" in accepts(matrix(1, 40), 40, 17, 1, H100, in_groups=True)


def test_cp_async_offsets_have_a_reach():
    assert accepts(matrix(2**31, 1), 16, 64, 1, A100) is None
    assert "64 GiB" in accepts(matrix(2**31, 1), 17, 64, 1, A100)


def test_weights_that_cannot_share_a_tile():
    def reason(first, second):
        return can_pair(replace(described(8, 96, 64), b=(first, second)), H100)

    assert reason(matrix(64, 1), matrix(128, 1)) is None
    assert "transposed" in reason(matrix(64, 1), matrix(1, 48))
    assert "dtype" in reason(matrix(64, 1), matrix(64, 1, DType.f16))
    assert "runs of 12" in reason(*[matrix(64, 1, run=12, run_stride=1536)] * 2)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_86", "sm_120"])
def test_every_product_has_legal_candidates(arch):
    generator, target = np.random.default_rng(0), target_for(arch)
    offsets = Pointer(Buffer("offsets", DType.i32, "input", 0, 4, 0))
    dtypes = ["bf16", "f32", "i8"] + ["e4m3"] * (target.capability >= 89)
    for _ in range(200):
        m, n, k = (int(2**power) for power in generator.uniform(0, 16, 3))
        fields = [{}, {"batch": 5}, {"in_array": True}, {"batch": 5, "offsets": offsets}]
        product = described(
            *(m, 2 * n, k, str(generator.choice(dtypes))),
            paired=bool(generator.integers(2)),
            **fields[generator.integers(4)],
        )
        found = candidates(product, HEAVY, target)
        assert found[0] == default_config(product, HEAVY, target)
        assert len(set(found)) == len(found)
        for config in found:
            check(config, product, target)
            assert 0 < estimate_seconds(product, config, HEAVY, target) < 1000


@pytest.mark.parametrize("target", [H100, A100], ids=lambda target: target.arch)
@pytest.mark.parametrize(
    ("n", "k", "paired"), [(28672, 4096, True), (4096, 14336, False), (768, 1024, False)]
)
def test_six_instantiations_serve_every_m(target, n, k, paired):
    products = (described(m, n, k, paired=paired) for m in range(1, 4097))
    used = {template_for(each, default_config(each, LIGHT, target), target) for each in products}
    assert len(used) <= 6


@pytest.mark.parametrize("m", [1, 16, 64])
@pytest.mark.parametrize(("n", "k", "paired"), [(28672, 4096, True), (4096, 14336, False)])
def test_decode_keeps_the_sms_busy(m, n, k, paired):
    product = described(m, n, k, paired=paired)
    config = default_config(product, LIGHT, H100)
    tiles_m, tiles_n = tile_counts(product, config)
    assert config.swap
    assert 100 <= tiles_m * tiles_n * config.split_k <= 132


def test_a_heavy_epilogue_hides_behind_pingpong():
    assert default_config(described(8192, 8192, 8192), LIGHT, H100) == configs.COOPERATIVE
    assert default_config(described(16384, 3072, 768), HEAVY, H100).schedule == "pingpong"


def test_pairs_with_full_tile_inputs_keep_registers_free():
    product = described(16384, 3072, 768, paired=True)
    assert default_config(product, HEAVY, H100).m == 192
    assert default_config(product, replace(HEAVY, tile_loads=2), H100).m == 128


@pytest.mark.parametrize("m", [8, 512])
def test_forced_splits(m):
    product, parallel = described(m, 512, 8192), GemmUniversalMode.GemmSplitKParallel

    def splits(target, *forced):
        return {(each.split, each.split_k) for each in candidates(product, LIGHT, target, *forced)}

    assert splits(H100, None, 3) == {("serial", 3)}
    assert splits(H100, None, 1) == splits(A100, GemmUniversalMode.Gemm) == {("serial", 1)}
    assert splits(H100, parallel, 5) == splits(A100, None, 5) == {("parallel", 5)}
    assert all(split == "parallel" and count > 1 for split, count in splits(H100, parallel))
    with pytest.raises(FusionError, match="need Hopper"):
        splits(A100, GemmUniversalMode.Gemm, 3)
    with pytest.raises(FusionError, match="Invalid"):
        splits(H100, GemmUniversalMode.Invalid)


@pytest.mark.parametrize(("k_tiles", "asked", "real"), [(1, 4, 1), (9, 4, 3), (8, 4, 4), (7, 9, 7)])
def test_no_parallel_slice_is_empty(k_tiles, asked, real):
    config = replace(configs.PARALLEL_SPLIT, split_k=asked)
    assert slices(described(8, 8, 64 * k_tiles), config) == real


def test_a_forced_serial_split_takes_a_tile_whose_slices_all_fit():
    function = cf.fuse(lambda x, w: x @ w.T, split_k=4, mode=cf.GemmUniversalMode.Gemm)
    specs = cf.TensorSpec((256, 4096), "bf16"), cf.TensorSpec((4096, 4096), "bf16")
    plan = function.plan(*specs, arch="sm_90a")
    assert str(plan.gemms[0].config) == "128x256-cooperative-c2x1-serial4" and not plan.notes
