"""Asynchronous copies, and that each wait, barrier and fence around them is missed when deleted."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cutlass_fuse.emulator import Device, EmulatorError, MemoryAccessError, RaceError
from support.ptx import per_thread, run

MODES = ["late", "early", "shuffled"]

# Three times over: load a 16x32 box of s32, add 1 to it into a second buffer, and store that.
PIPELINE = """
    mov.u32 %r2, shared; mad.lo.u32 %r3, %t, 16, %r2; setp.eq.u32 %p0, %t, 0; mov.u32 %r4, 0;
    @%p0 mbarrier.init.shared.b64 [shared+4096], 1;
    /*0*/ @%p0 fence.proxy.tensormap::generic.acquire.sys [%a0], 128;
    @%p0 fence.proxy.tensormap::generic.acquire.sys [%a1], 128;
    /*1*/ bar.sync 0;
    LOOP: mul.lo.u32 %r5, %r4, 16; and.b32 %r6, %r4, 1;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [shared+4096], 2048;
    @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [shared], [%a0, {0, %r5}], [shared+4096];
    /*2*/ W: mbarrier.try_wait.parity.shared.b64 %p1, [shared+4096], %r6; @!%p1 bra W;
    /*3*/ @%p0 cp.async.bulk.wait_group.read 0;
    /*4*/ bar.sync 0;
    ld.shared.v4.u32 {%r8, %r9, %r10, %r11}, [%r3];
    add.u32 %r8, %r8, 1; add.u32 %r9, %r9, 1; add.u32 %r10, %r10, 1; add.u32 %r11, %r11, 1;
    st.shared.v4.u32 [%r3+2048], {%r8, %r9, %r10, %r11};
    /*5*/ fence.proxy.async.shared::cta;
    /*6*/ bar.sync 0;
    @%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%a1, {0, %r5}], [shared+2048];
    /*7*/ @%p0 cp.async.bulk.commit_group;
    add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 3; @%p1 bra LOOP;
    /*8*/ @%p0 cp.async.bulk.wait_group.read 0;
