"""Expressions from the command line are the epilogue language, and nothing else."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend import parse_expression
from support.tracing import assert_same, randn

X, W, B = randn(4, 8), randn(6, 8, seed=1), randn(6, seed=2)
ACC = X @ W.T


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" gelu(x @ w.T + b)", F.gelu(ACC + B)),
        ("F.gelu(cf.linear(x, w), approximate='tanh')", F.gelu(ACC, approximate="tanh")),
        ("g, u = (x @ w.T).chunk(2, dim=-1); silu(g) * u", F.silu(ACC[:, :3]) * ACC[:, 3:]),
        ("(x @ w.T)[..., ::2].to(bf16), -b[None] ** 2", (ACC[:, ::2].bfloat16(), -(B[None] ** 2))),
        ("x if -1 < x < 1 or not x > 0 else inf", torch.where(X < 1, X, torch.inf)),
        ("x.max(1).values / x.shape[1] ** 0.5", X.amax(1) / 8**0.5),
        ("cat([b, b]).to(torch.float32)", torch.cat([B, B]).float()),
    ],
)
def test_an_expression_runs_fused_and_eagerly(text, expected):
    function = parse_expression(text, ["x", "w", "b"])
    assert_same(cf.fuse(function)(X, W, b=B), expected)
    assert_same(function(X, W, B), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no expression"),
        ("x +", "cannot read"),
        ("x\0", "cannot read"),
        ("y", "`y` is not an argument"),
        ("gelo(x)", "did you mean `gelu`"),
        ("import os; x", "Import"),
        ("__import__('os')", "`__import__` is not"),
        ("open('file')", "`open` is not"),
        ("x.__class__", "Attribute"),
        ("x.__getitem__(0)", "`__getitem__` is not"),
        ("x.value", "Attribute"),
        ("torch.load('file')", "`load` is not"),
        ("(lambda: x)()", "Lambda"),
        ("[x for x in x]", "ListComp"),
        ("f'{x}'", "JoinedStr"),
        ("relu(*x)", "Starred"),
        ("relu(**x)", "Call"),
        ("x * 9 ** 9 ** 9", "too large"),
        ("x * (1 << 10 ** 10)", "too large"),
        ("'a' * 10 ** 10", "only tensors and numbers"),
        ("(x,) * 10 ** 10", "only tensors and numbers"),
        ("a = x, x; " + "a = a, a; " * 60 + "a", "nested too deeply"),
        ("zeros(10 ** 12).unbind()", "more than"),
        ("zeros(10 ** 12).split(1)", "more than"),
        ("x.chunk(10 ** 12)[0].tensor_split(10 ** 12)", "more than"),
        ("-" * 200 + "x", "levels deep"),
        ("(" * 300 + "x" + ")" * 300, "cannot read"),
        ("x" + " + x" * 5000, "longer than"),
    ],
    ids=lambda value: value[:24].replace("\0", ""),
)
def test_anything_else_is_refused_at_once(text, message):
    with pytest.raises(cf.FusionError, match=message):
        cf.fuse(parse_expression(text, ["x"])).fusion(X)
