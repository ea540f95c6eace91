"""What is not supported is refused, with the user's line and a way out."""

import collections
import random
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend import MAX_OPS
from support.tracing import randn

X = randn(4, 6)
STATE = types.SimpleNamespace()


def error_of(function, *args):
    with pytest.raises(cf.FusionError) as caught:
        cf.fuse(function)(*args)
    return caught.value


def test_an_error_shows_the_line_carets_and_a_hint():
    def layer(x, w):
        return cf.silu(x @ w)

    line = layer.__code__.co_firstlineno + 1
    assert str(error_of(layer, X, randn(5, 6))).splitlines() == [
        f"{__file__}:{line}: cannot multiply (4, 6) by (5, 6)",
        "    return cf.silu(x @ w)",
        "                   ^^^^^",
        "hint: w looks like a Linear weight; did you mean `x @ w.T`?",
    ]


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + x[:, 0], "do not broadcast"),
        (lambda x: x @ x.T.float(), "a matrix of f64 by one of f32"),
        (lambda x: x.cumsum(0), "`Tensor.cumsum` is not supported"),
        (lambda x: x.sigmoidd(), "did you mean `sigmoid`"),
        (lambda x: torch.sort(x), "`torch.sort` is not supported"),
        (lambda x: x + X.cumsum(0), "cumsum` is not supported"),
        (lambda x: np.cumsum(x), "`np.cumsum` is not supported"),
        (lambda x: np.add.reduce(x), "`np.add.reduce` is not supported"),
        (lambda x: np.exp(x, where=True), "unexpected keyword argument 'where'"),
        (lambda x: x.sum(dims=0), "unexpected keyword argument 'dims'"),
        (lambda x: torch.exp(x, out=x), "takes no `out=`"),
        (lambda x: F.gelu(x, approximate="fast"), "use one of 'none', 'tanh'"),
        (lambda x: F.softmax(x), "needs a `dim`"),
        (lambda x: x.sum(2), "dim 2 is out of range"),
        (lambda x: x.sum(0, 1), "give several dims as a tuple"),
        (lambda x: x.sum(0.5), "expected an int"),
        (lambda x: x[:0].amax(0), "of no elements"),
        (lambda x: x.reshape(5, -1), "cannot reshape"),
        (lambda x: x.view(torch.int64), "reinterpret"),
        (lambda x: x.expand(8, 6), "cannot expand"),
        (lambda x: x.split([1, 2]), "must add up to 4"),
        (lambda x: torch.cat([x, x.T]), "cannot join"),
        (lambda x: x[4], "out of range"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[::-1], "flip"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x & 1, "does not take f64"),
        (lambda x: x.long() ** -1, "negative integer powers"),
        (lambda x: x.long() + 2**70, "does not fit"),
        (lambda x: x + None, "but got None"),
        (lambda x: x.to("cuda"), "cannot move"),
        (lambda x: x.to(torch.complex64), "unsupported dtype"),
        (lambda x: x.sum().item(), "not known while"),
        (lambda x: F.cross_entropy(x, x[0].long()), "must be (4,)"),
        (lambda x: F.layer_norm(x, (4,)), "normalized_shape"),
        (lambda x: torch.einsum("ii", x), "each letter once"),
        (lambda x: F.dropout(x, 1.5), "probability"),
        (lambda x: x + torch.randn(6), "`torch.randn` is not supported"),
        (lambda x: x + np.random.rand(), "called once"),
        (lambda x: x * random.random(), "called once"),
        (lambda x: Custom.apply(x), "autograd.Function"),
        (lambda x: max(x), ".amax()"),
        (lambda x: any(x > 0), ".any()"),
        (lambda x: [x for _ in range(x.long())], "use `cf.range`"),
        (lambda x: cf.const_expr(x > 0), "compile-time value"),
        (lambda x: cf.range(x), "must be integers"),
        (lambda x: x if x > 0 else None, "cannot choose between a tensor and None"),
        (lambda x: setattr(STATE, "x", x), "lives outside"),
        (lambda x: x * (1 // 0), "ZeroDivisionError"),
    ],
)
def test_expressions_that_are_refused(function, message):
    error = error_of(function, X)
    assert message in str(error)
    assert error.location.filename == __file__
    assert error.location.line == function.__code__.co_firstlineno
    assert "^" in str(error)


