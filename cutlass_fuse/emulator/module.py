"""A loaded PTX module: its kernels, decoded as they run, and its own copy of its variables."""

from __future__ import annotations

import functools
import re

import numpy as np

from cutlass_fuse.emulator import syntax
from cutlass_fuse.emulator.errors import InvalidArgumentError
from cutlass_fuse.emulator.instructions import Code
from cutlass_fuse.emulator.kernel import Kernel
from cutlass_fuse.emulator.memory import Region
from cutlass_fuse.emulator.values import literal_bytes

_POINTER = re.compile(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?")


class Module:
    def __init__(self, ptx: str) -> None:
        self._source, self._kernels = _parse(ptx)
        self.target = self._source.target
        self.variables: dict[str, Region] = {}

    @property
    def entries(self) -> list[str]:
        return [name for name, function in self._source.functions.items() if function.is_entry]

    def kernel(self, entry: str) -> Kernel:
        return self.decoded(entry)[0]

    def decoded(self, entry: str) -> tuple[Kernel, Code]:
        if entry not in self._kernels:
            if entry not in self.entries:
                raise InvalidArgumentError(f"no kernel `{entry}`; the module has {self.entries}")
            kernel = Kernel(self._source, self._source.functions[entry])
            self._kernels[entry] = kernel, Code(kernel)
        return self._kernels[entry]

    def variable(self, name: str) -> Region:
        """The memory of a `.global` or `.const` variable, initialised when first asked for."""
        if name not in self.variables:
            variable = syntax.parse_variable(self._source.variables[name])
            items = re.findall(r"[^\s,{}]+", variable.initializer)
            data = b"".join(self._initial_bytes(item, variable.type) for item in items)
            region = Region.holding(data.ljust(variable.size, b"\0"), variable.space == "global")
            self.variables.setdefault(name, region)
        return self.variables[name]

    def _initial_bytes(self, item: str, type_name: str) -> bytes:
        if pointer := _POINTER.fullmatch(item):
            return np.uint64(self.variable(pointer[1]).start + int(pointer[2] or 0)).tobytes()
        return literal_bytes(item, type_name)


# A decoded GEMM takes several megabytes, which bounds how many are worth keeping.
@functools.lru_cache(maxsize=16)
def _parse(ptx: str) -> tuple[syntax.Source, dict[str, tuple[Kernel, Code]]]:
    return syntax.parse_module(ptx), {}
