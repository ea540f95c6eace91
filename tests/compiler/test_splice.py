"""Splicing: what it carries over and refuses, and that it equals a compile in one piece."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutlass_fuse as cf
from cutlass_fuse import compiler
from cutlass_fuse.compiler import build, build_gemm, toolchain
from cutlass_fuse.compiler.ptx import Module
from cutlass_fuse.emitters.gemm import socketed_source
from cutlass_fuse.errors import CompileError
from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.gemm.template import template_for
from support import configs, plain_visitor
from support.devices import open_device
from support.products import described, expected, operand, run_product
from support.reference import exact, matches, random_array

TEMPLATE = template_for(described(8, 8, 8), configs.SWAPPED, target_for("sm_90a"))
PLAIN = plain_visitor.source(TEMPLATE)

SHARED_CONFIGS = [
    pytest.param(configs.PINGPONG, "sm_90a", id="pingpong"),
    pytest.param(configs.COOPERATIVE, "sm_90a", id="cooperative", marks=pytest.mark.exhaustive),
    pytest.param(configs.STREAM_K, "sm_90a", id="stream", marks=pytest.mark.exhaustive),
    pytest.param(configs.AMPERE, "sm_80", id="ampere", marks=pytest.mark.exhaustive),
]


def storing(expression, declarations=""):
    return declarations + PLAIN.replace("= acc[index];", f"= {expression};")


def test_tables_functions_and_local_memory_are_carried_over(device, monkeypatch):
    # sinf's slow path has a table in global memory and an array on the stack.
    source = storing(
        "wave(acc[index]) + steps[row % 3]",
        "__constant__ float steps[3] = {10, 20, 30};\n"
        "__device__ __noinline__ float wave(float x) { return sinf(x * 65536); }\n",
    ).replace("#pragma unroll", "#pragma unroll 1")
    monkeypatch.setattr(plain_visitor, "source", lambda template: source)
    a, b = operand(5, 64), operand(9, 64, seed=1)
    wanted = np.sin(expected(a, [b]) * 65536) + np.resize([10, 20, 30], 9)
    assert_allclose(run_product(device, configs.SWAPPED, a, [b]).sums, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (storing("staged[row] += acc[index]", "__shared__ float staged[128];"), "shared memory"),
        (storing('printf("%d", row)'), "vprintf is not defined"),
        (PLAIN + 'extern "C" __global__ void other() {}', "other is a kernel of its own"),
    ],
    ids=["shared", "external", "kernel"],
)
def test_what_cannot_be_carried_over_is_refused(source, message):
    with pytest.raises(CompileError, match=message):
        build_gemm(TEMPLATE, source)


def test_unknown_ptx_is_refused():
    with pytest.raises(CompileError, match=r"does not know this PTX: \.alias"):
        Module.parse(".version 9.0\n.target sm_80\n.address_size 64\n.alias a, b;\n")


def test_a_new_visitor_reuses_the_gemm(monkeypatch):
    build_gemm(TEMPLATE, PLAIN)
    build._socketed.cache_clear()
    monkeypatch.setattr(build.cache, "_write", lambda path, payload: None)
    monkeypatch.setattr(build, "_compile_cutlass", pytest.fail)
    binary = build_gemm(TEMPLATE, storing("acc[index] * 3"))
    assert "0f40400000" in binary.ptx
    assert not re.search(r"^(\.visible )?\.global", binary.ptx, re.MULTILINE)


def test_a_terminal_is_told_of_a_slow_compile(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(CompileError, match="stop here"):
        build._compile_cutlass(TEMPLATE, "#error stop here\n" + socketed_source(TEMPLATE))
    assert "compiling CUTLASS's 128x16 cooperative bf16 GEMM" in capsys.readouterr().err


def layer(x, w, b, r):
    y = cf.gelu(x @ w.T + b, approximate="tanh") + r
    return y, cf.sum(y * y, -1)


def layer_arguments():
    shapes = [(130, 72), (136, 72), (136,), (130, 136)]
    return [random_array(shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(("config", "arch"), SHARED_CONFIGS)
def test_one_piece_gives_the_same_bits(config, arch, monkeypatch):
    arguments = layer_arguments()
    results = {}
    for one_piece in "01":
        monkeypatch.setenv("CUTFUSE_ONE_PIECE", one_piece)
        with open_device(arch) as device:
            results[one_piece] = device.run(cf.fuse(layer).with_config(config), *arguments)
            assert ("wire_acc" in device.launches[0].ptx) == (one_piece == "0")
    assert matches(results["0"][0], layer(*map(exact, arguments))[0])
    for spliced, whole in zip(*results.values(), strict=True):
        assert_array_equal(spliced, whole)


@pytest.mark.parametrize(("config", "arch"), SHARED_CONFIGS)
def test_nvcc_builds_the_source_to_the_same_bits(config, arch, monkeypatch, tmp_path):
    """The parameters are packed for NVRTC's layout, so this holds the two layouts together too."""
    arguments = layer_arguments()
    with open_device(arch) as device:
        spliced = device.run(cf.fuse(layer).with_config(config), *arguments)
        kernel = device.launches[0]

    (tmp_path / "kernel.cu").write_text(kernel.source)
    command = [
        toolchain.executable("nvcc"),
        *toolchain.nvcc_flags(arch),
        "-c",
        "-keep",
        "kernel.cu",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (ptx,), (cubin,) = tmp_path.glob("*.ptx"), tmp_path.glob("*.cubin")
    binary = replace(kernel.binary, ptx=ptx.read_text(), cubin=cubin.read_bytes())

    monkeypatch.setattr(compiler, "build_gemm", lambda *_: binary)
    with open_device(arch) as device:
        results = device.run(cf.fuse(layer).with_config(config), *arguments)
        assert device.launches[0].binary is binary
    for ours, whole in zip(spliced, results, strict=True):
        assert_array_equal(ours, whole)