def one_sided(x):
    if x > 0:
        y = x
    return y  # here


def unlike_sides(x):
    mode = "a"
    if x > 0:
        mode = "b"
    return x, mode  # here


def falls_off(x):
    if x > 0:  # here
        return x


def asserts(x):
    assert x > 0  # here


def raises(x):
    if x > 0:
        raise ValueError("positive")  # here


def appends(x):
    parts = []
    if x > 0:
        parts.append(x)  # here


def extends(x):
    parts = []
    if x > 0:
        parts += [x]  # here


def advances(x):
    steps = iter([1, 2])
    if x > 0:
        x = x * next(steps)  # here


def exhausts(x):
    steps = (n for n in (1, 2))
    return x * sum(steps) if x > 0 else x  # here


def resumes(x):
    steps = iter([1, 2, 3])
    for step in steps:
        if x > step:
            break
    return x * next(steps, 0)  # here


def queues(x):
    parts = collections.deque()
    if x > 0:
        parts.appendleft(x)  # here


def fills(x):
    table = np.zeros(6)
    if x > 0:
        np.add(table, 1, out=table)  # here


def counts(x):
    def counter():
        count = 0

        def step():
            nonlocal count
            count += 1

        return step

    step = counter()
    if x > 0:
        step()  # here


def hides_an_unset_variable(x):
    if x > 0:
        y = x
    try:
        return y  # here
    except NameError:
        return x


def stores(x):
    STATE.last = x  # here


def reduces_in_a_loop(x):
    while x.abs().max() > 1:  # here
        x = x / 2
    return x


def multiplies_in_a_loop(x):
    for _ in cf.range(3):
        x = x @ x.T @ x  # here
    return x


def draws_in_a_loop(x):
    for _ in cf.range(3):
        x = cf.dropout(x)  # here


def set_in_a_loop(x):
    for i in cf.range(3):
        y = x * i
    return y  # here


def too_long(x):
    while True:
        x = x + 1  # here


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (one_sided, "`y` is set on only one side"),
        (unlike_sides, "cannot choose between a `str` and a `str`"),
        (falls_off, "without a `return`"),
        (asserts, "needs a compile-time value"),
        (raises, "a kernel cannot raise"),
        (appends, "only the elements that get here"),
        (extends, "only the elements that get here"),
        (advances, "only the elements that get here"),
        (exhausts, "only the elements that get here"),
        (resumes, "only the elements that get here"),
        (queues, "only the elements that get here"),
        (fills, "only the elements that get here"),
        (counts, "only the elements that get here"),
        (hides_an_unset_variable, "`y` is set on only one side"),
        (stores, "lives outside"),
        (reduces_in_a_loop, "element by element"),
        (multiplies_in_a_loop, "unroll the loop"),
        (draws_in_a_loop, "cannot draw random numbers"),
        (set_in_a_loop, "first set inside the run-time loop"),
        (too_long, f"more than {MAX_OPS} operations"),
    ],
)
def test_statements_that_are_refused(function, message):
    error = error_of(function, X)
    assert message in str(error)
    assert error.hint and error.location.excerpt()[0].endswith("# here")


def test_a_traced_value_cannot_outlive_its_call():
    leaked = []
    cf.fuse(lambda x: leaked.append(x * 2) or x)(X)
    with pytest.raises(cf.FusionError, match="outside the call"):
        leaked[0] + 1
    assert "outside the call" in str(error_of(lambda x: x + leaked[0], X))


def test_with_no_source_and_no_torch_a_branch_explains_itself():
    program = """
import sys, numpy as np, cutlass_fuse as cf
assert cf.fuse(lambda x: cf.relu(x) * 2)(np.ones(2)).tolist() == [2, 2]
assert "torch" not in sys.modules
cf.fuse(lambda x: x if x > 0 else -x)(np.ones(2))
"""
    run = subprocess.run([sys.executable], input=program, capture_output=True, text=True)
    assert "<stdin>:5: a traced tensor has no single truth value" in run.stderr
    assert "cf.where" in run.stderr
