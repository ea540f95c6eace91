"""How the axes of a reshape's output derive from those of its input."""

import itertools

from cutlass_fuse.ir.nodes import IterDomain, Merge, ReshapeOp, Split


def derive_domain(expr: ReshapeOp) -> None:
    """Sets the root, the transforms and the output's domain. Neither shape has an extent below 2.

    Each output axis merges input axes until its extent divides theirs, and splits off what is left.
    """
    output = expr.output
    names = (f"{output.number}.{count}" for count in itertools.count())
    expr.root = tuple(IterDomain(next(names), extent) for extent in expr.inputs[0].shape)
    pending = list(reversed(expr.root))
    transforms: list[Split | Merge] = []
    domain = []
    for extent in output.shape:
        axis = pending.pop()
        while axis.extent % extent:
            inner = pending.pop()
            merge = Merge(axis, inner, IterDomain(next(names), axis.extent * inner.extent))
            axis = merge.result
            axis.definition = merge
            transforms.append(merge)
        if axis.extent > extent:
            outer = IterDomain(next(names), extent)
            split = Split(axis, outer, IterDomain(next(names), axis.extent // extent))
            outer.definition = split.inner.definition = split
            transforms.append(split)
            pending.append(split.inner)
            axis = outer
        domain.append(axis)
    expr.transforms = tuple(transforms)
    output.domain = tuple(domain)
