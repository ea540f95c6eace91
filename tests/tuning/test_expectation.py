"""The tuner's verdict on a sample: right kernels pass, and a wrong part does not."""

from contextlib import ExitStack

import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse.ir.sampling import sample
from cutlass_fuse.tuning.checker import Checker
from cutlass_fuse.tuning.expectation import Expectation
from cutlass_fuse.tuning.scratch import Scratch
from support.configs import PINGPONG
from support.planting import planted


@pytest.mark.parametrize("wrong", [np.s_[-1], np.s_[:, 3], np.s_[8:10, 8:10], np.s_[::3, ::5]])
def test_rounding_and_a_few_flips_agree_and_a_wrong_part_does_not(wrong):
    exact = np.random.default_rng(0).standard_normal((600, 400)) + 4
    exact[0, :2] = np.nan, np.inf
    x, nudged = (array.astype(cf.DType.bf16.numpy) for array in (exact, exact * -1.002))
    (value,) = cf.fuse(lambda x: -x).fusion(x).outputs
    expected = Expectation(sample(value, (None, None)), lambda *_: x)
    nudged[5::25, 5::20] = 0
    assert expected.disagreement(nudged) is None
    nudged[wrong] = 0
    assert "are wrong" in expected.disagreement(nudged)


def fault_of(device, epilogue, dtype="bf16", **options):
    function = cf.fuse(lambda x, w: epilogue(x @ w.T), **options).with_config(PINGPONG)
    problem = function.problem(cf.TensorSpec((392, 64), dtype), cf.TensorSpec((264, 64), dtype))
    plan = problem.plan(device.target)
    with ExitStack() as stack:
        scratch = Scratch(stack, problem, plan.outputs, device.raw)
        return Checker(scratch).fault(scratch.load(plan))


HIDING = {
    "mask": lambda y: y.masked_fill(cf.arange(264) > cf.arange(392)[:, None], -1e9),
    "exp": lambda y: (5 * y).exp(),
    "logsumexp": lambda y: y.float().logsumexp(-1) + 8,
}


@pytest.mark.device(tensor_core_rounding=True)
@pytest.mark.parametrize("name", HIDING)
def test_large_values_do_not_hide_a_wrong_tile(device, name):
    assert fault_of(device, HIDING[name]) is None
    with planted({"wrong-tile": PINGPONG}):
        assert "against NumPy" in fault_of(device, HIDING[name])


MAGNIFYING = {
    "sin": lambda y: (30 * y).sin(),
    "quantise": lambda y: (40 * y).round().clamp(-127, 127).to(cf.int8),
    "count": lambda y: (y > 0).sum(-1),
    "cancel": lambda y: (y - y.mean(-1, keepdim=True)).sum(-1),
    "tail": lambda y: 1e4 * cf.gelu(4 * y - 4),
}


@pytest.mark.device(tensor_core_rounding=True)
@pytest.mark.parametrize("name", MAGNIFYING)
def test_a_function_that_magnifies_rounding_is_not_called_wrong(device, name):
    assert fault_of(device, MAGNIFYING[name], "f32", allow_tf32=True) is None
