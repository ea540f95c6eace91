import itertools
import random

import pytest

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import (
    IdMappingMode,
    IdModel,
    IrBuilder,
    IterDomain,
    Merge,
    Split,
    ValGraph,
    axis_pairs,
    ops,
)

EXACT, ALMOST_EXACT, BROADCAST, PERMISSIVE = IdMappingMode


def inputs(*shapes):
    builder = IrBuilder()
    return builder, *(builder.input(DType.f32, shape) for shape in shapes)


def mapper(builder, mode=EXACT):
    graph = IdModel(builder.fusion, validate=True).maybe_build_graph(mode)
    return graph.disjoint_val_sets().strict_are_mapped


def modes_that_map(builder, first, second):
    return {mode for mode in IdMappingMode if mapper(builder, mode)(first, second)}


def test_equal_extents_alone_never_map():
    builder, x, w, bias = inputs((8, 8), (8, 8), (8,))
    y = builder.pointwise(ops.ADD, builder.matmul(x, w), bias)
    mapped = mapper(builder)
    assert mapped(x.domain[0], y.domain[0]) and mapped(x.domain[1], w.domain[0])
    assert mapped(bias.domain[0], w.domain[1])
    assert not mapped(bias.domain[0], y.domain[0]) and not mapped(*x.domain)


def test_a_stretched_broadcast_maps_only_in_the_looser_modes():
    builder, x, column = inputs((4, 6), (4, 1))
    builder.pointwise(ops.ADD, x, column)
    assert modes_that_map(builder, x.domain[1], column.domain[1]) == {BROADCAST, PERMISSIVE}
    assert modes_that_map(builder, x.domain[0], column.domain[0]) == set(IdMappingMode)


def test_permissive_maps_through_a_merge_with_a_broadcast():
    builder, column = inputs((4, 1))
    y = builder.reshape(builder.expand(column, (4, 6)), (24,))
    assert modes_that_map(builder, column.domain[0], y.domain[0]) == {PERMISSIVE}


def test_almost_exact_maps_through_a_split_by_one():
    builder, x = inputs((2, 3))
    y = builder.reshape(x, (6,))
    split = Split(y.domain[0], IterDomain("outer", 6), IterDomain("inner", 1))
    y.definition.transforms += (split,)
    assert modes_that_map(builder, y.domain[0], split.outer) == {ALMOST_EXACT}


def test_axes_that_change_have_no_partner():
    builder, x, w = inputs((2, 4, 6), (1, 6, 8))
    index = builder.input(DType.i64, (2, 4, 1))

    def extents(value, position=0):
        return [(a.extent, b.extent) for a, b in axis_pairs(value.definition, position)]

    assert extents(builder.slice(x, 2, 0, 3)) == [(2, 2), (4, 4)]
    assert extents(builder.cat([x, x], 1), 1) == [(2, 2), (6, 6)]
    assert extents(builder.reduce("sum", x, [0, 2])) == [(4, 4)]
    assert extents(builder.permute(x, (2, 0, 1))) == [(6, 6), (2, 2), (4, 4)]
    assert extents(builder.gather(x, 2, index)) == [(2, 2), (4, 4)]
    assert extents(builder.gather(x, 2, index), 1) == [(2, 2), (4, 4), (1, 1)]
    assert extents(builder.matmul(x, w)) == [(2, 2), (4, 4)]
    assert extents(builder.matmul(x, w), 1) == [(1, 2), (8, 8)]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_map_vals_propagates_through_like_reshapes(direction):
    builder, a, b = inputs((10, 20), (10, 20))
    ends = [(a, b), (builder.reshape(a, (20, 10)), builder.reshape(b, (20, 10)))]
    given, implied = ends if direction == "forward" else ends[::-1]
    graph = IdModel(builder.fusion).maybe_build_graph(EXACT)
    mapped = graph.disjoint_val_sets().strict_are_mapped
    for first, second in zip(given[0].domain, given[1].domain, strict=True):
        assert not any(map(mapped, implied[0].domain, implied[1].domain))
        graph.map_vals(first, second)
    assert all(map(mapped, implied[0].domain, implied[1].domain))


