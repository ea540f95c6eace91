"""NVRTC, ptxas and the headers. Nothing here loads a tool until it compiles.

Each is found through its wheel's metadata, wherever on `sys.path` the wheel is, so the versions in
the cache's keys are those of the files in use. Programs whose wheel is absent are taken from PATH.
"""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from cutlass_fuse.errors import CompileError

# The wheel of each part, and where in that wheel it is.
_PARTS = {
    "nvrtc": ("nvidia-cuda-nvrtc", "nvidia/cu13/lib/libnvrtc.so.13"),
    "cudart": ("nvidia-cuda-runtime", "nvidia/cu13/include"),
    "cccl": ("nvidia-cuda-cccl", "nvidia/cu13/include/cccl"),
    "cutlass": ("nvidia-cutlass", "cutlass_library/source/include"),
}

# Without --no-cache, NVRTC starts the driver in order to keep a cache of its own.
NVRTC_FLAGS = ("-std=c++17", "-default-device", "-DNDEBUG", "-w", "--no-cache")

# CuTe includes these whatever the kernel. Ours use nothing of them, so NVRTC is given empty ones.
_STAND_IN_HEADERS = dict.fromkeys(
    (
        "cute/arch/mma_sm90_gmma_sparse.hpp",
        "cute/atom/mma_traits_sm100.hpp",
        "cute/atom/mma_traits_sm120.hpp",
        "cute/atom/mma_traits_sm120_sparse.hpp",
        "cute/atom/copy_traits_sm100_tma.hpp",
        "cute/algorithm/cooperative_copy.hpp",
        "cute/algorithm/cooperative_gemm.hpp",
        "cute/util/print_latex.hpp",
    ),
    "",
) | {"cute/atom/copy_traits_sm100.hpp": "namespace cute { struct SM100_TMEM_LOAD_32dp32b32x; }"}


class _Installed(NamedTuple):
    path: str
    version: str


def _in_wheel(wheel: str, relative: str) -> _Installed | None:
    from importlib import metadata

    for found in metadata.distributions(name=wheel):
        path = str(found.locate_file(relative))
        if os.path.exists(path):
            return _Installed(os.path.abspath(path), found.version)
    return None


@functools.cache
def _part(name: str) -> _Installed:
    wheel, relative = _PARTS[name]
    found = _in_wheel(wheel, relative)
    if found is None:
        raise CompileError(f"cannot find {relative}; install {wheel}")
    return found


@functools.cache
def _program(name: str) -> _Installed:
    wheel = f"nvidia-cuda-{'nvcc' if name == 'ptxas' else name}"
    if found := _in_wheel(wheel, f"nvidia/cu13/bin/{name}"):
        return found
    path = shutil.which(name)
    if path is None:
        raise CompileError(f"cannot find {name}; install {wheel}, or put CUDA 13's bin on PATH")
    child = subprocess.run([path, "--version"], capture_output=True, text=True)
    version = re.search(r"\bV(\d+\.\d+\.\d+)", child.stdout)
    if version is None:
        raise CompileError(f"{path} does not tell its version; install {wheel}\n{child.stderr}")
    return _Installed(os.path.abspath(path), version[1])


def _release(version: str) -> tuple[int, int]:
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


@functools.cache
def versions() -> dict[str, str]:
    """The version of each tool and set of headers, which must work together."""
    nvrtc, ptxas = _part("nvrtc"), _program("ptxas")
    major, minor = _release(nvrtc.version)
    # An older ptxas cannot read NVRTC's PTX, and the next major one's cubins need a newer driver.
    if not (major, minor) <= _release(ptxas.version) < (major + 1, 0):
        raise CompileError(
            f"{ptxas.path} is version {ptxas.version}, but NVRTC {nvrtc.version} needs a ptxas of "
            f"CUDA {major}, from {major}.{minor} on; install nvidia-cuda-nvcc=={major}.{minor}.*"
        )
    tools = {"nvrtc": nvrtc.version, "ptxas": ptxas.version}
    return tools | {name: _part(name).version for name in _PARTS}


def nvrtc_library() -> str:
    return _part("nvrtc").path


def _crt_directory() -> str:
    """Where the compiler's own headers, `crt/...`, are: in their wheel, or in ptxas's toolkit."""
    if found := _in_wheel("nvidia-cuda-crt", "nvidia/cu13/include/crt"):
        return os.path.dirname(found.path)
    toolkit = Path(executable("ptxas")).resolve().parent.parent
    for directory in (toolkit / "include", *toolkit.glob("targets/*/include")):
        if (directory / "crt").is_dir():
            return str(directory)
    raise CompileError(f"cannot find the crt headers in {toolkit}; install nvidia-cuda-crt")


@functools.cache
def include_directories() -> tuple[str, ...]:
    cutlass, cudart, cccl = (_part(name).path for name in ("cutlass", "cudart", "cccl"))
    # CUTLASS includes both <cuda/std/...> and <cccl/cuda/std/...>.
    return tuple(dict.fromkeys((cutlass, cudart, os.path.dirname(cccl), cccl, _crt_directory())))


def executable(name: str) -> str:
    """The path of a CUDA program, such as `ptxas` or `nvcc`."""
    return _program(name).path


def _virtual(arch: str) -> str:
    return arch.replace("sm_", "compute_")


def nvcc_flags(arch: str) -> list[str]:
    """What nvcc needs to build a kernel's source."""
    return [
        f"-gencode=arch={_virtual(arch)},code={arch}",
        "-std=c++17",
        "--expt-relaxed-constexpr",
        "-DNDEBUG",
        *(f"-I{directory}" for directory in include_directories()),
    ]


def compile_to_ptx(source: str, arch: str, *, has_cutlass: bool = False) -> str:
    """NVRTC's PTX for a self-contained source.

    NVRTC parses in one thread of a process at a time, and cannot be interrupted, so the long
    compiles of CUTLASS each get a process.
    """
    options = [
        f"-arch={_virtual(arch)}",
        *NVRTC_FLAGS,
        *(f"-I{directory}" for directory in include_directories()),
    ]
    if has_cutlass:
        child = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("nvrtc_program.py")],
            input=json.dumps([nvrtc_library(), source, options, _STAND_IN_HEADERS]),
            capture_output=True,
            text=True,
        )
        if child.returncode:
            raise CompileError(f"NVRTC stopped with status {child.returncode}:\n{child.stderr}")
        compiled, text = json.loads(child.stdout)
    else:
        from cutlass_fuse.compiler.nvrtc_program import compile_program

        compiled, text = compile_program(nvrtc_library(), source, [*options, "--minimal"], {})
    if not compiled:
        raise CompileError(f"NVRTC refused the kernel:\n{text}")
    return str(text)


def assemble(ptx: str, arch: str, *flags: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report on it."""
    with tempfile.TemporaryDirectory(prefix="cutfuse-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [executable("ptxas"), f"-arch={arch}", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        child = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
        if child.returncode:
            raise CompileError(f"ptxas stopped with status {child.returncode}:\n{child.stderr}")
        return Path(folder, "kernel.cubin").read_bytes(), child.stderr
