"""Index forms, against the same arithmetic done on every position."""

import random

import numpy as np
import pytest

from cutlass_fuse.ir.index import Index, Role, Variable, address_of, unflatten


def value_of(index, at):
    total = index.constant
    for (source, divisor, extent), scale in index.terms:
        whole = value_of(source, at) if isinstance(source, Index) else at[source]
        total = total + whole // divisor % extent * scale
    return total


def random_forms(rng):
    variables = [Variable(role, rng.choice([1, 2, 5, 6, 8, 12, 24])) for role in Role]
    at = dict(zip(variables, np.indices([v.extent for v in variables]), strict=True))
    forms = [(Index.of(variable), at[variable]) for variable in variables]
    for _ in range(10):
        (a, a_values), (b, b_values) = rng.choice(forms), rng.choice(forms)
        n = rng.choice([1, 2, 3, 4, 5, 6, 8, 12])
        match rng.choice(["add", "shift", "scale", "divide", "divide"]):
            case "add":
                forms.append((a * n + b, a_values * n + b_values))
            case "shift":
                forms.append((a + n, a_values + n))
            case "scale":
                forms.append((a * n, a_values * n))
            case "divide":
                forms += zip(divmod(a, n), divmod(a_values, n), strict=True)
    return at, forms


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(150):
        at, forms = random_forms(rng)
        for form, values in forms:
            assert np.all(value_of(form, at) == values), form
            assert form.constant <= values.min() and values.max() < form.extent, form
            for axis, variable in enumerate(at):
                if (stride := form.stride(variable)) is not None:
                    assert np.all(np.diff(values, axis=axis) == stride), form
                if variable not in form.sources():
                    assert not np.diff(values, axis=axis).any(), form


@pytest.mark.parametrize("shape", [(24,), (2, 12), (2, 3, 4), (4, 1, 6), (3, 2, 2, 2)])
def test_a_split_then_a_merge_gives_back_what_went_in(shape):
    position = Index.of(Variable(Role.ROW, 24))
    strides = [stride // 8 for stride in np.empty(shape).strides]
    assert address_of(unflatten(position, shape), strides) == position


def test_a_merge_then_a_split_gives_back_what_went_in():
    row, column = Index.of(Variable(Role.ROW, 7)), Index.of(Variable(Role.COLUMN, 5))
    assert unflatten(row * 5 + column, (7, 5)) == (row, column)
