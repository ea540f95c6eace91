"""A compiled kernel, and what it uses of an SM."""

import dataclasses
import json
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

_INSTRUCTION_BYTES = 16
_NOP_OPCODE = 0x918  # the low 12 bits of an instruction, from Volta to Blackwell


@dataclass(frozen=True, slots=True)
class Resources:
    registers: int  # for each thread at launch; a Hopper GEMM then moves them between warpgroups
    spill_bytes: int
    shared_bytes: int  # static and dynamic
    instructions: int  # SASS, without the padding at the end
    stack_bytes: int = 0
    warnings: tuple[str, ...] = ()  # ptxas's, "Potential Performance Loss" among them


@dataclass(frozen=True, eq=False)
class Binary:
    """`layout` has a GEMM's field offsets, and the sizes of its two parameters."""

    entry: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    resources: Resources
    layout: Mapping[str, int] = field(repr=False)

    def to_bytes(self) -> bytes:
        fields = [self.entry, self.ptx, dataclasses.asdict(self.resources), self.layout]
        return json.dumps(fields).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Binary":
        fields, _, cubin = stored.partition(b"\n")
        entry, ptx, resources, layout = json.loads(fields)
        resources["warnings"] = tuple(resources["warnings"])
        return cls(entry, ptx, cubin, Resources(**resources), layout)


def _code_sections(cubin: bytes) -> list[bytes]:
    """The executable sections of a 64-bit ELF file."""
    table, entry_size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    headers = (struct.unpack_from("<8xQ8xQQ", cubin, table + i * entry_size) for i in range(count))
    return [cubin[offset : offset + size] for flags, offset, size in headers if flags & 4]


def _instructions(code: bytes) -> int:
    opcodes = [low & 0xFFF for (low,) in struct.iter_unpack(f"<H{_INSTRUCTION_BYTES - 2}x", code)]
    while opcodes and opcodes[-1] == _NOP_OPCODE:
        opcodes.pop()
    return len(opcodes)


def resources_of(cubin: bytes, report: str, dynamic_shared_bytes: int) -> Resources:
    """From a cubin and what `ptxas -v` said of it."""

    def total(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, report)))

    return Resources(
        registers=total(r"Used (\d+) registers"),
        spill_bytes=total(r"(\d+) bytes spill stores"),
        shared_bytes=total(r"(\d+) bytes smem") + dynamic_shared_bytes,
        instructions=sum(map(_instructions, _code_sections(cubin))),
        stack_bytes=total(r"(\d+) bytes stack frame"),
        warnings=tuple(re.findall(r"^.*(?:warning|Performance Loss).*$", report, re.MULTILINE)),
    )
