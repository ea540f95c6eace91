"""How tensor cores round `a · b + c`.

They add a block of exact products and the accumulator in one step. Every term is cut off, toward
zero, a fixed number of bits below the largest exponent among them, and so is the sum. So errors do
not cancel: a long sum of positive terms comes out too small.

The model and its constants are from Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores"
(arXiv 2512.07004). Those of sm_120 are from Xie et al., "MMA-Sim" (arXiv 2511.10909).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cutlass_fuse.emulator.formats import FORMATS
from cutlass_fuse.emulator.values import Array

_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
_ZERO_EXPONENT = -400  # so low that a product with zero is never the largest
_LEAST_ALIGNMENT = -133  # terms are never aligned to a lower exponent
# Between 2^-45 and 2^45, f32 holds the products exactly, and is twice as fast as f64.
_MODERATE_EXPONENT = 45


@dataclass(frozen=True, slots=True)
class Adder:
    block: int  # products that are added in one step
    bits: int  # what is kept of each term, below the largest exponent


# By major compute capability. Ada has Ampere's adders, and one for fp8.
_ADDERS = {
    8: {"tf32": Adder(4, 24), "16-bit": Adder(8, 24), "fp8": Adder(16, 13)},
    9: {"tf32": Adder(8, 25), "16-bit": Adder(16, 25), "fp8": Adder(32, 13)},
    10: {"tf32": Adder(8, 25), "16-bit": Adder(16, 25)},
    12: {"tf32": Adder(8, 25), "16-bit": Adder(16, 25), "fp8": Adder(32, 25)},
}
_KINDS = {"tf32": "tf32", "bf16": "16-bit", "f16": "16-bit", "e4m3": "fp8", "e5m2": "fp8"}


def wgmma(a: Array, b: Array, c: Array, types: tuple[str, str]) -> Array:
    """`a` is (..., M, K), `b` is (..., N, K) and `c` is (..., M, N). All are held as f32."""
    return _multiply_add(a, b, c, types, _ADDERS[9][_KINDS[types[0]]])


def mma_sync(a: Array, b: Array, c: Array, types: tuple[str, str], major: int) -> Array:
    """As `wgmma`, but for fp8 on sm_90 and sm_100, which have no such `mma.sync` in hardware.

    There, ptxas emits an f16 MMA for the low half of each register, one for the high half, and an
    ordinary addition of `c`.
    """
    kind = _KINDS[types[0]]
    if kind != "fp8" or major not in (9, 10):
        return _multiply_add(a, b, c, types, _ADDERS[major][kind])
    order = np.argsort(np.arange(a.shape[-1]) % 4 // 2, kind="stable")
    total = c + mma_sync(a[..., order], b[..., order], np.zeros_like(c), ("f16", "f16"), major)
    return np.where(np.isnan(total), _NAN, total)


def _multiply_add(a: Array, b: Array, c: Array, types: tuple[str, str], adder: Adder) -> Array:
    # With K first, NumPy's inner loops run over whole matrices.
    a = np.ascontiguousarray(np.moveaxis(a, -1, 0))[..., :, None]
    b = np.ascontiguousarray(np.moveaxis(b, -1, 0))[..., None, :]
    exponents = _exponents(a, types[0]) + _exponents(b, types[1])
    if not (_is_moderate(a) and _is_moderate(b)):
        a, b = a.astype(np.float64), b.astype(np.float64)
    products = np.einsum("...,...->...", a, b)
    for first in range(0, len(products), adder.block):
        block = slice(first, first + adder.block)
        c = _add(products[block], exponents[block].max(0), c, adder)
    return c


def _exponents(values: Array, type_name: str) -> Array:
    """A subnormal number has the exponent of its type's least normal one."""
    exponents = (values.view(np.uint32) >> 23 & 0xFF).astype(np.int16) - 127
    np.maximum(exponents, FORMATS[type_name].least_exponent, out=exponents)
    exponents[values == 0] = _ZERO_EXPONENT
    return exponents


def _is_moderate(values: Array) -> bool:
    return bool(
        np.abs(np.frexp(values)[1]).max() < _MODERATE_EXPONENT and np.isfinite(values).all()
    )


def _add(products: Array, exponents: Array, c: Array, adder: Adder) -> Array:
    """One step. `exponents` are the largest of the products', each the sum of its factors'."""
    extreme = products.dtype == np.float64
    unrounded = products.sum(0) + c if extreme else c
    top = np.maximum(np.maximum(exponents, _exponents(c, "f32")), _LEAST_ALIGNMENT)
    scale = ((1023 + adder.bits - top).astype(np.int64) << 52).view(np.float64)  # 2^(bits - top)

    # Scaled, the last bit that is kept is worth 1, and the cast to an integer truncates. A scale
    # too large for f32 meets only products that are zero.
    products *= scale if extreme else np.minimum(scale, 2.0**127).astype(np.float32)
    integer = np.int32 if adder.block * 4 * 2**adder.bits <= 2**31 else np.int64
    total: Array = np.trunc(c * scale)
    total += products.astype(integer).sum(0, dtype=integer)
    total /= scale

    total.view(np.int64)[...] &= -1 << (52 - min(adder.bits, 23))
    if extreme:
        total = np.trunc(total * 2.0**149) * 2.0**-149  # Subnormal sums are truncated too.
    result = total.astype(np.float32)  # From 2^128, it is infinite.
    if not (finite := np.isfinite(unrounded)).all():
        result[~finite] = unrounded[~finite]
        result[np.isnan(result)] = _NAN
    return result
