"""Holds a fused function to eager torch: in values, shapes, dtypes and gradients."""

import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves, tree_map_only

import cutlass_fuse as cf


def fused(function, as_constants=False):
    """`function`, fused. Its numbers are arguments of the fused function, or else compiled in."""

    def run(*args, **kwargs):
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        # Without a torch tensor among the arguments, results would be NumPy's.
        anchor = torch.zeros(1, device=next(tensors, torch.zeros(())).device)
        if as_constants:
            return cf.fuse(lambda _: function(*args, **kwargs))(anchor)
        return cf.fuse(lambda _, args, kwargs: function(*args, **kwargs))(anchor, args, kwargs)

    return run


def results_and_gradients(function, args, kwargs):
    """The gradients are by the tensors that require one, under seeds that every dtype holds."""
    results = tree_leaves(function(*args, **kwargs))
    sources = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    ends = [y for y in results if getattr(y, "requires_grad", False)]
    if not (sources and ends):
        return results, [torch.zeros_like(x) for x in sources]
    seeds = [((torch.arange(y.numel()) * 5 % 7 - 2.5) / 2).view(y.shape).to(y) for y in ends]
    return results, torch.autograd.grad(ends, sources, seeds, materialize_grads=True)


def _in_float64(function, args, kwargs):
    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    return results_and_gradients(function, *tree_map_only(torch.Tensor, widened, (args, kwargs)))


def _close(got, expected):
    """Element by element, with torch's default tolerances."""
    if not got.is_floating_point():
        return got == expected
    rounded = expected.detach().to(got.dtype).double()
    return torch.isclose(got.detach().double(), rounded, *default_tolerances(got), equal_nan=True)


def _close_as_a_whole(got, eager, exact, share):
    """The terms of a sum may cancel, so its error is also measured in norm. That may be twice
    eager's, or `share` of the whole."""
    finite = eager.isfinite() & exact.isfinite()
    error, eagers = ((x.double() - exact)[finite].norm() for x in (got, eager))
    return finite & (error <= max(share * exact[finite].norm(), 2 * eagers))


def agree(found, expected, function, args, kwargs, is_sum=False):
    """True if two `results_and_gradients` of `function` agree; otherwise raises, saying where not.

    A fused function rounds less than torch does. So a float is right if it is close to torch's, or
    to what torch gives in float64. A gradient is held to torch's wherever that is finite, unless
    the element's result is NaN: torch's gradient there depends on how its loop was vectorised.
    """
    __tracebackhide__ = True
    for part, kind in enumerate(("result", "gradient")):
        for place, (got, eager) in enumerate(zip(found[part], expected[part], strict=True)):
            if not torch.is_tensor(eager):
                assert got == eager
                continue
            got = got.cpu()
            form, wanted = (got.dtype, got.shape), (eager.dtype, eager.shape)
            assert form == wanted, f"{kind} {place} is {form}, not {wanted}"
            right = _close(got, eager)
            if kind == "gradient":
                result = torch.as_tensor(expected[0][0])
                right |= ~eager.isfinite() | (result.shape == got.shape and result.isnan())
            if not right.all() and got.is_floating_point():
                exact = _in_float64(function, args, kwargs)[part][place]
                right |= _close(got, exact)
                if kind == "gradient" or is_sum:
                    is_noisy = kind == "gradient" and got.itemsize < 4  # It reads rounded values.
                    share = 0.01 if is_noisy else default_tolerances(got)[0]
                    right |= _close_as_a_whole(got, eager, exact, share)
            assert right.all(), (
                f"{kind} {place} is {got[~right][:4].tolist()}, not {eager[~right][:4].tolist()}, "
                f"at {(~right).nonzero()[:4].tolist()}"
            )
    return True


def is_torchs(function, *args, **kwargs):
    """True if `function` gives torch's results and gradients, however its numbers are passed."""
    __tracebackhide__ = True
    expected = results_and_gradients(function, args, kwargs)
    for as_constants in (False, True):
        found = results_and_gradients(fused(function, as_constants), args, kwargs)
        agree(found, expected, function, args, kwargs)
    return True
