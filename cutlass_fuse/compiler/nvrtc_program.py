"""One NVRTC compile. As a script, it reads the arguments as JSON and prints the result as JSON.

It imports nothing of the package, so that a process started for it is quick. NVRTC is loaded by its
path: `cuda.bindings` would take whichever one the process holds already, such as the CUDA 12 one
that some builds of torch load.
"""

import ctypes
import functools
import json
import signal
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path


@functools.cache
def _load(library: str) -> ctypes.CDLL:
    nvrtc = ctypes.CDLL(library)
    nvrtc.nvrtcGetErrorString.restype = c_char_p
    # NVRTC opens this by name when it compiles, and 13.0 does not look in its own folder.
    major, minor = c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    ctypes.CDLL(f"{Path(library).parent}/libnvrtc-builtins.so.{major.value}.{minor.value}")
    return nvrtc


def _strings(texts: list[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_program(
    library: str, source: str, options: list[str], headers: dict[str, str]
) -> tuple[bool, str]:
    """Whether it compiled, and then the PTX, or else the log."""
    nvrtc, program = _load(library), c_void_p()
    texts, names = _strings(list(headers.values())), _strings(list(headers))
    status = nvrtc.nvrtcCreateProgram(
        byref(program), source.encode(), b"kernel.cu", len(headers), texts, names
    )
    if status:
        return False, nvrtc.nvrtcGetErrorString(status).decode()
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        measure, fetch = (
            (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            if status
            else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        )
        size = c_size_t()
        measure(program, byref(size))
        text = ctypes.create_string_buffer(size.value)
        fetch(program, text)
        message = text.value or nvrtc.nvrtcGetErrorString(status)
        return not status, message.decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for NVRTC.
    json.dump(compile_program(*json.load(sys.stdin)), sys.stdout)
