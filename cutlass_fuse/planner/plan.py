"""A plan: the kernels that run a program, and an account of them."""

import textwrap
from collections.abc import Iterable, Sequence
from functools import cached_property

from cutlass_fuse.gemm.target import Target
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.nodes import Fusion, Val
from cutlass_fuse.launch import Buffer
from cutlass_fuse.planner.kernels import GemmKernel, Kernel, compile_all
from cutlass_fuse.planner.notes import Notes
from cutlass_fuse.planner.workspace import lay_out
from cutlass_fuse.specs import TensorSpec


class Plan:
    """The kernels, in the order they run. `print` explains it."""

    def __init__(
        self,
        fusions: Sequence[Fusion],
        kernels: Sequence[Kernel],
        outputs: Sequence[TensorSpec],
        target: Target,
        notes: Notes,
    ) -> None:
        self._fusions = fusions
        self.kernels = list(kernels)
        self.gemms = [kernel for kernel in kernels if isinstance(kernel, GemmKernel)]
        self.outputs = list(outputs)
        self.target = target
        self.notes = list(notes.lines)
        self.workspace_bytes = lay_out(kernels)

    def compile(self) -> None:
        """Builds every kernel, several at a time."""
        compile_all(self.kernels)

    @property
    def flops(self) -> int:
        return sum(kernel.flops for kernel in self.gemms)

    @property
    def bytes_moved(self) -> int:
        """To and from device memory, if each kernel moves each byte once."""
        return sum(kernel.bytes_moved for kernel in self.kernels)

    @cached_property
    def unfused_bytes(self) -> int:
        """The same, with one kernel for each op."""
        return sum(
            sum(map(_bytes_behind, {*expr.inputs, *expr.outputs}))
            for fusion in self._fusions
            for expr in fusion.live_exprs()
            if not isinstance(expr, nodes.ViewOp | nodes.Constant)
        )

    @property
    def estimated_seconds(self) -> float:
        """From the cost model. It is not a measurement."""
        return sum(kernel.estimated_seconds for kernel in self.kernels)

    def may_alias(self, input_slot: int, output_slot: int) -> bool:
        """Whether that input may be the very same view as that output."""
        target: Buffer | None = None
        for kernel in self.kernels:
            for each in kernel.accesses:
                target = target or _find(each.written, "output", output_slot)
            for each in kernel.accesses if target else ():
                source = _find(each.read, "input", input_slot)
                if source is None or target is None:
                    continue
                readers = [
                    loop for loop in each.loops if any(x.buffer is source for x in loop.loads)
                ]
                if source in each.operands or not all(
                    loop.reads_only_where_it_writes(source, target) for loop in readers
                ):
                    return False
        return True

    def __str__(self) -> str:
        count = len(self.kernels)
        lines = [f"Plan for {self.target.arch}: {count} kernel{'s' * (count != 1)}"]
        for number, kernel in enumerate(self.kernels, 1):
            lines.append(f"  {number}. {_heading(kernel)}")
            read = [buffer for each in kernel.accesses for buffer in each.read]
            written = [buffer for each in kernel.accesses for buffer in each.written]
            for label, words in (
                ("fuses", kernel.fused),
                ("reads", [buffer.name for buffer in read]),
                ("writes", [_describe(buffer) for buffer in written]),
            ):
                if words:
                    text = textwrap.shorten(", ".join(dict.fromkeys(words)), 400)
                    lines.append(f"     {label:6} {text}")
        lines += [f"note: {note}" for note in self.notes]
        outputs = (f"{spec.dtype}{list(spec.shape)}" for spec in self.outputs)
        lines.append(f"outputs: {textwrap.shorten(', '.join(outputs), 400)}")
        lines.append(
            f"bytes moved: {_size(self.bytes_moved)}, against {_size(self.unfused_bytes)} unfused; "
            f"workspace: {_size(self.workspace_bytes)}"
        )
        return "\n".join(lines)

    __repr__ = __str__


def _find(buffers: Iterable[Buffer], space: str, slot: int) -> Buffer | None:
    return next((each for each in buffers if (each.space, each.slot) == (space, slot)), None)


def _bytes_behind(value: Val) -> int:
    """A view reads no more than its source holds."""
    count = value.numel
    while isinstance(value.definition, nodes.ViewOp):
        value = value.operands[0]
        count = min(count, value.numel)
    return count * value.dtype.itemsize if value.shape else 0


def _heading(kernel: Kernel) -> str:
    if not isinstance(kernel, GemmKernel):
        return "generated pass"
    product = kernel.product
    text = "GEMM {}×{}×{}".format(*kernel.problem)
    if len(kernel.steps) > 1:
        text += f" and {len(kernel.steps) - 1} more"
    elif product.batch > 1:
        text += f" in {product.batch} {'groups' if product.offsets else 'batch entries'}"
    text += f", {product.a.base.buffer.dtype}, mode {kernel.mode.name}, {kernel.config}"
    return text + ", columns in pairs" * (len(product.b) == 2)


def _describe(buffer: Buffer) -> str:
    kind = ", temporary" if buffer.space == "workspace" else ""
    return f"{buffer.name} ({buffer.dtype}, {_size(buffer.nbytes)}{kind})"


def _size(count: int) -> str:
    for power, unit in ((9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} B"
