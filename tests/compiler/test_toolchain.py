"""Finding the tools and headers on machines that are laid out in other ways."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from cutlass_fuse.compiler import toolchain
from cutlass_fuse.errors import CompileError

KERNEL = 'extern "C" __global__ void fill(int* out) { *out = 7; }'


def forget():
    for value in vars(toolchain).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()


@pytest.fixture
def uninstall(monkeypatch):
    """Hides wheels from the toolchain, which then looks for everything afresh."""
    installed = metadata.distributions

    def hide(*wheels):
        monkeypatch.setattr(
            metadata, "distributions", lambda name: () if name in wheels else installed(name=name)
        )
        forget()

    yield hide
    forget()


@pytest.fixture
def toolkit(tmp_path, monkeypatch, uninstall):
    """Makes a system toolkit whose ptxas claims some version, in place of the compiler's wheels."""
    real, crt = toolchain.executable("ptxas"), toolchain._crt_directory()

    def make(version, include="include"):
        ptxas = tmp_path / "bin/ptxas"
        ptxas.parent.mkdir(exist_ok=True)
        ptxas.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo "release x, V{version}" || "{real}" "$@"\n'
        )
        ptxas.chmod(0o755)
        if include and not (tmp_path / include).exists():
            (tmp_path / include).mkdir(parents=True)
            (tmp_path / include / "crt").symlink_to(Path(crt, "crt"))
        monkeypatch.setenv("PATH", str(ptxas.parent))
        uninstall("nvidia-cuda-nvcc", "nvidia-cuda-crt")

    return make


@pytest.fixture
def release():
    return ".".join(toolchain.versions()["nvrtc"].split(".")[:2])


@pytest.mark.parametrize("include", ["include", "targets/x86_64-linux/include"])
def test_a_system_toolkit_does_for_the_compilers_wheels(toolkit, release, tmp_path, include):
    toolkit(f"{release}.1", include)
    assert toolchain.executable("ptxas") == str(tmp_path / "bin/ptxas")
    assert toolchain.include_directories()[-1] == str(tmp_path / include)
    ptx = toolchain.compile_to_ptx(f"#include <mma.h>\n{KERNEL}", "sm_80", has_cutlass=True)
    assert toolchain.assemble(ptx, "sm_80")[0].startswith(b"\x7fELF")


def test_the_version_of_a_ptxas_on_path_is_its_own(toolkit, release):
    for version in (f"{release}.1", f"{release}.2"):
        toolkit(version)
        assert toolchain.versions()["ptxas"] == version


@pytest.mark.parametrize("version", ["12.9.86", "14.0.1"])
def test_a_ptxas_that_does_not_go_with_nvrtc_is_named(toolkit, release, tmp_path, version):
    toolkit(version)
    message = f"{tmp_path}/bin/ptxas is version {version}.* install nvidia-cuda-nvcc=={release}"
    with pytest.raises(CompileError, match=message):
        toolchain.versions()


def test_a_toolkit_without_headers_or_a_version_is_named(toolkit, release):
    toolkit(f"{release}.1", include=None)
    with pytest.raises(CompileError, match=r"crt headers .* install nvidia-cuda-crt"):
        toolchain.include_directories()
    toolkit("")
    with pytest.raises(CompileError, match="ptxas does not tell its version"):
        toolchain.versions()


@pytest.mark.parametrize(
    "part", ["cuda-nvrtc", "cuda-nvcc", "cuda-runtime", "cuda-cccl", "cutlass"]
)
def test_a_missing_wheel_is_named(uninstall, monkeypatch, part):
    if part == "cuda-nvcc":
        monkeypatch.setenv("PATH", "")
    uninstall(f"nvidia-{part}")
    with pytest.raises(CompileError, match=f"cannot find .*; install nvidia-{part}"):
        toolchain.versions()


def test_a_wheel_on_pythonpath_gives_both_headers_and_version(uninstall, monkeypatch, tmp_path):
    (tmp_path / "nvidia/cu13/include/cccl").mkdir(parents=True)
    (tmp_path / "nvidia_cuda_cccl-13.0.1.dist-info").mkdir()
    (tmp_path / "nvidia_cuda_cccl-13.0.1.dist-info/METADATA").write_text("Version: 13.0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    uninstall()
    assert toolchain.versions()["cccl"] == "13.0.1"
    ours = [each for each in toolchain.include_directories() if each.startswith(str(tmp_path))]
    assert ours == [f"{tmp_path}/nvidia/cu13/include", f"{tmp_path}/nvidia/cu13/include/cccl"]


@pytest.mark.parametrize("name", ["libnvrtc.so.12", "libnvrtc.so.13"])
def test_another_nvrtc_in_the_process_is_not_used(tmp_path, name):
    """As when torch has loaded its own. This one refuses every program."""
    source = "int nvrtcCreateProgram() { return 1; } int nvrtcCompileProgram() { return 5; }"
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", tmp_path / name]
    subprocess.run(command, input=source, text=True, check=True)
    script = f"""
import ctypes
ctypes.CDLL({str(tmp_path / name)!r}, ctypes.RTLD_GLOBAL)
from cutlass_fuse.compiler import toolchain
print(toolchain.compile_to_ptx({KERNEL!r}, "sm_80"))
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    child = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    version = toolchain.versions()["nvrtc"].partition(".post")[0]
    assert f"V{version}" in child.stdout, child.stderr
