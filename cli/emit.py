"""A plan as stand-alone CUDA C++: its kernels, and a C function that launches them."""

import re
import struct
import textwrap
from collections.abc import Iterator
from pathlib import Path

from cutlass_fuse.cli.operands import describe
from cutlass_fuse.cli.text import printable
from cutlass_fuse.compiler.toolchain import nvcc_flags
from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.gemm_headers import self_contained
from cutlass_fuse.errors import FusionError
from cutlass_fuse.launch import Block, Buffer, Pointer, Scalar, TensorMap
from cutlass_fuse.planner import Kernel, Plan
from cutlass_fuse.runtime.device import map_encoding
from cutlass_fuse.runtime.problem import Problem

_SYSTEM_INCLUDE = re.compile(r"^#include <.*\n", re.MULTILINE)


def _comment(text: str) -> str:
    """A backslash at the end of a line would carry a comment on into the code."""
    lines = (line[: -len(line.lstrip()) or None] + printable(line) for line in text.splitlines())
    return "".join(f"// {line}".rstrip("\\ ") + "\n" for line in lines)


def _braces(numbers: tuple[int, ...]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _address(buffer: Buffer, offset: int = 0) -> str:
    if buffer.space == "workspace":
        return f"at(workspace, {buffer.slot + offset})"
    return f"at({buffer.space}{buffer.slot}, {offset})"


def _parameter(name: str, block: Block) -> Iterator[str]:
    data = block.data + bytes(-len(block.data) % 4)
    words = ", ".join(str(word) for (word,) in struct.iter_unpack("<I", data))
    yield f"Parameter<{len(data) // 4}> {name} = {{{{"
    yield from textwrap.wrap(words, 92, initial_indent="    ", subsequent_indent="    ")
    yield "}};"
    for offset, field in block.patches:
        match field:
            case Pointer(buffer, shift):
                yield f"{name}.set({offset}, {_address(buffer, shift)});"
            case Scalar(slot, dtype):
                yield f"{name}.set<{_scalar_type(dtype)}>({offset}, input{slot});"
            case TensorMap(Pointer(buffer, shift)):
                data_type, swizzle = map_encoding(field)
                sizes = ", ".join(map(_braces, (field.extents, field.strides, field.box)))
                yield f"CUTFUSE_TRY({name}.encode({offset}, {_address(buffer, shift)},"
                yield f"    {{{data_type}, {swizzle}, {len(field.extents)}, {sizes}}}));"


def _scalar_type(dtype: DType) -> str:
    return "float" if dtype.kind == "float" else "long long"


def _launch(kernel: Kernel, entry: str) -> Iterator[str]:
    launch = kernel.launch
    if launch.uploads:
        raise FusionError("a kernel that reads a table of operands cannot be emitted")
    limit = "cudaFuncAttributeMaxDynamicSharedMemorySize"
    # This also makes the device's context current, which encoding a tensor map needs.
    yield f"void const* kernel = {entry}_address();"
    yield f"CUTFUSE_TRY(cudaFuncSetAttribute(kernel, {limit}, {launch.shared_bytes}));"
    names = [f"parameter{number}" for number in range(len(launch.parameters))]
    for name, block in zip(names, launch.parameters, strict=True):
        yield from _parameter(name, block)
    for buffer in launch.zeroed:
        yield f"CUTFUSE_TRY(cudaMemsetAsync({_address(buffer)}, 0, {buffer.nbytes}, stream));"
    dependent = launch.dependent and not launch.zeroed and kernel.target.capability >= 90
    yield f"void* parameters[] = {{{', '.join('&' + name for name in names)}}};"
    yield (
        f"CUTFUSE_TRY(launch(kernel, {_braces(launch.grid)}, {launch.threads}, "
        f"{_braces(launch.cluster)}, {launch.shared_bytes}, {str(dependent).lower()}, "
        "parameters, stream));"
    )


def _declaration(name: str, problem: Problem, plan: Plan) -> str:
    parameters = []
    for slot, (value, spec) in enumerate(
        zip(problem.fusions[0].inputs, problem.inputs, strict=True)
    ):
        kind = "void const*" if spec else _scalar_type(value.dtype)
        what = f"{describe(spec)}, strides {spec.strides}" if spec else "a number"
        parameters.append((f"{kind} input{slot},", f"{value.label or 'unnamed'}: {what}"))
    for slot, spec in enumerate(plan.outputs):
        parameters.append((f"void* output{slot},", f"{describe(spec)}, strides {spec.strides}"))
    parameters.append(("void* workspace,", f"{plan.workspace_bytes} bytes, aligned to 256"))
    lines = "".join(f"    {code:22}{_comment(comment)}" for code, comment in parameters)
    return f'extern "C" cudaError_t {name}(\n{lines}    cudaStream_t stream)'


def _device_code(kernel: Kernel, entry: str, is_gemm: bool) -> str:
    """The kernel under a name of its own, and a function that gives its address."""
    before, _, after = self_contained(kernel.source).rpartition(f" {kernel.binary.entry}(")
    source = f"{before} {entry}({after}"
    address = f'\nextern "C" void const* {entry}_address() {{ return (void const*){entry}; }}\n'
    if is_gemm:
        return source + address
    # Passes define the same helpers as each other and as the GEMM, so each gets a namespace.
    includes = "".join(_SYSTEM_INCLUDE.findall(source))
    body = _SYSTEM_INCLUDE.sub("", source).replace('extern "C" __global__', "__global__")
    return f"{includes}namespace {entry}_code {{\n{body}{address}}}  // namespace {entry}_code\n"


def emit(name: str, title: str, problem: Problem, plan: Plan) -> list[str]:
    """The main file, and one more for each GEMM after the first: its constants are global."""
    entries = {kernel: f"{name}_{kernel.name}{i}" for i, kernel in enumerate(plan.kernels, 1)}
    declaration = _declaration(name, problem, plan)
    flags = [flag for flag in nvcc_flags(plan.target.arch) if not flag.startswith("-I")]
    introduction = (
        f"{title}\n\n{plan}\n\n"
        f"Build with CUDA 13 and the headers of CUTLASS 4.2 (`cutfuse doctor` shows the flags):\n"
        f"  nvcc {' '.join(flags)} -I<cutlass>/include -c\n\n"
        f"The function below launches for exactly these sizes, planned for {plan.target.sm_count} "
        "SMs. Its pointers\nare device memory, aligned to 16 bytes; outputs may not overlap inputs."
    )
    passes = [kernel for kernel in plan.kernels if kernel not in plan.gemms]
    parts = [
        f"{_comment(introduction)}\n#include <cuda_runtime.h>\n\n{declaration};\n",
        *(_device_code(kernel, entries[kernel], is_gemm=False) for kernel in passes),
        *(_device_code(kernel, entries[kernel], is_gemm=True) for kernel in plan.gemms[:1]),
        Path(__file__).with_name("launcher.cuh").read_text(encoding="utf-8"),
        "".join(f'extern "C" void const* {entry}_address();\n' for entry in entries.values()),
    ]
    body = ["using namespace cutfuse_host;"]
    for kernel, entry in entries.items():
        body += ["{", *("  " + line for line in _launch(kernel, entry)), "}"]
    body.append("return cudaSuccess;")
    parts.append(declaration + " {\n" + "".join(f"  {line}\n" for line in body) + "}\n")
    others = [_device_code(kernel, entries[kernel], is_gemm=True) for kernel in plan.gemms[1:]]
    return ["\n".join(parts), *others]
