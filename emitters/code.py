"""Lines of C++, and identifiers that are safe to put in them."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from cutlass_fuse.dtypes import DType

_TYPES = {
    DType.bool: "bool",
    DType.u8: "unsigned char",
    DType.i8: "signed char",
    DType.i16: "short",
    DType.i32: "int",
    DType.i64: "long long",
    DType.e4m3: "cutfuse::e4m3",
    DType.e5m2: "cutfuse::e5m2",
    DType.f16: "cutfuse::f16",
    DType.bf16: "cutfuse::bf16",
    DType.f32: "float",
}


def stored_type(dtype: DType) -> str:
    """The C++ type of an element in memory."""
    return _TYPES[dtype]


def held_type(dtype: DType) -> str:
    """The C++ type of a value in a register."""
    return _TYPES[dtype.compute]


def stem(label: str | None, otherwise: str = "value") -> str:
    """The start of an identifier, from any text. It needs a suffix to be clear of keywords.

    It is in lower case, which keeps it clear of macros such as M_PI_2.
    """
    text = "_".join(re.findall("[a-z0-9]+", (label or "").lower()))[:32].rstrip("_")
    return text if text[:1].isalpha() else otherwise


class Code:
    """Indented lines, and the source of the local names in them."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = ""
        self._names = 0

    def name(self, label: str | None = None) -> str:
        """A new identifier. It ends in a number, as no hand-written name in a kernel may."""
        self._names += 1
        return f"{stem(label)}_{self._names}" if label else f"t{self._names}"

    def line(self, text: str = "") -> None:
        self._lines.append(self._indent + text if text else "")

    @contextmanager
    def block(self, header: str = "", end: str = "}") -> Iterator[None]:
        """`header { ... }`."""
        self.line(f"{header} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line(end)

    def loop(
        self, counter: str, stop: int | str, step: int | str = 1, *, start: int = 0, unrolls: bool
    ) -> AbstractContextManager[None]:
        """A counted loop that is unrolled in full, or not at all."""
        self.line("#pragma unroll" if unrolls else "#pragma unroll 1")
        advance = f"++{counter}" if step == 1 else f"{counter} += {step}"
        return self.block(f"for (int {counter} = {start}; {counter} < {stop}; {advance})")

    def unrolled(
        self, counter: str, stop: int | str, step: int | str = 1
    ) -> AbstractContextManager[None]:
        """A loop whose `counter` may index registers."""
        return self.loop(counter, stop, step, unrolls=True)

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"
