"""Overlap, against sets of byte addresses."""

import itertools
import random

import pytest

from cutlass_fuse.errors import FusionError
from cutlass_fuse.runtime.overlap import Overlaps, check_distinct_elements, outline
from cutlass_fuse.specs import TensorSpec


def random_spec(generator):
    shape = [
        generator.randint(0, 4) or generator.randint(0, 4) for _ in range(generator.randint(0, 3))
    ]
    strides = [generator.randint(0, 9) for _ in shape]
    return TensorSpec(shape, generator.choice(["bf16", "f32"]), strides)


def bytes_of(spec, address=0):
    size = spec.dtype.itemsize
    return [
        address
        + size * sum(i * stride for i, stride in zip(index, spec.strides, strict=True))
        + byte
        for index in itertools.product(*map(range, spec.shape))
        for byte in range(size)
    ]


def test_self_overlap_is_exact():
    generator = random.Random(0)
    for _ in range(500):
        spec = random_spec(generator)
        if len(set(bytes_of(spec))) == len(bytes_of(spec)):
            check_distinct_elements(outline(spec))
        else:
            with pytest.raises(FusionError, match="overlaps itself"):
                check_distinct_elements(outline(spec))


def test_writing_is_allowed_exactly_when_nothing_is_spoiled():
    generator = random.Random(1)
    verdicts = set()
    for _ in range(1000):
        specs = [random_spec(generator) for _ in range(4)]
        addresses = [4 * generator.randint(0, 40) for _ in specs]
        if generator.random() < 0.5:
            specs[2], addresses[2] = specs[0], addresses[0]
        may_alias = generator.random() < 0.5
        overlaps = Overlaps([*specs[:2], None], specs[2:], lambda *_, answer=may_alias: answer)
        values = [*addresses[:2], 0.5, *addresses[2:]]
        touched = [set(bytes_of(*each)) for each in zip(specs, addresses, strict=True)]
        if touched[2] & touched[3]:
            with pytest.raises(FusionError, match="overlap"):
                overlaps.allow_writing(values)
            continue
        expected = all(
            not touched[read] & touched[written]
            or (
                may_alias and (specs[read], addresses[read]) == (specs[written], addresses[written])
            )
            for read in (0, 1)
            for written in (2, 3)
        )
        assert overlaps.allow_writing(values) == expected
        verdicts.add(expected)
    assert verdicts == {True, False}
