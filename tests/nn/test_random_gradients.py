"""Gradients of seeded random programs."""

import numpy as np
import pytest
import torch

import cutlass_fuse as cf
from cutlass_fuse.runtime import using_emulation
from cutlass_fuse.runtime.torch_adapter import from_numpy
from support.configs import PINGPONG
from support.gradients import results_and_gradients, widened
from support.random_programs import Program


def arguments_of(program, convert):
    values = program.arguments.values()
    return [convert(from_numpy(x)) if isinstance(x, np.ndarray) else x for x in values]


def assert_close(found, expected, tolerance, program):
    """Some gradients are zero only by cancellation, so errors count against the largest one."""
    expected = list(map(widened, expected))
    scale = max(x.abs().max() for x in expected if x.is_floating_point())
    for one, other in zip(map(widened, found), expected, strict=True):
        assert (one - other).abs().max() <= tolerance * scale, str(program)


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 1500), marks=pytest.mark.exhaustive)]
)
def test_against_torch(seeds):
    for program in map(Program, seeds):
        program.text = program.text.replace(".float()", ".double()")
        function, args = program.function(), arguments_of(program, widened)
        found = results_and_gradients(cf.fuse(function), args)
        assert_close(found, results_and_gradients(function, args), 1e-10, program)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(3, 60))]
)
def test_kernels_against_numpy(device, seed):
    program = Program(seed)
    fused = cf.fuse(program.function()).with_config(PINGPONG)
    found = results_and_gradients(fused, arguments_of(program, device.tensor))
    with using_emulation(None):
        expected = results_and_gradients(fused, arguments_of(program, torch.clone))
    assert_close(found, expected, 2**-6, program)
