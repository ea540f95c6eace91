"""The SASS of the default configs."""

import re
import subprocess

import pytest

import cutlass_fuse as cf
from cutlass_fuse.compiler import build_kernel, toolchain
from support import configs


def disassembled(cubin, folder):
    """The opcodes, without the padding at the end."""
    (folder / "kernel.cubin").write_bytes(cubin)
    command = [toolchain.executable("nvdisasm"), "-c", folder / "kernel.cubin"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    opcodes = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z0-9_]+)", text, re.MULTILINE)
    while opcodes[-1] == "NOP":
        opcodes.pop()
    return opcodes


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
def test_the_fast_instructions_are_there_with_no_spill_or_call(config, arch, wanted, tmp_path):
    shapes = [(16 if config.swap else 4096, 768), (3072, 768), (3072,)]
    specs = [cf.TensorSpec(shape, "bf16") for shape in shapes]
    (kernel,) = bias_gelu.with_config(config).plan(*specs, arch=arch).kernels
    opcodes = disassembled(kernel.cubin, tmp_path)
    assert wanted <= set(opcodes)
    assert not {"CALL", "STL", "LDL"} & set(opcodes)
    assert kernel.resources.instructions == len(opcodes)
    assert (kernel.resources.spill_bytes, kernel.resources.warnings) == (0, ())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100", "sm_120"])
def test_resources_are_read_from_the_cubin_and_the_report(arch, tmp_path):
    source = """
    extern "C" __global__ void __maxnreg__(24) crowded(float volatile* data) {
      __shared__ float volatile staged[100];
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = data[i];
      staged[threadIdx.x] = 1;
      for (int i = 0; i < 64; ++i) data[i] = held[i];
    }"""
    binary = build_kernel(source, arch)
    assert binary.resources.instructions == len(disassembled(binary.cubin, tmp_path))
    assert (binary.resources.registers, binary.resources.shared_bytes) == (24, 400)
    assert binary.resources.spill_bytes >= 4 * 40
