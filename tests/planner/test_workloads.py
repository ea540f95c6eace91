"""The plans of the benchmark workloads, at their real sizes."""

import math

import pytest

import cutlass_fuse as cf
from cutlass_fuse.cli.workloads import load_suite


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
