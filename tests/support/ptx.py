"""Small hand-written PTX kernels, run in the emulator."""

import struct

import numpy as np

from cutlass_fuse.emulator import Device


def kernel(body, pointers, before=""):
    """A kernel `k` with its pointers in %a0, %a1, ..., and its thread's number in %t and %i.

    %t counts within the block and %i within the grid.
    """
    parameters = ", ".join(f".param .u64 a{index}" for index in range(pointers))
    loads = "".join(f"ld.param.u64 %a{index}, [a{index}];" for index in range(pointers))
    return f"""
        .version 9.0
        .target sm_90a
        .address_size 64
        .extern .shared .align 1024 .b8 shared[];
        {before}
        .visible .entry k({parameters}) {{
            .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %i; .reg .b64 %d<8>, %a<8>;
            {loads}
            mov.u32 %t, %tid.x; mov.u32 %i, %ctaid.x; mov.u32 %r0, %ntid.x;
            mad.lo.u32 %i, %i, %r0, %t;
            {body}
        }}"""


def run(
    body, *arrays, threads=32, blocks=1, cluster=1, shared=0, before="", dependent=False, **modes
):
    device = Device(**modes)
    module = device.load(kernel(body, len(arrays), before))
    parameters = [struct.pack("Q", array.ctypes.data) for array in arrays]
    with device.mapped(*arrays):
        device.launch(
            module, "k", (blocks, 1, 1), threads, (cluster, 1, 1), shared, parameters, dependent
        )


def per_thread(body, threads=32, blocks=1, **options):
    """What `body` leaves in %r1 in each thread."""
    out = np.full(threads * blocks, -7, np.int32)
    store = "mad.wide.u32 %d0, %i, 4, %a0; st.global.u32 [%d0], %r1;"
    run(body + store, out, threads=threads, blocks=blocks, **options)
    return out


def elementwise(opcode, result_type, *sources, **modes):
    """One instruction applied to arrays, or to operands given as text. Booleans are predicates."""
    arrays = [source for source in sources if not isinstance(source, str)]
    out = np.zeros(len(arrays[0]), result_type)
    body = f"setp.ge.u32 %p0, %i, {len(out)}; @%p0 ret;"
    names = []
    for index, array in enumerate([out, *arrays]):
        bits = 8 * array.itemsize
        names.append(
            f"%p{index + 1}"
            if array.dtype == bool
            else f"%{'hhrd'[bits.bit_length() - 4]}{index + 1}"
        )
        body += f"mad.wide.u32 %a{index}, %i, {array.itemsize}, %a{index};"
        if array.dtype == bool:
            body += f"ld.u8 %h0, [%a{index}]; setp.ne.u16 {names[-1]}, %h0, 0;"
        else:
            body += f"ld.b{bits} {names[-1]}, [%a{index}];"
    target = names.pop(0)
    operands = [source if isinstance(source, str) else names.pop(0) for source in sources]
    body += f"{opcode} {target}, {', '.join(operands)};"
    if out.dtype == bool:
        body, target = f"{body} selp.u16 %h0, 1, 0, {target};", "%h0"
    body += f"st.b{8 * out.itemsize} [%a0], {target};"
    run(
        body,
        out,
        *map(np.ascontiguousarray, arrays),
        threads=256,
        blocks=-(-len(out) // 256),
        **modes,
    )
    return out