def test_merges_cut_at_different_places_stay_apart():
    builder, a, b, c = inputs((2, 6), (3, 4), (2, 6))
    for other in (b, c):
        builder.pointwise(ops.ADD, builder.reshape(a, (12,)), builder.reshape(other, (12,)))
    mapped = mapper(builder)
    assert not any(map(mapped, a.domain, b.domain))
    assert all(map(mapped, a.domain, c.domain))


def test_a_split_that_undoes_a_merge_maps_back():
    builder, x, w = inputs((2, 5, 8), (8, 3))
    y = builder.reshape(builder.matmul(builder.reshape(x, (10, 8)), w), (2, 5, 3))
    assert all(map(mapper(builder), x.domain[:2], y.domain[:2]))


def test_self_mapping_is_found_and_can_be_refused():
    builder, x, w = inputs((8, 4), (4, 8))
    product = builder.matmul(x, w)
    assert not IdModel(builder.fusion, build_graphs=True, allow_self_mapping=False).self_mappings()
    builder.pointwise(ops.ADD, product, builder.permute(product, (1, 0)))
    assert IdModel(builder.fusion).has_self_mapping()
    assert IdModel(builder.fusion).self_mappings()[product] == product.domain
    with pytest.raises(ValueError, match="self mapping"):
        IdModel(builder.fusion, build_graphs=True, allow_self_mapping=False)


def test_validation_catches_a_broken_transform():
    builder, x = inputs((2, 3))
    builder.reshape(x, (6,)).definition.transforms[0].inner = IterDomain("wrong", 4)
    with pytest.raises(ValueError, match="do not multiply"):
        IdModel(builder.fusion, build_graphs=True, validate=True)


def test_graphs_are_kept_and_printable():
    builder, x = inputs((2, 3))
    builder.reshape(x, (6,))
    model = IdModel(builder.fusion)
    assert "EXACT" not in str(model)
    assert model.maybe_build_graph(EXACT) is model.maybe_build_graph(EXACT)
    assert "EXACT" in str(model) and "{i0.0{2}, i1.0{2}}" in str(model) and "Merge" in str(model)


def slow_closure(axes, triples, pairs):
    """Applies the rules to every two transforms, until nothing changes."""
    label = {axis: axis for axis in axes}
    while pairs:
        for first, second in pairs:
            old, new = label[first], label[second]
            label = {axis: new if found is old else found for axis, found in label.items()}
        pairs = []
        for one, other in itertools.combinations(triples, 2):
            whole, outer, inner = (label[a] is label[b] for a, b in zip(one, other, strict=True))
            if (outer and inner) or (whole and one[1].extent == other[1].extent):
                pairs += [p for p in zip(one, other, strict=True) if label[p[0]] is not label[p[1]]]
    return label


def test_any_order_of_growth_reaches_the_fixed_point():
    rng = random.Random(0)
    for _ in range(150):
        axes = {n: [IterDomain(f"{n}.{i}", n) for i in range(5)] for n in (2, 3, 4, 6, 12)}
        cuts = rng.choices([(4, 2, 2), (6, 2, 3), (6, 3, 2), (12, 2, 6), (12, 3, 4)], k=10)
        triples = [tuple(rng.choice(axes[n]) for n in cut) for cut in cuts]
        pairs = [tuple(rng.sample(axes[rng.choice(list(axes))], 2)) for _ in range(6)]
        steps = [rng.choice([Split(*t), Merge(t[1], t[2], t[0])]) for t in triples] + pairs
        graph = ValGraph()
        for step in rng.sample(steps, len(steps)):
            graph.map_vals(*step) if isinstance(step, tuple) else graph.add(step)
        every = list(itertools.chain(*axes.values()))
        label = slow_closure(every, triples, pairs)
        for a, b in itertools.combinations(every, 2):
            assert (graph.class_of(a) is graph.class_of(b)) == (label[a] is label[b])
