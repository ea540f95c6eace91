"""Distances and angles between vectors."""

import math

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import check_choice
from cutlass_fuse.frontend.library.layers import length
from cutlass_fuse.frontend.library.pointwise import where, with_gradient_of
from cutlass_fuse.frontend.library.products import matmul
from cutlass_fuse.frontend.library.reductions import total, vector_norm
from cutlass_fuse.frontend.library.views import broadcast_tensors
from cutlass_fuse.frontend.numbers import concrete
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Int, Number, Scalar
from cutlass_fuse.frontend.promotion import in_common_type
from cutlass_fuse.frontend.values import Traced

# For each `compute_mode`, the number of rows from which torch's Euclidean distances use a product.
_ROWS_FOR_A_PRODUCT = {
    "use_mm_for_euclid_dist_if_necessary": 26,
    "use_mm_for_euclid_dist": 0,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@operation(method=False)
def cdist(
    x1: Traced,
    x2: Traced,
    p: Number = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Traced:
    """A product is fast, but loses the digits that nearby points share. It is used where torch's
    is, and elsewhere the points are subtracted."""
    check_choice("compute_mode", compute_mode, _ROWS_FOR_A_PRODUCT)
    order = concrete(p)
    if min(x1.ndim, x2.ndim) < 2 or x1.extents[-1] != x2.extents[-1] or not order >= 0:
        raise FusionError(
            f"there are no distances of order {order} between {x1.extents} and {x2.extents}",
            hint="give two matrices with a point in each row, and a `p` of 0 or more",
        )
    if order == 2 and max(x1.extents[-2], x2.extents[-2]) >= _ROWS_FOR_A_PRODUCT[compute_mode]:
        squares = (
            total(x1 * x1, -1, True) - 2 * matmul(x1, x2.mT) + total(x2 * x2, -1)[..., None, :]
        )
        return where(squares <= 0, 0, squares.sqrt())
    differences = x1[..., :, None, :] - x2[..., None, :, :]
    if differences.extents[-1] == 0:
        return total(differences, -1)
    if order != math.inf:
        return vector_norm(differences, order, -1)
    # Unlike in a norm, each of the largest differences gets the whole gradient.
    sizes, largest = differences.abs(), vector_norm(differences, order, -1, True)
    return with_gradient_of(total(where(sizes == largest, sizes, 0), -1), largest[..., 0])


@operation(method=False)
def cosine_similarity(x1: Traced, x2: Traced, dim: Int = 1, eps: Scalar = 1e-8) -> Traced:
    def formula(a: Traced, b: Traced) -> Traced:
        a, b = broadcast_tensors(a, b)
        lengths = length(a, 2, dim, eps) * length(b, 2, dim, eps)
        return total(a * b, dim) / lengths

    return in_common_type(formula, x1, x2)
