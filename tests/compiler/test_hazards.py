"""The suites' SASS has none of the hazards in `support.sass`, and planted ones are found."""

import re

import pytest

import cutlass_fuse as cf
from cutlass_fuse.cli.workloads import load_suite
from cutlass_fuse.compiler import build_gemm, build_kernel
from support.sass import (
    Code,
    disassemble,
    early_arrivals,
    early_global_accesses,
    registers_past_budget,
)

SUITES = pytest.mark.parametrize("workload", load_suite("all"), ids=lambda workload: workload.name)


def assert_sound(kernel):
    code = Code(disassemble(kernel.cubin))
    # All is checked but the endless loop with which ptxas ends a kernel.
    assert len(code.states(None, lambda *_: None)) == kernel.resources.instructions - 1
    assert early_arrivals(code) == []
    assert registers_past_budget(code, kernel.resources.registers) == []
    assert not kernel.launch.dependent or early_global_accesses(code) == []


@SUITES
def test_the_suites(workload):
    for kernel in cf.fuse(workload.function).plan(*workload.arguments, arch="sm_90a").kernels:
        assert_sound(kernel)


@pytest.mark.exhaustive
@SUITES
def test_every_candidate_of_the_suites(workload):
    function = cf.fuse(workload.function)
    for config in function.candidates(*workload.arguments, arch="sm_90a"):
        assert_sound(function.with_config(config).plan(*workload.arguments, arch="sm_90a").gemms[0])


@pytest.fixture(scope="module")
def squared_error():
    """A plan whose GEMM has a TMA load in its epilogue, and no TMA store."""
    function = cf.fuse(lambda x, w, r: ((x @ w.T - r).float() ** 2).sum(-1))
    shapes = (4096, 768), (3072, 768), (4096, 3072)
    return function.plan(*(cf.TensorSpec(shape, "bf16") for shape in shapes), arch="sm_90a")


def test_loads_with_no_store(squared_error):
    for kernel in squared_error.kernels:
        assert_sound(kernel)


def test_loads_with_no_store_and_a_barrier():
    function = cf.fuse(lambda x, w, r: ((x @ w.T - r).float() ** 2).mean())
    shapes = (4096, 768), (3072, 768), (4096, 3072)
    plan = function.plan(*(cf.TensorSpec(shape, "bf16") for shape in shapes), arch="sm_90a")
    assert_sound(plan.gemms[0])


def test_without_its_fence_a_slot_is_released_early(squared_error):
    (gemm,) = squared_error.gemms
    binary = build_gemm(gemm.template, gemm.visitor.source.replace("fence_for_tma();", ""))
    assert early_arrivals(Code(disassemble(binary.cubin)))


def test_each_role_is_held_to_its_own_budget(squared_error):
    (gemm,) = squared_error.gemms
    listing = disassemble(gemm.cubin)

    def found(pattern, replacement):
        edited, count = re.subn(pattern, replacement, listing, count=1)
        assert count
        return registers_past_budget(Code(edited), gemm.resources.registers)

    # The producer gives up all but 40 registers, and the consumers then take 232.
    assert found(r"(DEALLOC\.CTAPOOL) 0x28", r"\1 0x8")
    assert found(r"(TRY_ALLOC\.CTAPOOL UP\d), 0xe8", r"\1, 0xa8")
    expecting = r"(SYNCS\.ARRIVE\.TRANS64 RZ, \S+) R\d+"  # Only the producer expects bytes.
    assert len(found(expecting, r"\1 R40")) == 1
    assert not found(expecting, r"\1 R39")
    accumulators = r"(HGMMA\.64x128x\S+) R\d+"  # 64 registers
    assert len(found(accumulators, r"\1 R176")) == 1
    assert not found(accumulators, r"\1 R168")


WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'


@pytest.mark.parametrize(
    ("body", "opcodes"),
    [
        (f"{WAIT} data[0] = data[n];", []),
        (f"int early = data[n]; {WAIT} data[0] = early;", ["LDG"]),
        (f"if (n) {WAIT} data[0] = 1;", ["STG"]),
        (f"for (int i = 0; i < n; ++i) {{ {WAIT} data[i] = 1; }} data[n] = 2;", ["STG"]),
    ],
    ids=["after the wait", "before it", "past a branch", "past a loop"],
)
def test_an_access_before_the_wait_is_found(body, opcodes):
    source = f'extern "C" __global__ void planted(int volatile* data, int n) {{ {body} }}'
    code = Code(disassemble(build_kernel(source, "sm_90a").cubin))
    assert [each.opcode for each in early_global_accesses(code)] == opcodes
