"""Seeded grouped and `Array` launches, crossed with the layouts of all their tensors."""

import random
from collections import namedtuple

import numpy as np
import pytest

import cutlass_fuse as cf
from support import configs
from support.devices import open_device
from support.reference import exact, matches, random_array

UNTOUCHED = 3  # what lies around a tensor

# Either axis is the contiguous one, with a pitch that is exact or a multiple of 16 bytes.
Layout = namedtuple("Layout", "transposed padded start step", defaults=(False, 0, 1))
ALIGNED = [Layout(False, True), Layout(True, True)]
LAYOUTS = [
    *ALIGNED,
    *(Layout(transposed) for transposed in (False, True)),
    *(Layout(transposed, True, start=1) for transposed in (False, True)),
    *(Layout(transposed, True, step=2) for transposed in (False, True)),
]


def laid_out(array, layout):
    """The same values, as a view of a larger array."""
    if layout.transposed:
        return laid_out(array.mT, layout._replace(transposed=False)).mT
    end = layout.start + layout.step * array.shape[-1]
    pitch = (end // 16 + 1) * 16 if layout.padded else end
    whole = np.full((*array.shape[:-1], pitch), UNTOUCHED, array.dtype)
    view = whole[..., layout.start : end : layout.step]
    view[...] = array
    return view


# Each takes the product, two matrices of its shape, a row and a column, and also runs on NumPy's.
def residual(acc, r, s, row, column):
    return (acc + r,)


def two_outputs(acc, r, s, row, column):
    return acc * r + row, acc * column - s


def reductions(acc, r, s, row, column):
    return (acc * r).sum(-1, keepdims=True), (acc + s).sum(-2, keepdims=True)


def sections(acc, r, s, row, column):
    cut = acc.shape[1] * 2 // 3
    return (acc + r)[:, :cut], acc[:, cut:] * s[:, : acc.shape[1] - cut]


def row_blocks(acc, r, s, row, column):
    """The rows of `r` are read in another order, so that their index has two digits."""
    m, n = acc.shape
    run = next(run for run in (64, 8, 2, 1) if m % run == 0)
    return (acc + r.reshape(run, m // run, n).swapaxes(0, 1).reshape(m, n),)


def gated(acc, r, s, row, column):
    half = acc.shape[1] // 2
    return (acc[:, :half] * acc[:, half : 2 * half] + r[:, :half],)


def check(device, rng, launch, epilogue, operand_layouts, config=None):
    """`launch` is "grouped" or "array". Each tensor of an item has a layout of its own."""

    def function(x, w, offsets, *others):
        acc = x @ w.T if offsets is None else cf.grouped_mm(x, w.mT, offs=offsets)
        return tuple(each.to(dtype) for each in epilogue(acc, *others))

    def tensor(shape, dtype, layouts=ALIGNED * 3 + LAYOUTS):
        return laid_out(random_array(shape, dtype, rng.randrange(1000)), rng.choice(layouts))

    dtype = rng.choice(["bf16", "f32"])
    dtypes = [rng.choice(["bf16", "bf16", "f16", "f32", "i8"]) for _ in range(4)]
    items, wanted, outs = [], [], []
    for _ in range(1 if launch == "grouped" else 2):
        m, n = rng.choice([3, 72, 131, 256]), rng.choice([8, 75, 136, 192, 384])
        k = rng.choice([24, 72, 77])
        x = tensor((m, k), "bf16", operand_layouts)
        if launch == "grouped":
            offsets = np.array(sorted(rng.choice([m, *range(m)]) for _ in range(3)), np.int32)
            w = tensor((3, n, k), "bf16", operand_layouts)
            acc = np.zeros((m, n))
            for group, rows in enumerate(map(slice, [0, *offsets], offsets)):
                acc[rows] = exact(x[rows]) @ exact(w[group]).T
        else:
            offsets, w = None, tensor((n, k), "bf16", operand_layouts)
            acc = exact(x) @ exact(w).T
        others = list(map(tensor, [(m, n), (m, n), (1, n), (m, 1)], dtypes))
        items.append((x, w, offsets, *others))
        wanted.append(epilogue(acc, *map(exact, others)))
        outs.append(tuple(tensor(each.shape, dtype) for each in wanted[-1]))

    fused = cf.fuse(function).with_config(config) if config else cf.fuse(function)
    if launch == "grouped":
        device.run(fused, *items[0], out=outs[0])
    else:
        lists = [None if each[0] is None else list(each) for each in zip(*items, strict=True)]
        device.run(fused, *lists, out=tuple(map(list, zip(*outs, strict=True))))
    assert matches(outs, wanted)
    for out in (each for item in outs for each in item):
        out[...] = UNTOUCHED
        assert (out.base == UNTOUCHED).all(), "a store went outside its tensor"


UNPAIRED = [residual, two_outputs, reductions, sections, row_blocks]
# The first of each is one that other tests compile too.
CONFIGS = {
    "grouped": ["64x128-pingpong", "128x256-cooperative-c1x2", "128x128-pingpong"],
    "array": ["128x128-cooperative", "128x256-cooperative-c1x2"],
}


SEEDS = [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 5)) for seed in range(100)]


@pytest.mark.parametrize("launch", CONFIGS)
@pytest.mark.parametrize("seed", SEEDS)
def test_epilogue_layouts(device, launch, seed):
    """With K-major operands, so that CUTLASS is compiled once for each launch."""
    config = cf.TileConfig.parse(CONFIGS[launch][0])
    k_major = [layout for layout in LAYOUTS if not layout.transposed]
    check(device, random.Random(seed), launch, UNPAIRED[seed % len(UNPAIRED)], k_major, config)


@pytest.mark.exhaustive
@pytest.mark.parametrize("launch", CONFIGS)
@pytest.mark.parametrize("seed", range(40))
def test_all_layouts(launch, seed):
    rng = random.Random(seed)
    arch = rng.choice(["sm_90a"] * 4 + ["sm_80"])
    choices = map(cf.TileConfig.parse, CONFIGS[launch]) if arch == "sm_90a" else [configs.AMPERE]
    config, epilogue = rng.choice([None, *choices]), rng.choice([*UNPAIRED, gated])
    with open_device(arch, mode=rng.choice(["late", "early", "shuffled"]), seed=seed) as device:
        check(device, rng, launch, epilogue, ALIGNED * 2 + LAYOUTS, config)


def test_a_transposed_input_of_a_group_that_starts_off_16_bytes(device):
    shapes = (256, 64), (2, 128, 64), (128, 256)
    x, w, r = (random_array(shape, seed=seed) for seed, shape in enumerate(shapes))
    function = cf.fuse(lambda x, w, offs, r: cf.grouped_mm(x, w.mT, offs=offs) + r.T)
    function = function.with_config(cf.TileConfig.parse(CONFIGS["grouped"][0]))
    result = device.run(function, x, w, np.array([101, 256], np.int32), r)
    product = np.concatenate([exact(x[:101]) @ exact(w[0]).T, exact(x[101:]) @ exact(w[1]).T])
    assert matches(result, product + exact(r).T)
