"""Pastes a visitor's PTX into the sockets of a GEMM's. See `emitters/socket_markers.cuh`."""

import re

from cutlass_fuse.compiler.ptx import Definition, Module, joined
from cutlass_fuse.errors import CompileError

_MARKER = re.compile(r"// socket (\w+)")
_KERNEL = re.compile(r"^\.visible \.entry gemm\(.*?^\{\n", re.MULTILINE | re.DOTALL)
_OPERANDS = re.compile(r"\.param \.align \d+ \.b8 (?:gemm_param_1|plug_store_param_0)\[\d+\]")
_WIRES = (
    "\t.reg .b32 wire_acc<256>;\n"
    "\t.reg .b32 wire_row, wire_column, wire_batch, wire_row_end, wire_number;\n"
    "\t.reg .b32 wire_shared, wire_thread;\n"
    "\t.reg .b64 wire_operands;\n"
)


def _pasted(plug: Definition) -> str:
    """A plug's body as a block. Its registers shadow the GEMM's; its labels get their own names."""
    body = plug.text[plug.text.index("{") + 1 : -1]
    body = body.replace(f"{plug.name}_param_0", "gemm_param_1").replace("$L__", f"${plug.name}_")
    body = re.sub(r"(?<![\w.$%])ret;", f"bra ${plug.name}_end;", body)
    return f"{{ // {plug.name}{body}${plug.name}_end:\n\t}}"


def _refuse_what_cannot_move(visitor: Module, gemm_prologue: str) -> None:
    for definition in visitor.definitions:
        if re.search(r"^\s*(\.extern )?\.shared\b", definition.text, re.MULTILINE):
            # ptxas would accept a total that no GPU can launch.
            problem = "declares shared memory of its own"
        elif definition.text.startswith(".extern"):
            problem = "is not defined in the visitor"
        elif definition.kind == "entry" and not definition.name.startswith("plug_"):
            problem = "is a kernel of its own"
        elif re.search(rf"(?<![\w$]){re.escape(definition.name)}(?![\w$])", gemm_prologue):
            problem = "is also a name in the GEMM"
        else:
            continue
        raise CompileError(f"cannot splice the visitor: {definition.name} {problem}")


def splice(gemm: str, visitor_ptx: str) -> str:
    """One kernel, from a pruned GEMM and a visitor that was compiled with its plugs."""
    visitor = Module.parse(visitor_ptx).pruned()
    plugs = visitor.entries()
    kernel = _KERNEL.search(gemm)
    operands = _OPERANDS.search(plugs["plug_store"].text) if "plug_store" in plugs else None
    if kernel is None or operands is None:
        raise CompileError("cannot splice: the GEMM or the visitor's store is missing")
    prologue = gemm[: kernel.start()]
    _refuse_what_cannot_move(visitor, prologue)
    if {f"plug_{name}" for name in _MARKER.findall(gemm)} != plugs.keys():
        raise CompileError("cannot splice: the GEMM's sockets are not the visitor's plugs")

    blocks = {name: _pasted(plug) for name, plug in plugs.items()}
    return "".join(
        (
            prologue,
            joined(each for each in visitor.definitions if each.kind != "entry"),
            _OPERANDS.sub(operands[0].replace("plug_store_param_0", "gemm_param_1"), kernel[0]),
            _WIRES,
            # The optimiser may have copied a socket, so every marker is filled.
            _MARKER.sub(lambda marker: blocks[f"plug_{marker[1]}"], gemm[kernel.end() :]),
        )
    )
