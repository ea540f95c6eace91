"""What makes passes quick: wide accesses, few loops, coalescing, and one kernel for every M."""

import re

import pytest

import cutlass_fuse as cf
from cutlass_fuse.emitters.sweep_layout import plan_loops, plan_teams


def kernel_of(function, *shapes, dtype="bf16"):
    (kernel,) = cf.fuse(function).plan(*(cf.TensorSpec(shape, dtype) for shape in shapes)).kernels
    return kernel


def layout_of(function, *shapes, dtype="bf16"):
    (work,) = kernel_of(function, *shapes, dtype=dtype).sweeps[0].passes
    loops = plan_loops(work)
    return loops, plan_teams(work.row, loops, threads=256, sm_count=132)


def softmax(x):
    return x.softmax(-1)


def rms_norm(x):
    return x * cf.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("function", [cf.gelu, softmax, rms_norm])
def test_aligned_rows_move_16_bytes_at_a_time(function):
    kernel = kernel_of(lambda x: function(x), (8192, 4096))
    assert re.search(r"ld\.global\.v4\.[ub]32", kernel.ptx)
    assert re.search(r"st\.global\.v4\.[ub]32", kernel.ptx)
    assert kernel.resources.registers <= 64  # which keeps half of an SM's threads resident
    assert kernel.launch.dependent


@pytest.mark.parametrize("function", [cf.gelu, softmax, rms_norm, lambda x: x.sum(1).exp()])
def test_the_number_of_rows_is_not_in_the_source(function):
    sources = {kernel_of(lambda x: function(x), (m, 768)).source for m in (2, 7, 64, 130, 100_001)}
    assert len(sources) == 1


def test_folds_that_do_not_wait_for_each_other_share_a_loop():
    def function(x):
        return (x - x.amax(-1, keepdim=True) * x.sum(-1, keepdim=True)).amin(-1)

    loops, _ = layout_of(function, (512, 512))
    assert [len(loop.folds) for loop in loops] == [2, 1]


def test_a_rows_own_values_are_computed_outside_its_loops():
    source = kernel_of(rms_norm, (512, 512)).source
    assert source.count("cf::rsqrt") == 1
    assert re.search(r"^  const float .*cf::rsqrt", source, re.MULTILINE)


def test_neighbouring_threads_take_neighbouring_columns_of_a_column_sum():
    _, teams = layout_of(lambda x: x.sum(0), (64, 40_000), dtype="f32")
    assert teams.spacing >= 32


def test_one_thread_folds_a_few_slices():
    _, teams = layout_of(lambda x: x.sum(0), (4, 40_000), dtype="f32")
    assert teams.size == 1


def test_a_transposition_fills_sectors_on_both_sides():
    (loop,), teams = layout_of(lambda x: x.T * 2, (4096, 4096))
    assert teams.size * loop.width * 2 >= 32  # bytes stored side by side
    assert 32 // teams.size * 2 >= 32  # bytes that a warp loads side by side


def test_one_long_row_is_spread_over_the_gpu():
    assert kernel_of(lambda x: x + 1, (2**24,)).launch.grid[0] >= 132


def test_a_product_is_rounded_before_its_maximum_is_subtracted():
    # ptxas may fuse a bare `sub.f32` with the product, which an emulated run would not show. Logits
    # masked with the least float would then be far above their maximum, and their softmax NaN.
    ptx = kernel_of(lambda x: softmax(x * 0.3), (64, 64)).ptx
    assert "sub.rn.f32" in ptx
    assert "sub.f32" not in ptx
