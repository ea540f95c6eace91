"""In-place operations mean what they do in torch, or are refused."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from support.gradients import same_gradients
from support.tracing import agrees_with_torch, randn


def operators(y):
    alias = y
    y *= y
    y += 1
    y /= 2
    y **= 2
    y -= alias[0].clone()
    return alias


def methods(y):
    y.mul_(2).clamp_(min=-1).masked_fill_(y > 1, 0)
    F.silu(y, inplace=True)
    torch.relu_(y)
    return y


def views_follow_their_base(y):
    row, turned, flat = y[1], y.T, y.view(-1)
    y += 1
    return row, turned, flat


def bases_follow_their_views(y):
    gate, up = y.chunk(2, -1)
    gate *= 2
    y.T[1:3] += 1
    y.view(2, 2, 6)[0, 1].zero_()
    return y, gate, up


def assignments(y):
    out = torch.empty_like(y)
    out[..., ::2] = y[..., 1::2]
    out[..., 1::2] = -y[..., ::2]
    y[0] = 5
    y[1:, 1::4] = y[0, :2]
    y[::3] *= 2
    y[y < 0] = 0.5
    y[:, 9:] = 1
    return out, y


def copies_are_apart(y):
    copy, flat = y.clone(), (y.T * 2).reshape(-1)
    copy += 1
    flat *= 3
    return y, copy, flat


def keeps_its_dtype(y):
    narrow = y.float()
    narrow += y
    return narrow


@pytest.mark.parametrize(
    "body",
    [
        operators, methods, views_follow_their_base, bases_follow_their_views, assignments,
        copies_are_apart, keeps_its_dtype,
    ],
)  # fmt: skip
def test_matches_torch(body):
    assert agrees_with_torch(lambda x: body(x * 1), randn(4, 6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.add_(1), "cannot change `x` in place"),
        (lambda x: x[0].T.zero_(), "out="),
        (lambda x: x.double().relu_(), "cannot change `x` in place"),
        (lambda x: (x * 1)[:, :4].t_(), "a view cannot be taken in place"),
        (lambda x: x.long().div_(2), "cannot be stored in place"),
        (lambda x: x[0].clone().add_(x), "cannot be stored in place"),
        (lambda x: x[0].clone().expand(2, 6).add_(1), "expanded tensor"),
        (lambda x: ((y := x * 1).reshape(-1).add_(1), y), "depends on strides"),
        (lambda x: ((y := x * 1).contiguous(), y.add_(1)), "depends on strides"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(cf.FusionError, match=message):
        cf.fuse(function)(randn(4, 6))


def clamped_unseen(x, w):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-3, 3)
    return y + x + w


def shifted_unseen(x, w):
    y = x * w
    with torch.no_grad():
        y += w
    return y.sin()


def assigned_unseen(x, w):
    y = x * 2
    row = y[0]
    with torch.no_grad():
        y[:, 1] = w[:, 2]
        row.mul_(3)
        y[y > 1] = 0
    return y * w


@pytest.mark.parametrize("function", [clamped_unseen, shifted_unseen, assigned_unseen])
def test_autograd_does_not_see_a_change_under_no_grad(function):
    assert same_gradients(cf.fuse(function), function, randn(4, 6) * 2, randn(4, 6, seed=1))


def test_a_change_under_no_grad_as_a_kernel(device):
    x, w = (device.tensor(randn(4, 6, seed=seed).float() * 2) for seed in range(2))
    assert same_gradients(cf.fuse(clamped_unseen), clamped_unseen, x, w)
