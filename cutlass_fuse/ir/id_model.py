"""Which axes of a fusion are the same axis. Equal extents alone never map."""

import enum
from collections.abc import Iterable

from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.axes import without_axes
from cutlass_fuse.ir.nodes import Expr, Fusion, IterDomain, Val
from cutlass_fuse.ir.val_graph import ValGraph, axes_of

AxisPair = tuple[IterDomain, IterDomain]


class IdMappingMode(enum.Enum):
    """How readily axes map."""

    EXACT = "a producer's axis and its consumer's, unless just one is a broadcast"
    ALMOST_EXACT = "EXACT, and through splits and merges by 1"
    BROADCAST = "EXACT, and a broadcast with the axis that it is stretched to"
    PERMISSIVE = "BROADCAST, and through a merge with a broadcast, expanded or not"


def axis_pairs(expr: Expr, input_position: int) -> list[AxisPair]:
    """Each axis of one input, beside the axis of the output that runs along it.

    An axis that is sliced, joined, gathered from, reduced or contracted has no partner. A reshape's
    input pairs with its `root`. Either axis of a pair may be a broadcast; see `is_exact`.
    """
    source, result = expr.inputs[input_position].domain, expr.output.domain
    match expr:
        case nodes.BroadcastOp(axes):
            result = without_axes(result, axes)
        case nodes.SqueezeOp(axes) | nodes.ReductionOp(_, axes):
            source = without_axes(source, axes)
        case nodes.ReshapeOp():
            result = expr.root
        case nodes.PermuteOp(order):
            source = tuple(source[axis] for axis in order)
        case nodes.SliceOp(axis) | nodes.CatOp(axis) | nodes.GatherOp(axis):
            if not (isinstance(expr, nodes.GatherOp) and input_position == 1):
                source, result = without_axes(source, [axis]), without_axes(result, [axis])
        case nodes.MatmulOp():
            if input_position == 2:
                return []
            kept = input_position - 2  # A brings the rows, and B the columns.
            return [*zip(source[:-2], result[:-2], strict=False), (source[kept], result[kept])]
        case _:
            outputs = expr.outputs if source else ()
            return [pair for out in outputs for pair in zip(source, out.domain, strict=True)]
    return list(zip(source, result, strict=True))


def is_exact(pair: AxisPair) -> bool:
    """Whether the pair maps in every mode: not just one of the two is a broadcast."""
    return pair[0].is_broadcast == pair[1].is_broadcast


def _all_pairs(expr: Expr) -> list[AxisPair]:
    pairs = [pair for position in range(len(expr.inputs)) for pair in axis_pairs(expr, position)]
    if isinstance(expr, nodes.MatmulOp):
        a, b, *offsets = expr.inputs
        pairs.append((a.domain[-1], b.domain[-2]))
        pairs.extend((b.domain[0], groups.domain[0]) for groups in offsets)
    return pairs


class IdModel:
    """The `ValGraph` of a fusion in each mode, built on demand.

    A value self-maps when two of its own axes map exactly, as in `acc + acc.T`. Unless that is
    allowed, building a graph raises ValueError. `validate` checks each graph as it is built.
    """

    def __init__(
        self,
        fusion: Fusion,
        build_graphs: bool = False,
        allow_self_mapping: bool = True,
        validate: bool = False,
    ) -> None:
        self.fusion = fusion
        self._allow_self_mapping = allow_self_mapping
        self._validate = validate
        self._graphs: dict[IdMappingMode, ValGraph] = {}
        if build_graphs:
            for mode in IdMappingMode:
                self.maybe_build_graph(mode)

    def maybe_build_graph(self, mode: IdMappingMode) -> ValGraph:
        """The graph for `mode`: the same object each time, so `map_vals` on it lasts."""
        if mode not in self._graphs:
            graph = self._build(mode)
            if self._validate:
                self._check(graph, mode)
            if not self._allow_self_mapping:
                is_exact_mode = mode is IdMappingMode.EXACT
                exact = graph if is_exact_mode else self.maybe_build_graph(IdMappingMode.EXACT)
                for value, (first, second) in self._self_mappings(exact):
                    raise ValueError(f"self mapping in {value}: {first} and {second} are one axis")
            self._graphs[mode] = graph
        return self._graphs[mode]

    def self_mappings(self, mode: IdMappingMode = IdMappingMode.EXACT) -> dict[Val, AxisPair]:
        """Each value that self-maps, with two of its axes that are in one class."""
        return dict(self._self_mappings(self.maybe_build_graph(mode)))

    def has_self_mapping(self, mode: IdMappingMode = IdMappingMode.EXACT) -> bool:
        return bool(self.self_mappings(mode))

    def _self_mappings(self, graph: ValGraph) -> Iterable[tuple[Val, AxisPair]]:
        for value in self.fusion.vals:
            if pair := graph.self_mapped(value.domain):
                yield value, pair

    def _build(self, mode: IdMappingMode) -> ValGraph:
        graph = ValGraph()
        graph.add(axis for value in self.fusion.vals for axis in value.domain)
        stretches = mode in (IdMappingMode.BROADCAST, IdMappingMode.PERMISSIVE)
        expanded: set[IterDomain] = set()
        for expr in self.fusion.exprs:
            for pair in _all_pairs(expr):
                if stretches or is_exact(pair):
                    graph.map_vals(*pair)
                if isinstance(expr, nodes.ViewOp) and (pair[0].is_broadcast or pair[0] in expanded):
                    expanded.add(pair[1])
            if isinstance(expr, nodes.ReshapeOp):
                graph.add(expr.transforms)
        for transform in graph.transforms:
            whole, outer, inner = axes_of(transform)
            for part, other in ((outer, inner), (inner, outer)):
                if mode is IdMappingMode.PERMISSIVE:
                    repeats = other.is_broadcast or other in expanded
                    is_trivial = repeats and isinstance(transform, nodes.Merge)
                else:
                    is_trivial = mode is IdMappingMode.ALMOST_EXACT and other.is_broadcast
                if is_trivial:
                    graph.map_vals(whole, part)
                    break
        return graph

    @staticmethod
    def _check(graph: ValGraph, mode: IdMappingMode) -> None:
        for transform in graph.transforms:
            whole, outer, inner = axes_of(transform)
            if whole.extent != outer.extent * inner.extent:
                raise ValueError(f"the extents of `{transform}` do not multiply")
        if mode in (IdMappingMode.EXACT, IdMappingMode.ALMOST_EXACT):
            for members in graph.disjoint_val_sets():
                if len({axis.extent for axis in members}) > 1:
                    raise ValueError(f"{mode.name} maps axes of unequal extents: {members}")

    def __str__(self) -> str:
        lines = [f"IdModel of {len(self.fusion.vals)} values"]
        for mode, graph in self._graphs.items():
            lines += [f"{mode.name}:", *(f"  {line}" for line in str(graph).splitlines())]
        return "\n".join(lines)
