"""The plans of the benchmark workloads, at their real sizes."""

import math

import pytest

import cutlass_fuse as cf
from cutlass_fuse.cli.workloads import load_suite, make_workload


def plan_of(workload, arch="sm_90a"):
    return cf.fuse(workload.function).plan(*workload.arguments, arch=arch)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("workload", load_suite("all"), ids=lambda workload: workload.name)
def test_one_gemm_and_at_most_one_finishing_kernel(workload, arch):
    plan = plan_of(workload, arch)
    (gemm,) = plan.gemms
    assert len(plan.kernels[plan.kernels.index(gemm) + 1 :]) <= 1, plan
    assert not [note for note in plan.notes if "not fused" in note], plan


@pytest.mark.parametrize("workload", load_suite("decode"), ids=lambda workload: workload.name)
def test_decode_keeps_the_sms_busy(workload):
    (gemm,) = plan_of(workload).gemms
    assert gemm.config.swap
    assert math.ceil(gemm.problem.n / gemm.config.m) * gemm.config.split_k >= 100


@pytest.mark.parametrize(
    ("epilogue", "fingerprint"),
    [
        ("bias", "df173085d978d352"),
        ("residual", "41052a3c6ad3dad5"),
        ("swiglu", "25f6e23a5f3a860b"),
    ],
)
@pytest.mark.parametrize("size", [(4096, 768, 768), (300, 2048, 64)], ids=str)
def test_fingerprints_do_not_change(epilogue, fingerprint, size):
    """Stored winners are found by these. A new formula needs a migration of users' stores."""
    workload = make_workload(epilogue, [], {}).resized(dict(zip("mnk", size, strict=True)))
    assert plan_of(workload).gemms[0].fingerprint == fingerprint
