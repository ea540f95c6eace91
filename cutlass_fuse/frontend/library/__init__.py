"""The ops of the language, with torch's names, arguments and meaning. Importing registers them."""

from cutlass_fuse.frontend.library import (
    activations,
    classes,
    creation,
    indexing,
    layers,
    pointwise,
    products,
    reductions,
    views,
)

__all__ = [
    "activations",
    "classes",
    "creation",
    "indexing",
    "layers",
    "pointwise",
    "products",
    "reductions",
    "views",
]

pointwise.register_table()
