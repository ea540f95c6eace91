"""Checks of a kernel's machine code, for faults that ptxas may add and PTX cannot show.

Each follows every path of the control-flow graph, with a small state, and returns the instructions
at fault. Both ways of every branch are taken, so a path may be one that no thread runs.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass

from cutlass_fuse.compiler import toolchain

_LINE = re.compile(
    r"^(?P<label>\S+):$"
    r"|^\s+/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@\S+\s+)?(?P<text>.*?)\s*;"
    r"\s*/\* 0x[0-9a-f]{16} \*/\s*/\* (?P<high>0x[0-9a-f]{16}) \*/",
    re.MULTILINE,
)

_SHARED_LOADS = {"LDS", "LDSM"}
_BULK_LOADS = {"UTMALDG", "UBLKCP"}
_ARRIVALS = ("SYNCS.ARRIVE", "BAR", "UCGABAR_ARV")
# LD, ST, ATOM and RED take generic addresses. UTMACCTL.PF only prefetches a kernel's parameter.
_GLOBAL_ACCESS = re.compile(r"(LD|ST|ATOM|RED)G?|LDGSTS|UTMA(LDG|STG|REDG|PF)|UBLK(CP|RED|PF)")


@dataclass(frozen=True)
class Instruction:
    address: str
    guarded: bool
    text: str
    target: str | None  # the label that it names
    # An instruction of variable latency holds a scoreboard until its result is written, and
    # another waits for a set of scoreboards before it is issued.
    scoreboard: int  # 7 for none
    waits: frozenset

    @property
    def opcode(self):
        return re.match(r"\w+", self.text)[0]

    def __repr__(self):
        return f"{self.address}: {self.text}"


def disassemble(cubin):
    """nvdisasm's listing, with each instruction's encoding."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [toolchain.executable("nvdisasm"), "--print-code", "-hex", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Code:
    """The listing of one kernel. `instructions` leaves out the padding at the end."""

    def __init__(self, listing):
        self.instructions, self._labels = [], {}
        for line in _LINE.finditer(listing):
            if line["label"]:
                self._labels[line["label"]] = len(self.instructions)
                continue
            # Of the 128 bits, 110 to 112 are the scoreboard, and 116 to 121 the mask of waits.
            high, target = int(line["high"], 16), re.search(r"`\((\S+)\)", line["text"])
            waits = frozenset(board for board in range(6) if high >> 52 + board & 1)
            fields = line["address"], bool(line["guard"]), line["text"], target and target[1]
            self.instructions.append(Instruction(*fields, high >> 46 & 7, waits))
        while self.instructions[-1].opcode == "NOP":
            self.instructions.pop()
        self._returns = [i + 1 for i, each in enumerate(self.instructions) if each.opcode == "CALL"]

    def _successors(self, index):
        each = self.instructions[index]
        assert each.opcode not in ("BRX", "BRXU", "JMP", "JMX", "JMXU"), f"cannot follow {each}"
        otherwise = [index + 1] * each.guarded
        if each.opcode == "EXIT":
            return otherwise
        if each.opcode == "RET":
            return self._returns + otherwise
        if each.opcode in ("BRA", "CALL"):
            # As in `BRA P1, label` and `BRA.DIV UR4, label`, an operand is one more condition.
            return [self._labels[each.target], *([index + 1] if "," in each.text else otherwise)]
        return [index + 1]

    def states(self, first, after):
        """Each instruction, with each state in which some path comes to it.

        `after(instruction, state)` gives the state that the instruction leaves.
        """
        seen, pending = {(0, first)}, [(0, first)]
        while pending:
            index, state = pending.pop()
            state = after(self.instructions[index], state)
            found = {(successor, state) for successor in self._successors(index)} - seen
            seen |= found
            pending += found
        return [(self.instructions[i], state) for i, state in sorted(seen, key=lambda x: x[0])]


def early_arrivals(code):
    """The barrier arrivals that may hand a buffer to TMA while a shared load is in flight.

    A warp's shared loads and shuffles end in order, and ptxas relies on it: some get no scoreboard.
    The state is the scoreboards of the last load and of the shuffles since, and a wait for any of
    them empties it. So does MEMBAR, with which a proxy fence starts.
    """
    if not any(each.opcode in _BULK_LOADS for each in code.instructions):
        return []  # Among threads alone, a barrier does order the loads before it.

    def after(each, boards):
        if each.opcode in _SHARED_LOADS:
            return frozenset([each.scoreboard])
        if not boards or boards & each.waits or (each.opcode == "MEMBAR" and not each.guarded):
            return frozenset()
        return boards | {each.scoreboard} if each.opcode == "SHFL" else boards

    return [
        each
        for each, boards in code.states(frozenset(), after)
        if each.text.startswith(_ARRIVALS) and boards and not boards & each.waits
    ]


def _highest_register(each):
    """Vectors of up to four registers are aligned, so they never cross a budget's end."""
    numbers = [int(number) for number in re.findall(r"\bR(\d+)", each.text)]
    if product := re.match(r"\wGMMA\.64x(\d+)x", each.text):
        numbers[0] += int(product[1]) // 2 - 1  # It names only the first of its accumulators.
    return max(numbers, default=-1)


def registers_past_budget(code, at_launch):
    """The instructions that name a register which the last `setmaxnreg` did not leave the warp."""

    def after(each, budget):
        if each.opcode != "USETMAXREG":
            return budget
        new = int(each.text.split()[-1], 16)
        return min(budget, new) if each.guarded else new

    states = code.states(at_launch, after)
    return [each for each, budget in states if _highest_register(each) >= budget]


def early_global_accesses(code):
    """The accesses of global memory that may come before ACQBULK, which is griddepcontrol.wait."""

    def after(each, has_waited):
        return has_waited or (each.opcode == "ACQBULK" and not each.guarded)

    states = code.states(False, after)
    return [each for each, waited in states if not waited and _GLOBAL_ACCESS.fullmatch(each.opcode)]
