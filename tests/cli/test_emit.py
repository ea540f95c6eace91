"""nvcc builds the emitted file, and its own host code launches nvcc's PTX in the emulator."""

import ctypes
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from cutlass_fuse.cli.workloads import make_workload
from cutlass_fuse.compiler import toolchain
from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.runtime import EmulatedDevice
from cutlass_fuse.tuning.checker import Checker
from cutlass_fuse.tuning.scratch import Scratch
from support import driver_types
from support.configs import AMPERE, COOPERATIVE, PINGPONG, SERIAL_SPLIT
from support.runs import cutfuse

pytestmark = pytest.mark.emulated

LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.POINTER(driver_types.LaunchConfig),
    ctypes.POINTER(ctypes.c_void_p),
)
CLUSTER_DIMENSION, DEPENDENT = 4, 6  # cudaLaunchAttributeID
OPERANDS = ["x=200x264", "w=136x264", "b=bf16:136", "v=72x136", "s=0.5"]
WITH_A_PASS = "y = gelu(x @ w.T * s + b); y, y.float().sum()"


def build(folder, arch):
    """A library of all the emitted files, and the PTX that nvcc made of each."""
    sources = sorted(folder.glob("*.cu"))
    stand_in = Path(__file__).with_name("cudart_stand_in.cpp")
    nvcc = [toolchain.executable("nvcc"), *toolchain.nvcc_flags(arch), "-Xcompiler=-fPIC"]
    subprocess.run([*nvcc, "--keep", "-c", *sources, stand_in], cwd=folder, check=True)
    objects = [source.stem + ".o" for source in (*sources, stand_in)]
    subprocess.run(["g++", "-shared", *objects, "-o", "kernel.so"], cwd=folder, check=True)
    paths = [path for path in folder.glob("*.ptx") if f".target {arch}\n" in path.read_text()]
    # Lazily: nvcc's own <<<>>> stubs name runtime functions that are never called.
    library = ctypes.CDLL(None)
    library.dlopen.restype = ctypes.c_void_p
    handle = library.dlopen(bytes(folder / "kernel.so"), os.RTLD_LAZY)
    assert handle
    return ctypes.CDLL("kernel.so", handle=handle), [path.read_text() for path in paths]


@pytest.mark.parametrize(
    ("expression", "arch", "config"),
    [
        (WITH_A_PASS, "sm_90a", COOPERATIVE),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in (
                (WITH_A_PASS, "sm_90a", SERIAL_SPLIT),
                (WITH_A_PASS, "sm_80", AMPERE),
                ("(relu(x @ w.T + b) @ v.T * s).amax(0)", "sm_90a", PINGPONG),
            )
        ),
    ],
    ids=str,
)
def test_nvcc_build_gives_the_bits_of_the_spliced_kernel(
    capsys, tmp_path, expression, arch, config
):
    options = ["--arch", arch, "--config", config, "-o", tmp_path / "kernel.cu"]
    assert cutfuse(capsys, "emit", expression, *OPERANDS, *options).status == 0
    library, modules = build(tmp_path, arch)
    device = EmulatedDevice(arch, "late", 0, None, False)
    modules = [device.machine.load(ptx) for ptx in modules]
    errors = []

    def guarded(function):
        def call(*arguments):
            try:
                function(*arguments)
            except Exception as error:  # Nothing can be raised through the C frames.
                errors.append(error)
            return len(errors)

        return call

    def launch(name, config, pointers):
        config, name = config[0], name.decode()
        module = next(each for each in modules if name in each.entries)
        sizes = [parameter.size for parameter in module.kernel(name).entry.parameters]
        attributes = {a.id: tuple(a.value[:3]) for a in config.attributes[: config.attribute_count]}
        device.machine.launch(
            module, name, tuple(config.grid), config.block[0],
            attributes.get(CLUSTER_DIMENSION, (1, 1, 1)), config.shared_bytes,
            [ctypes.string_at(pointers[i], size) for i, size in enumerate(sizes)],
            DEPENDENT in attributes,
        )  # fmt: skip

    callbacks = {
        "encode_tiled": driver_types.ENCODE_TILED(guarded(driver_types.encode_tiled)),
        "launch_kernel": LAUNCH(guarded(launch)),
    }
    for name, callback in callbacks.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value

    def run(values, stream):
        typed = [ctypes.c_float(v) if isinstance(v, float) else ctypes.c_void_p(v) for v in values]
        assert (library.fused_gemm(*typed, None), errors) == (0, [])

    problem = make_workload(expression, OPERANDS, {}).problem()
    plan = problem.plan(target_for(arch), config=config)
    assert len(plan.kernels) > len(plan.gemms)
    with ExitStack() as stack:
        scratch = Scratch(stack, problem, plan.outputs, device)
        spliced = scratch.load(plan)
        assert Checker(scratch).fault(spliced) is None

        def results(executable):
            scratch.run_poisoned(executable, 0xFF)
            places = [(scratch.output_address(n), spec) for n, spec in enumerate(plan.outputs)]
            return [device.read(address, spec.nbytes).tobytes() for address, spec in places]

        assert results(SimpleNamespace(run=run)) == results(spliced)
