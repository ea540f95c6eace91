"""Mapped ranges, atomics, launch checks and tensor maps."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cutlass_fuse.emulator import Device, InvalidArgumentError, MemoryAccessError, RaceError
from support.ptx import kernel, per_thread, run


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("ld.global.u32 %r1, [%a0+128]", "out of bounds"),
        ("ld.global.u32 %r1, [%a0+-4]", "out of bounds"),
        ("ld.global.u32 %r1, [%a0+2]", "misaligned"),
        ("st.shared.u32 [shared+64], %t", "out of bounds"),
        ("mov.u64 %d0, a0; cvta.param.u64 %d0, %d0; st.u32 [%d0], %t", "read-only"),
    ],
)
def test_bad_accesses(statement, message):
    with pytest.raises(MemoryAccessError, match=message):
        per_thread(f"{statement};", shared=64)


def test_a_read_only_array_is_not_written():
    array = np.zeros(1, "i4")
    array.flags.writeable = False
    with pytest.raises(MemoryAccessError, match="read-only"):
        run("st.u32 [%a0], 1;", array)
    assert not array.any()


def test_lanes_reach_different_memories_in_one_load():
    first, second, out = np.array([1], "i4"), np.array([2], "i4"), np.zeros(32, "i4")
    body = """
        st.shared.u32 [shared], 3; cvta.shared.u64 %d0, shared; rem.u32 %r0, %t, 3;
        setp.eq.u32 %p0, %r0, 0; @%p0 mov.u64 %d0, %a0;
        setp.eq.u32 %p0, %r0, 1; @%p0 mov.u64 %d0, %a1;
        ld.u32 %r1, [%d0]; mad.wide.u32 %a2, %t, 4, %a2; st.u32 [%a2], %r1;"""
    run(body, first, second, out, shared=4)
    assert_array_equal(out, np.arange(32) % 3 + 1)


def test_offsets_past_32_bits():
    huge = np.frombuffer(mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE), np.uint8)
    run("mad.wide.u32 %a0, %t, 0x80000000, %a0; st.u8 [%a0], 9;", huge, threads=3)
    assert huge[:: 1 << 31].tolist() == [9, 9, 9]


def test_a_range_mapped_twice_stays_until_unmapped_twice():
    device, array = Device(), np.zeros(1, "i4")
    launch = (device.load(kernel("st.u32 [%a0], 1;", 1)), "k", (1, 1, 1), 1)
    parameters = [np.uint64(array.ctypes.data).tobytes()]
    with device.mapped(array):
        with device.mapped(array):
            pass
        device.launch(*launch, parameters=parameters)
    assert array[0] == 1
    with pytest.raises(MemoryAccessError):
        device.launch(*launch, parameters=parameters)


def test_what_was_never_written_is_nan():
    assert np.isnan(per_thread("").view("f4")).all()
    assert np.isnan(per_thread("ld.shared.u32 %r1, [shared];", shared=4).view("f4")).all()


def test_atomics_give_each_lane_its_own_turn():
    body = "atom.global.add.u32 %r1, [counter], 1;"
    tickets = per_thread(body, 50, 3, before=".global .align 4 .u32 counter = 5;")
    assert sorted(tickets) == list(range(5, 155))


def test_a_dependent_kernel_must_wait_before_it_touches_memory():
    assert_array_equal(per_thread("griddepcontrol.wait; mov.u32 %r1, 1;", dependent=True), 1)
    with pytest.raises(RaceError, match="griddepcontrol"):
        per_thread("mov.u32 %r1, 1;", dependent=True)


@pytest.mark.parametrize(
    "change",
    [
        {"grid": (0, 1, 1)},
        {"grid": (1, 65536, 1)},
        {"threads": 1025},
        {"cluster": (3, 1, 1)},
        {"cluster": (16, 1, 1)},
        {"shared_bytes": 232449},
        {"parameters": [bytes(4)]},
        {"entry": "other"},
    ],
    ids=str,
)
def test_launches_that_the_driver_refuses(change):
    device = Device()
    good = {"entry": "k", "grid": (16, 1, 1), "threads": 32, "parameters": [bytes(8)]}
    module = device.load(kernel("", 1))
    device.launch(module, **good)
    with pytest.raises(InvalidArgumentError):
        device.launch(module, **good | change)
    assert len(device.launches) == 1


def test_hopper_code_does_not_load_elsewhere():
    with pytest.raises(InvalidArgumentError, match="sm_90a"):
        Device("sm_100").load(kernel("", 0))


@pytest.mark.parametrize(
    "change",
    [
        {"address": 4104},
        {"extents": (0, 8)},
        {"extents": (64, 2**32 + 1)},
        {"strides": (136,)},
        {"strides": (2**40,)},
        {"box": (4, 8)},
        {"box": (64, 257)},
        {"box": (128, 8)},
        {"data_type": 1, "oob_fill": 1},
    ],
    ids=str,
)
def test_tensor_maps_that_the_driver_refuses(change):
    good = {"data_type": 9, "address": 4096, "extents": (64, 8), "strides": (128,), "box": (64, 8)}
    assert len(Device.encode_tensor_map(**good, swizzle=3)) == 128
    with pytest.raises(InvalidArgumentError):
        Device.encode_tensor_map(**good | change, swizzle=3)
