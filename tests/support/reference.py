"""Seeded inputs, and comparison with a float64 reference."""

import ml_dtypes
import numpy as np

from cutlass_fuse.dtypes import as_dtype

# What f32 arithmetic may lose before a result is rounded, relative to the reference's typical size:
# sums of thousands of terms, the tensor cores' truncation, and the fast functions' 2^-20.
ARITHMETIC = 2.0**-15
# The `slack` of an fp8 product, whose MMAs keep 13 bits on Hopper and Ada. Up to four of them run
# between promotions, and each loses a last bit in cutting its sum, and about one in its terms.
FP8_SLACK = 4 * 2 * 2.0**-13


def random_array(shape, dtype="bf16", seed=0, scale=1.0):
    """Normal floats times `scale`, small integers, or booleans."""
    generator = np.random.default_rng(seed)
    dtype = as_dtype(dtype)
    if dtype.kind == "float":
        return np.asarray(generator.standard_normal(shape) * scale).astype(dtype.numpy)
    high = 2 if dtype.kind == "bool" else 100
    low = -high if dtype.numpy.kind == "i" else 0
    return np.asarray(generator.integers(low, high, shape)).astype(dtype.numpy)


def as_numpy(value):
    if hasattr(value, "detach"):
        from cutlass_fuse.runtime.torch_adapter import to_numpy

        return to_numpy(value.detach().cpu())
    return np.asarray(value)


def exact(value):
    """An array or a tensor, in float64."""
    return as_numpy(value).astype(np.float64)


def matches(result, reference, slack=0.0):
    """True if `result` is `reference`, rounded to its dtype; otherwise raises, saying where not.

    Integers must be equal. A float may be off by one rounding, and by `ARITHMETIC` + `slack` of its
    own size plus the reference's root mean square. `slack` is for roundings on the way, such as a
    second product's operand: 2**-8 for bf16. Tuples and lists are compared item by item.
    """
    __tracebackhide__ = True
    if isinstance(result, tuple | list):
        return all(matches(*pair, slack) for pair in zip(result, reference, strict=True))
    result, reference = as_numpy(result), as_numpy(reference)
    assert result.shape == reference.shape, f"shape {result.shape}, not {reference.shape}"
    if as_dtype(result.dtype.name).kind != "float":
        np.testing.assert_array_equal(result, reference)
        return True
    limits = ml_dtypes.finfo(result.dtype.newbyteorder("="))
    wanted, got = exact(reference), exact(result)
    finite = np.isfinite(wanted)
    typical = np.sqrt(np.mean(wanted[finite] ** 2)) if finite.any() else 0.0
    arithmetic = (2.0**-44 if result.itemsize == 8 else ARITHMETIC) + slack
    with np.errstate(all="ignore"):
        rounding = np.maximum(np.abs(wanted) * float(limits.eps), float(limits.smallest_subnormal))
        allowed = rounding / 2 + arithmetic * (np.abs(wanted) + typical)
        right = finite & (np.abs(got - wanted) <= allowed)
        right |= (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        right |= np.isinf(got) & (got == exact(wanted.astype(result.dtype)))
    if not right.all():
        first = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(
            f"{np.count_nonzero(~right)} of {right.size} {result.dtype} elements are wrong; "
            f"the first, at {first}, is {got[first]}, not {wanted[first]} ± {allowed[first]:.3g}"
        )
    return True
