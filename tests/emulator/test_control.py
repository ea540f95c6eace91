"""Divergence, calls, warp collectives, and kernels that never end."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cutlass_fuse.emulator import DeadlockError, EmulatorError, UnsupportedError
from support.ptx import per_thread, run

LANES = np.arange(64)


def test_a_divergent_loop_reconverges_for_a_shuffle():
    body = """
        mov.u32 %r1, 0; mov.u32 %r2, %t;
        LOOP: setp.eq.u32 %p0, %r2, 0; @%p0 bra DONE;
        add.u32 %r1, %r1, %r2; sub.u32 %r2, %r2, 1; bra LOOP;
        DONE: shfl.sync.bfly.b32 %r1, %r1, 31, 31, -1;"""
    assert_array_equal(per_thread(body, 64), (LANES * (LANES + 1) // 2)[LANES ^ 31])


def test_a_collective_waits_for_lanes_in_a_block_placed_after_it():
    body = """
        mov.u32 %r1, 1; setp.eq.u32 %p0, %t, 3; @%p0 bra COLD;
        BACK: redux.sync.add.u32 %r1, %r1, -1; bra END;
        COLD: mov.u32 %r1, 100; bra BACK;
        END:"""
    assert_array_equal(per_thread(body, 64), [131] * 32 + [32] * 32)


def test_braces_scope_labels_and_registers():
    part = "{ .reg .b32 x; mov.u32 x, N; bra SKIP; trap; SKIP: add.u32 %r1, %r1, x; }"
    body = "mov.u32 %r1, 0;" + part.replace("N", "3") + part.replace("N", "4")
    assert_array_equal(per_thread(body), 7)


def test_calls_from_divergent_sites_with_locals_and_tables():
    before = """
        .const .align 4 .b8 table[8] = {10, 0, 0, 0, 20};
        .func (.param .b32 result) look_up(.param .b32 index) {
            .local .align 4 .b8 depot[4]; .reg .b32 %r<2>; .reg .b64 %d<2>;
            ld.param.u32 %r0, [index]; mov.u64 %d0, depot; cvta.local.u64 %d0, %d0;
            st.u32 [%d0], %r0; and.b32 %r0, %r0, 1;
            mov.u64 %d1, table; mad.wide.u32 %d1, %r0, 4, %d1; ld.const.u32 %r0, [%d1];
            ld.local.u32 %r1, [depot]; add.u32 %r0, %r0, %r1; st.param.b32 [result+0], %r0; ret;
        }"""
    call = """{ .param .b32 param0; st.param.b32 [param0+0], %t; .param .b32 retval0;
        call.uni (retval0),\n look_up,\n (\n param0\n ); ld.param.b32 %r1, [retval0+0]; }"""
    body = f"setp.lt.u32 %p0, %t, 9; @%p0 bra A; {call} neg.s32 %r1, %r1; bra B; A: {call} B:"
    expected = (LANES + 10 + 10 * (LANES % 2)) * np.where(LANES < 9, 1, -1)
    assert_array_equal(per_thread(body, 64, before=before), expected)


def test_indexed_branch():
    body = """
        rem.u32 %r2, %t, 3; TABLE: .branchtargets A, B, A; brx.idx %r2, TABLE;
        A: mov.u32 %r1, 5; bra END; B: mov.u32 %r1, 6; END:"""
    assert_array_equal(per_thread(body, 64), np.where(LANES % 3 == 1, 6, 5))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("shfl.sync.down.b32 %r1, %t, 3, 31, -1", np.where(LANES % 32 < 29, LANES + 3, LANES)),
        ("shfl.sync.up.b32 %r1, %t, 2, 0x1800, -1", np.where(LANES % 8 > 1, LANES - 2, LANES)),
        ("shfl.sync.idx.b32 %r1, %t, 1, 0x1c1f, -1", LANES // 4 * 4 + 1),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r1, %p0, -1", np.where(LANES < 32, -1, 7)),
        (
            "setp.lt.u32 %p0, %t, 35; vote.sync.all.pred %p0, %p0, -1; selp.u32 %r1, 1, 0, %p0",
            LANES < 32,
        ),
        ("elect.sync _|%p0, -1; selp.u32 %r1, 1, 0, %p0", LANES % 32 == 0),
        ("redux.sync.min.s32 %r1, %t, -1", LANES // 32 * 32),
        (
            "shr.u32 %r1, %t, 4; match.any.sync.b32 %r1, %r1, -1",
            np.where(LANES & 16, -65536, 65535),
        ),
        ("setp.lt.u32 %p0, %t, 35; bar.red.popc.u32 %r1, 0, %p0", 35),
    ],
)
def test_collectives(statement, expected):
    assert_array_equal(per_thread(f"{statement};", 64), expected)


@pytest.mark.parametrize("mode", ["late", "early", "shuffled"])
def test_a_block_spins_until_a_later_one_signals(mode):
    flag, order = np.array([3], "i4"), np.zeros(4, "i4")
    body = """
        mov.u32 %r2, %ctaid.x; setp.ne.u32 %p0, %t, 0; @%p0 bra JOIN;
        SPIN: ld.acquire.gpu.u32 %r1, [%a0]; setp.ne.u32 %p1, %r1, %r2; @%p1 bra SPIN;
        JOIN: bar.sync 0; @%p0 ret;
        atom.global.add.u32 %r1, [%a0], -1; mad.wide.u32 %a1, %r2, 4, %a1; st.u32 [%a1], %r1;"""
    run(body, flag, order, threads=64, blocks=4, mode=mode)
    assert (flag[0], order.tolist()) == (-1, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("L: bra L;", DeadlockError, "endless loop"),
        ("L: ld.volatile.u32 %r1, [%a0]; bra L;", DeadlockError, "endless loop"),
        ("shr.u32 %r1, %t, 5; bar.sync %r1, 64;", DeadlockError, "all threads wait"),
        ("setp.eq.u32 %p0, %t, 40; @%p0 trap;", EmulatorError, "trapped"),
        ("frobnicate.u32 %r1, %t;", UnsupportedError, "frobnicate"),
        ("add.sideways.u32 %r1, %t, %t;", UnsupportedError, "sideways"),
    ],
)
def test_failures_are_named(body, error, message):
    with pytest.raises(error, match=message):
        per_thread(body, 64, instruction_limit=10_000)
