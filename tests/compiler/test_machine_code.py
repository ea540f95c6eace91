"""The SASS of the default configs."""

import pytest

import cutlass_fuse as cf
from cutlass_fuse.compiler import build_kernel
from support import configs
from support.sass import Code, disassemble


def disassembled(cubin):
    return [each.opcode for each in Code(disassemble(cubin)).instructions]


@cf.fuse
def bias_gelu(x, w, b):
    return cf.gelu(x @ w.T + b, approximate="tanh")


HOPPER = {"HGMMA", "UTMALDG", "USETMAXREG", "ACQBULK"}  # The last is griddepcontrol.wait.


@pytest.mark.parametrize(
    ("config", "arch", "wanted"),
    [
        (configs.COOPERATIVE, "sm_90a", HOPPER | {"UTMASTG"}),
        (configs.PINGPONG, "sm_90a", HOPPER | {"UTMASTG"}),
        (configs.SWAPPED, "sm_90a", HOPPER),
        (configs.STREAM_K, "sm_90a", HOPPER),
        (configs.AMPERE, "sm_80", {"HMMA", "LDGSTS", "LDSM"}),
    ],
    ids=lambda value: str(value) if isinstance(value, cf.TileConfig) else "",
)
def test_the_fast_instructions_are_there_with_no_spill_or_call(config, arch, wanted):
    shapes = [(16 if config.swap else 4096, 768), (3072, 768), (3072,)]
    specs = [cf.TensorSpec(shape, "bf16") for shape in shapes]
    (kernel,) = bias_gelu.with_config(config).plan(*specs, arch=arch).kernels
    opcodes = disassembled(kernel.cubin)
    assert wanted <= set(opcodes)
    assert not {"CALL", "STL", "LDL"} & set(opcodes)
    assert kernel.resources.instructions == len(opcodes)
    assert (kernel.resources.spill_bytes, kernel.resources.warnings) == (0, ())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100", "sm_120"])
def test_resources_are_read_from_the_cubin_and_the_report(arch):
    source = """
    extern "C" __global__ void __maxnreg__(24) crowded(float volatile* data) {
      __shared__ float volatile staged[100];
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = data[i];
      staged[threadIdx.x] = 1;
      for (int i = 0; i < 64; ++i) data[i] = held[i];
    }"""
    binary = build_kernel(source, arch)
    assert binary.resources.instructions == len(disassembled(binary.cubin))
    assert (binary.resources.registers, binary.resources.shared_bytes) == (24, 400)
    assert binary.resources.spill_bytes >= 4 * 40
