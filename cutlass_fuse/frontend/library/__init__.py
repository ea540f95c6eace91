"""The ops of the language, with torch's names, arguments and meaning. Importing registers them."""

from cutlass_fuse.frontend.library import (
    activations,
    classes,
    comparisons,
    contractions,
    creation,
    distances,
    indexing,
    layers,
    padding,
    pointwise,
    products,
    reductions,
    views,
    writes,
)

__all__ = [
    "activations",
    "classes",
    "comparisons",
    "contractions",
    "creation",
    "distances",
    "indexing",
    "layers",
    "padding",
    "pointwise",
    "products",
    "reductions",
    "views",
    "writes",
]

pointwise.register_table()