"""


def tensor_map(array, box, swizzle):
    storage = np.zeros(256, np.uint8)
    aligned = storage[-storage.ctypes.data % 64 :][:128]
    data = Device.encode_tensor_map(
        3, 16, array.shape[::-1], array.strides[-2::-1], box, swizzle=swizzle
    )
    aligned[:] = np.frombuffer(Device.replace_address(data, array.ctypes.data), np.uint8)
    return aligned


def run_pipeline(body, mode):
    source, target = np.arange(40 * 28, dtype="i4").reshape(40, 28), np.zeros((50, 32), "i4")
    maps = [tensor_map(array, (32, 16), 3) for array in (source, target[:45, :30])]
    run(body, *maps, source, target, threads=128, shared=4104, mode=mode)
    return source, target


@pytest.mark.parametrize("mode", MODES)
def test_loads_fill_with_zeros_and_stores_clip(mode):
    source, target = run_pipeline(PIPELINE, mode)
    expected = np.zeros_like(target)
    expected[:45, :30] = 1
    expected[:40, :28] += source
    assert_array_equal(target, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("line", range(9))
def test_each_deletion_is_reported_in_every_mode(line, mode):
    with pytest.raises(EmulatorError):
        run_pipeline(PIPELINE.replace(f"/*{line}*/", "//"), mode)


# Twice: thread 0 loads 512 bytes, every thread accesses its word of them, and all meet.
RELOAD = """
    mov.u32 %r2, shared; mad.lo.u32 %r3, %t, 4, %r2; setp.eq.u32 %p0, %t, 0; mov.u32 %r4, 0;
    @%p0 mbarrier.init.shared.b64 [shared+512], 1; bar.sync 0;
    LOOP: @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [shared+512], 512;
    @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
        [shared], [%a0], 512, [shared+512];
    W: mbarrier.try_wait.parity.shared.b64 %p1, [shared+512], %r4; @!%p1 bra W;
    {}
    add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 2; @%p1 bra LOOP;"""
READ, WRITE = "ld.shared.u32 %r1, [%r3];", "st.shared.u32 [%r3], %t;"
FENCE, MEET = "fence.proxy.async.shared::cta;", "bar.sync 0;"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (READ + FENCE + MEET, READ + MEET),
        (READ + FENCE + MEET, FENCE + READ + MEET),
        (f"{READ}{MEET} @%p0 {FENCE}", f"{READ}{MEET} setp.ge.u32 %p2, %t, 32; @%p2 {FENCE}"),
        (WRITE + FENCE + MEET, WRITE + MEET),
    ],
    ids=["no fence", "too soon", "too late", "after a write"],
)
def test_a_proxy_fence_must_come_between_an_access_and_a_bulk_overwrite(right, wrong, mode):
    source = np.zeros(128, "i4")
    run(RELOAD.format(right), source, threads=128, shared=520, mode=mode)
    with pytest.raises(RaceError, match=r"overwrites .* no fence\.proxy\.async"):
        run(RELOAD.format(wrong), source, threads=128, shared=520, mode=mode)


@pytest.mark.parametrize(("swizzle", "width"), [(1, 32), (2, 64), (3, 128)])
def test_swizzle_patterns(swizzle, width):
    """Chunk c of the r-th 128 bytes lands at c xor r, in as many bits as the width has chunks."""
    source = np.arange(64, dtype="i4").repeat(4).reshape(-1, width // 4)
    out = np.zeros(64, "i4")
    body = """
        setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [shared+1024], 1; bar.sync 0;
        @%p0 fence.proxy.tensormap::generic.acquire.sys [%a0], 128;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [shared+1024], 1024;
        @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [shared], [%a0, {0, 0}], [shared+1024];
        W: mbarrier.try_wait.parity.shared.b64 %p1, [shared+1024], 0; @!%p1 bra W;
        mov.u32 %r2, shared; mad.lo.u32 %r2, %t, 16, %r2; ld.shared.u32 %r1, [%r2];
        mad.wide.u32 %a1, %t, 4, %a1; st.u32 [%a1], %r1;"""
    run(body, tensor_map(source, source.shape[::-1], swizzle), out, source, threads=64, shared=1032)
    assert out.tolist() == [8 * r + (c ^ r % (width // 16)) for r in range(8) for c in range(8)]


COPY = """
    mov.u32 %r2, shared; mad.lo.u32 %r3, %t, 4, %r2; mad.wide.u32 %d1, %t, 4, %a0;
    setp.lt.u32 %p0, %t, 50; selp.u32 %r4, 4, 0, %p0;
    cp.async.ca.shared.global [%r3], [%d1], 4, %r4; cp.async.commit_group; cp.async.commit_group;
    /*1*/ cp.async.wait_group 1;
    /*2*/ bar.sync 0;
    xor.b32 %r3, %r3, 128; ld.shared.u32 %r1, [%r3];
    mad.wide.u32 %a1, %t, 4, %a1; st.u32 [%a1], %r1;"""


def check_copy(body, mode):
    source, out = np.arange(50, dtype="i4"), np.zeros(64, "i4")
    run(body, source, out, threads=64, shared=256, mode=mode)
    assert_array_equal(out, np.roll(np.pad(source, (0, 14)), 32))


@pytest.mark.parametrize("mode", MODES)
def test_cp_async_reads_nothing_for_a_source_size_of_zero(mode):
    check_copy(COPY, mode)


@pytest.mark.parametrize("line", [1, 2])
def test_cp_async_needs_its_wait_and_barrier(line):
    with pytest.raises((EmulatorError, AssertionError)):
        check_copy(COPY.replace(f"/*{line}*/", "//"), "late")


def test_warps_may_write_neighbouring_bytes():
    body = """
        and.b32 %r2, %t, 31; shr.u32 %r3, %t, 5; mov.u32 %r4, shared; mad.lo.u32 %r2, %r2, 2, %r4;
        add.u32 %r4, %r2, %r3; st.shared.u8 [%r4], %r3; bar.sync 0; ld.shared.u16 %r1, [%r2];"""
    assert_array_equal(per_thread(body, 64, shared=64, mode="shuffled"), 0x100)


def test_a_peer_s_shared_memory_is_there_only_while_it_runs():
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""
        mov.u32 %r2, %cluster_ctarank; st.shared.u32 [shared], %r2; {sync}
        xor.b32 %r2, %r2, 1; mov.u32 %r3, shared; mapa.shared::cluster.u32 %r3, %r3, %r2;
        ld.shared::cluster.u32 %r1, [%r3];"""
    assert per_thread(body + sync, 1, 2, cluster=2, shared=4).tolist() == [1, 0]
    with pytest.raises(MemoryAccessError, match="exited"):
        per_thread(body, 1, 2, cluster=2, shared=4)
