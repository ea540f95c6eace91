"""Control flow on traced values, against Python running the same function on each element."""

import collections
import contextlib
import math

import numpy as np
import pytest
import torch

import cutlass_fuse as cf
from cutlass_fuse.ir.nodes import LoopOp
from support.tracing import agrees_with_torch, assert_same, per_element, randn

X = np.append(np.random.default_rng(0).normal(0, 2, 58), [0, 1]).reshape(6, 10)
Y = np.random.default_rng(1).normal(0, 2, 10)
SCALAR_FUNCTIONS = []


def scalar_function(function):
    SCALAR_FUNCTIONS.append(function)
    return function


@scalar_function
def chain(x, y):
    if x > 1:
        z = x * y
    elif x > 0:
        z = 3
    elif y > 0:
        z = -x
    else:
        z = 0.1
    return z + 1


@scalar_function
def expressions(x, y):
    a = x if -1 < x <= y < 2 else -y
    b = (x > 0 and y) or 7
    return a + b + ((not x) + (not x > y)) + (x > 0 or y > 0) * 2 + (1.0 if x else 2.0)


@scalar_function
def builtins(x, y):
    flags = any([x > 1, y > 1]) + 2 * all(v > 0 for v in (x, y))
    return max(x, y, 0.5) - min([x, 0]) + abs(y) + flags + int(x) + float(y > 0) + math.exp(x)


@scalar_function
def early_returns(x, y):
    if x < -1:
        return 0
    if x > 1:
        if y > 0:
            return y
        t = x * 2
    else:
        t = 5
    for step in (1, 2):
        if t * y > step * 4:
            return step
    return t + y


def _clip(value, limit=1):
    if abs(value) > limit:
        return limit, True
    return value, False


@scalar_function
def helpers(x, y):
    def twice(v):
        return v * 2 if v > 0 else v

    value, clipped = _clip(twice(x))
    return y if clipped else (lambda v: v if v > y else 0)(value)


@scalar_function
def changes_in_place(x, y):
    z = x + y
    if z > 0:
        z *= 2
        if y > 0:
            z -= 1
    else:
        z += y
    return z


@scalar_function
def newton(x, y):
    a = x * x + 1
    root = a * 1
    while abs(root * root - a) > 1e-9 * a:
        root = 0.5 * (root + a / root)
    return root


@scalar_function
def counts_steps(x, y):
    z, steps, total = abs(x) + 0.1, 0, 0
    while z < 10:
        z *= 2
        steps += 1
        total += y
    return z + steps + total


@scalar_function
def loop_only_in_its_branch(x, y):
    z = x * 1
    if z > 0:
        while z < 5:
            z = z * 2
    return z


@scalar_function
def breaks_and_continues(x, y):
    total, i = 0.0, 0
    while True:
        i += 1
        if i > abs(x) * 3:
            break
        if i % 2 == 0:
            continue
        total += i * y
    return total


@scalar_function
def unrolled_break(x, y):
    total = 0
    for i in range(5):
        if i > x:
            break
        if y > i:
            continue
        total = total + i + 1
    else:
        total = -total
    return total + i


@scalar_function
def returns_from_a_loop(x, y):
    z = abs(x) + 0.5
    while z < 20:
        z = z * 3
        if 6 < z < 9:
            return y
    return z


@scalar_function
def nested_loops(x, y):
    total = 0
    for i in cf.range(1, 4):
        z = abs(y) + 0.5
        while z < i * 3:
            z = z * 2
        for _ in cf.range(i):
            total = total + x * z
    return total


@scalar_function
def counts_per_element(x, y):
    a, b = 0, 1
    for _ in cf.range(int(abs(x) * 3), 0, -1):
        a, b = b, a + b
    return a


@scalar_function
def carries_containers(x, y):
    state = {"pair": (x, 1), "name": "same"}
    for i in cf.range(3, unroll=3):
        state = {"pair": (state["pair"][0] * y, state["pair"][1] + i), "name": "same"}
    return sum(state["pair"])


@scalar_function
def assigns_nonlocal(x, y):
    total = y

    def add(value):
        nonlocal total
        total = total + value

    if x > 0:
        add(x)
    with contextlib.nullcontext():
        if x > 2:
            return 0
    return total


@scalar_function
def changes_what_its_branch_made(x, y):
    if x > 0:
        steps, parts = iter([1, 2, 3]), collections.deque([y])
        parts.appendleft(next(steps) * x)
        for part, step in zip(parts, steps, strict=True):
            y = y + part * step + assigns_nonlocal(x, y)
    return y


@pytest.mark.parametrize("function", SCALAR_FUNCTIONS, ids=lambda f: f.__name__)
def test_each_element_runs_as_python_would(function):
    np.testing.assert_allclose(cf.fuse(function)(X, Y), per_element(function, X, Y), rtol=1e-12)


def test_python_values_keep_pythons_meaning():
    def plain(x, mode, sizes):
        found = [n for n in sizes if n % 2] or None
        while (n := len(found or ())) > 1:
            found.pop()
            if n == 3:
                break
        try:
            match mode:
                case "skip":
                    return x, None
                case other:
                    scale = {"double": 2}[other]
        except KeyError:
            scale = max(sizes, key=lambda size: -size)
        else:
            x = x + 1
        finally:
            x = x * 10
        return x * scale, len(found or ())

    for mode in ("skip", "double", "other"):
        assert agrees_with_torch(plain, randn(3), mode, (1, 3, 5, 7))


def test_a_run_time_count_makes_one_program():
    @cf.fuse
    def repeat(x, s, n):
        for i in cf.range(n):
            x, s = x * s + i, s + 1
        return x, s

    x, s = randn(3, 4), randn(3, 1)
    for n in (0, 1, 5):
        assert_same(repeat(x, s, n), repeat.function(x, s, n))
    assert repeat.fusion(x, s, 1) is repeat.fusion(x, s, 500)
    assert sum(isinstance(expr, LoopOp) for expr in repeat.fusion(x, s, 1).exprs) == 1


def test_compile_time_loops_unroll_and_warn_when_long():
    @cf.fuse
    def power(x, n):
        for _ in cf.range_constexpr(n):
            x = x * 1.01
        for _ in cf.range(2, unroll_full=True):
            x = x @ x
        return x if cf.const_expr(n) > 3 else -x

    x = randn(2, 2)
    assert_same(power(x, 3), power.function(x, 3))
    with pytest.warns(UserWarning, match="unrolling 64 steps"):
        assert_same(power(x, 64), power.function(x, 64))


def test_an_untaken_branch_has_zero_gradient():
    @cf.fuse
    def guarded(x, scale):
        if x > 0:
            return (x * scale).sqrt() + x.log()
        return 0

    x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
    scale = torch.tensor(1.0, requires_grad=True)
    guarded(x, scale).sum().backward()
    assert (x.grad.tolist(), scale.grad.item()) == ([0, 0, 0.5], 1)


def test_no_grad_inside_stops_the_gradient():
    def scaled(x):
        with torch.no_grad():
            scale = x.abs().amax()
        return (x / scale).sum()

    x = randn(5).requires_grad_()
    assert_same(torch.autograd.grad(cf.fuse(scaled)(x), x), torch.autograd.grad(scaled(x), x))
