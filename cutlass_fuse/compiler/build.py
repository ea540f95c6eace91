"""Builds kernels: a GEMM once for each instantiation, and then only its visitor."""

import functools
import json
import os
import sys
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from cutlass_fuse.compiler import cache, toolchain
from cutlass_fuse.compiler.binary import Binary, resources_of
from cutlass_fuse.compiler.ptx import Module, parameter_sizes
from cutlass_fuse.compiler.splice import splice
from cutlass_fuse.emitters.gemm import ENTRY, gemm_source, plugged_source, socketed_source
from cutlass_fuse.emitters.gemm_headers import self_contained
from cutlass_fuse.errors import CompileError
from cutlass_fuse.gemm.template import GemmTemplate

# Part of every key: raise it when the same source would give a different entry.
_FORMAT = 1

_Compiled = tuple[str, dict[str, int]]  # PTX, and its layout


def _key(arch: str, *sources: str) -> str:
    return json.dumps([_FORMAT, toolchain.versions(), toolchain.NVRTC_FLAGS, arch, *sources])


def _compile_cutlass(template: GemmTemplate, source: str) -> _Compiled:
    if sys.stderr is not None and sys.stderr.isatty():
        sys.stderr.write(
            f"cutlass-fuse: compiling CUTLASS's {template.tile_m}x{template.tile_n} "
            f"{template.schedule} {template.dtype_a} GEMM for {template.arch}; "
            "this takes some seconds, and is kept for later runs\n"
        )
    module = Module.parse(toolchain.compile_to_ptx(source, template.arch, has_cutlass=True))
    return str(module.pruned()), module.layout()


# The folder is an argument of the two caches in memory so that moving it starts afresh.
@functools.lru_cache(maxsize=64)
def _socketed(template: GemmTemplate, _folder: Path) -> _Compiled:
    source = socketed_source(template)

    def make() -> bytes:
        return json.dumps(_compile_cutlass(template, source)).encode()

    ptx, layout = json.loads(cache.cached("gemm", _key(template.arch, source), make))
    return ptx, layout


def _built(key: str, make: Callable[[], Binary]) -> Binary:
    return Binary.from_bytes(cache.cached("kernel", key, lambda: make().to_bytes()))


@functools.lru_cache(maxsize=512)
def _gemm(template: GemmTemplate, visitor_source: str, one_piece: bool, folder: Path) -> Binary:
    if one_piece:
        sources = [gemm_source(template, visitor_source)]
    else:
        sources = [plugged_source(template, visitor_source), socketed_source(template)]
    # Given all 255 registers, ptxas may overlap an epilogue's elements until a few words spill.
    attempts: list[list[str]] = [[]] if template.has_tma else [[], ["--register-usage-level=2"]]

    def make() -> Binary:
        if one_piece:
            ptx, layout = _compile_cutlass(template, sources[0])
        else:
            visitor = toolchain.compile_to_ptx(sources[0], template.arch)
            gemm, layout = _socketed(template, folder)
            ptx = splice(gemm, visitor)
        layout = _with_parameter_sizes(layout, ptx)
        binaries = []
        for flags in attempts:
            cubin, report = toolchain.assemble(ptx, template.arch, *flags)
            resources = resources_of(cubin, report, template.shared_bytes)
            binaries.append(Binary(ENTRY, ptx, cubin, resources, layout))
            if not resources.spill_bytes:
                break
        return min(binaries, key=lambda binary: binary.resources.spill_bytes)

    return _built(_key(template.arch, *sources, *chain(*attempts)), make)


def _with_parameter_sizes(layout: dict[str, int], ptx: str) -> dict[str, int]:
    arguments, operands = parameter_sizes(ptx, ENTRY)
    return {**layout, "Arguments": arguments, "Operands": operands}


def build_gemm(template: GemmTemplate, visitor_source: str) -> Binary:
    """The GEMM with that visitor: spliced, or with `CUTFUSE_ONE_PIECE=1` compiled as one source."""
    one_piece = os.environ.get("CUTFUSE_ONE_PIECE", "0") not in ("", "0")
    return _gemm(template, visitor_source, one_piece, cache.directory())


@functools.lru_cache(maxsize=512)
def _kernel(source: str, arch: str, _folder: Path) -> Binary:
    whole = self_contained(source)

    def make() -> Binary:
        module = Module.parse(toolchain.compile_to_ptx(whole, arch)).pruned()
        if len(module.entries()) != 1:
            raise CompileError(f"expected one kernel, and found {list(module.entries())}")
        (entry,) = module.entries()
        cubin, report = toolchain.assemble(str(module), arch)
        return Binary(entry, str(module), cubin, resources_of(cubin, report, 0), {})

    return _built(_key(arch, whole), make)


def build_kernel(source: str, arch: str) -> Binary:
    """A source with one `extern "C"` kernel. It may include the headers in `emitters`."""
    return _kernel(source, arch, cache.directory())
