"""One NVRTC compile. As a script, it reads the arguments as JSON and prints the result as JSON.

It imports nothing of the package, so that a process started for it is quick.
"""

import json
import signal
import sys

from cuda.bindings import nvrtc


def compile_program(source: str, options: list[str], headers: dict[str, str]) -> tuple[bool, str]:
    """Whether it compiled, and then the PTX, or else the log."""
    status, program = nvrtc.nvrtcCreateProgram(
        source.encode(),
        b"kernel.cu",
        len(headers),
        [text.encode() for text in headers.values()],
        [name.encode() for name in headers],
    )
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        return False, status.name
    try:
        flags = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        compiled: bool = status == nvrtc.nvrtcResult.NVRTC_SUCCESS
        size, fetch = (
            (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
            if compiled
            else (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        )
        text = bytearray(size(program)[1])
        fetch(program, text)
        return compiled, text.decode(errors="replace").rstrip("\0") or status.name
    finally:
        nvrtc.nvrtcDestroyProgram(program)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for NVRTC.
    json.dump(compile_program(*json.load(sys.stdin)), sys.stdout)
