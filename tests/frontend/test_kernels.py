"""Traced programs as compiled kernels."""

import numpy as np
import pytest

import cutlass_fuse as cf
from support.configs import COOPERATIVE, PINGPONG
from support.programs import assert_one_gemm, check, operands
from support.random_programs import Program
from support.reference import exact, matches, random_array
from support.tracing import per_element

QUICK_SEEDS = 32


def pieces(y, s):
    if y > 1:
        z = 2 * y - 1
    elif y > -1:
        z = y * abs(y)
    else:
        return -1 + s * (y + 1)
    return z


def newton(y, s):
    a = y * y + s
    root = a * 1
    while abs(root * root - a) > 1e-6 * a:
        root = 0.5 * (root + a / root)
    return root


def horner(y, n):
    total = 0
    for i in cf.range(n):
        total = total * 0.5 + y / (i + 1)
    return total


def doubles_where_positive(y, s):
    """It would never end on padding, or on the other side of the branch."""
    if y > 0:
        while y < 1:
            y = y * 2
    return cf.sin(cf.log2(abs(y)) * 6.283185307179586) * s  # The same if a step is added or lost.


@pytest.mark.parametrize(
    ("epilogue", "numbers"),
    [
        (pieces, (0.5, 3.0)),
        (newton, (1.0, 2.5)),
        (horner, (0, 1, 7)),
        (doubles_where_positive, (1.0,)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_control_flow_runs_inside_the_visitor(device, epilogue, numbers):
    x, w = operands(130, 136)
    if epilogue is doubles_where_positive:  # Sums of these are exact, and never 0.
        x, w = (np.sign(exact(a)).astype(a.dtype) for a in (x, w))
        x, w[:, 0] = x / x.dtype.type(64), 0.5
    fused = cf.fuse(lambda x, w, n: epilogue((x @ w.T).float(), n)).with_config(PINGPONG)
    product = exact(x) @ exact(w).T
    for number in numbers:
        assert matches(device.run(fused, x, w, number), per_element(epilogue, product, number))
    plans = [device.plan(fused, x, w, number) for number in numbers]
    assert_one_gemm(plans[0])
    assert len({plan.kernels[0].source for plan in plans}) == 1


def test_a_loop_with_a_count_for_each_row(device):
    x, w = operands(72, 40)
    counts = np.abs(random_array((72, 1), "i32")) % 5
    fused = cf.fuse(lambda x, w, n: horner((x @ w.T).float(), n)).with_config(PINGPONG)
    assert matches(
        device.run(fused, x, w, counts), per_element(horner, exact(x) @ exact(w).T, counts)
    )
    assert_one_gemm(device.plan(fused, x, w, counts))


def test_names_and_syntax_reach_the_kernel(device):
    def epilogue(C, D, float, größe):
        acc = C @ D.T + float
        acc *= acc
        acc[:, 1::2] = -acc[:, ::2]
        return cf.gelu(acc * größe, approximate="tanh"), acc.sum(dim=0)

    assert check(device, epilogue, *operands(72, 40), random_array(40), 0.5, config=PINGPONG).gemms


def agrees(program, run):
    results = run(*program.arguments.values())
    try:
        return matches(results, program.reference(), slack=2**-13)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{program}") from None


def test_random_programs_in_the_evaluator():
    for program in map(Program, range(200)):
        assert agrees(program, cf.fuse(program.function()))


@pytest.mark.parametrize(
    "seed",
    [
        *range(QUICK_SEEDS),
        *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(QUICK_SEEDS, 600)),
    ],
)
def test_random_programs_as_kernels(device, seed):
    program = Program(seed)
    fused = cf.fuse(program.function()).with_config([PINGPONG, COOPERATIVE][seed % 2])
    assert agrees(program, lambda *args: device.run(fused, *args))
