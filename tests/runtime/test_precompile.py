"""After `precompile`, no call in the range needs a kernel that it did not build."""

import pytest

import cutlass_fuse as cf
from cutlass_fuse import compiler, runtime  # noqa: F401  # It must import the real compiler.
from cutlass_fuse.compiler import toolchain
from support.reference import exact, matches, random_array


def bf16(*shape, strides=None):
    return cf.TensorSpec(shape, "bf16", strides)


def swiglu(x, w):
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return cf.silu(gate) * up


def with_sums(x, w, r):
    y = x @ w.T + r
    return y, y.float().sum(0), (y.float() ** 2).sum(-1)


CASES = {
    "bias": (
        lambda x, w, b: cf.gelu(x @ w.T + b),
        lambda m: (bf16(m, 768), bf16(3072, 768), bf16(3072)),
    ),
    "swiglu": (swiglu, lambda m: (bf16(m, 4096), bf16(28672, 4096))),
    "down": (
        lambda x, w, r: x @ w.T + r,
        lambda m: (bf16(m, 14336), bf16(4096, 14336), bf16(m, 4096)),
    ),
    "sums": (with_sums, lambda m: (bf16(m, 512), bf16(512, 512), bf16(m, 512))),
    "softmax": (lambda x, w: cf.softmax(x @ w.T, -1), lambda m: (bf16(m, 256), bf16(1000, 256))),
    "transposed": (lambda x, w: (x.T @ w.T).T, lambda m: (bf16(256, m), bf16(512, 256))),
}


@pytest.fixture
def built(monkeypatch):
    """The code that would have been compiled: (template, visitor) pairs, and passes' sources."""
    found = set()
    monkeypatch.setattr(compiler, "build_gemm", lambda *code: found.add(code))
    monkeypatch.setattr(compiler, "build_kernel", lambda source, arch: found.add(source))
    return found


def assert_nothing_is_new(function, calls, built, arch="sm_90a"):
    before = set(built)
    for args in calls:
        for kernel in function.plan(*args, arch=arch).kernels:
            _ = kernel.binary
        assert built == before, f"{args[0]} needs a kernel that was not built"


def check(name, sizes, built, arch="sm_90a"):
    sizes = list(sizes)
    formula, arguments = CASES[name]
    function = cf.fuse(formula)
    count = function.precompile(*arguments(512), m=sizes, arch=arch)
    assert count == len(built)
    assert len({code[0] for code in built if isinstance(code, tuple)}) <= 6 or name == "transposed"
    assert_nothing_is_new(function, map(arguments, sizes), built, arch)


@pytest.mark.parametrize("name", ["down", "sums"])
def test_a_sample_of_the_range(name, built):
    check(name, [*range(1, 20), *range(20, 4097, 37), *range(128, 4097, 192)], built)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", CASES)
def test_the_whole_range(name, arch, built):
    check(name, range(1, 4097), built, arch)


def test_rows_that_are_batch_and_sequence(built):
    function = cf.fuse(lambda x, w, scale: x @ w.T * scale[:, None])
    function.precompile(
        bf16(4, 256, 256), bf16(256, 256), bf16(256), m=range(1, 257), arch="sm_90a"
    )
    shapes = [(1, 1), (1, 77), (1, 256), (4, 3), (4, 64), (31, 1)]
    assert_nothing_is_new(
        function, [(bf16(b, s, 256), bf16(256, 256), bf16(s)) for b, s in shapes], built
    )


def test_the_layout_of_out_counts(built):
    function = cf.fuse(lambda x, w: x @ w.T)
    function.precompile(bf16(8, 64), bf16(64, 64), out=bf16(8, 64, strides=(67, 1)), m=range(1, 17))
    before = set(built)
    for out, is_known in (
        (bf16(5, 64, strides=(134, 2)), False),
        (bf16(5, 64, strides=(67, 1)), True),
    ):
        (gemm,) = function.plan(bf16(5, 64), bf16(64, 64), out=out).kernels
        assert ((gemm.template, gemm.visitor.source) in before) == is_known


def test_real_calls_then_compile_nothing(device, monkeypatch):
    function = cf.fuse(lambda x, w: cf.relu(x @ w.T))
    x, w = random_array((16, 64)), random_array((64, 64), seed=1)
    function.precompile(x, w, m=range(1, 17))
    monkeypatch.setattr(toolchain, "assemble", lambda *_: pytest.fail("it compiled"))
    for rows in (1, 7, 16):
        assert matches(device.run(function, x[:rows], w), (exact(x[:rows]) @ exact(w).T).clip(0))


@pytest.mark.parametrize(
    ("formula", "m", "message"),
    [
        (lambda x, w: x + w, range(1, 9), "no product"),
        (lambda x, w: x @ w, range(10**12), "more than"),
        (lambda x, w: x @ w, [-1], "negative"),
    ],
)
def test_refusals(formula, m, message):
    with pytest.raises(cf.FusionError, match=message):
        cf.fuse(formula).precompile(bf16(64, 64), bf16(64, 64), m=m)
