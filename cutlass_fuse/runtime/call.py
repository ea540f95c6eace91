"""One call's way from arrays to addresses, and from a plan to its results."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, cast

from cutlass_fuse.runtime.device import Device
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.runtime.library import Array, GpuLibrary, Site, library_of
from cutlass_fuse.runtime.overlap import Overlaps, check_distinct_elements, outline
from cutlass_fuse.runtime.placement import find_placement
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import TensorSpec


class Borrowed(NamedTuple):
    """`values` has the inputs' addresses and numbers, and then the addresses of `out`."""

    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...] | None
    values: list[Any]
    copies: list[Array]


def borrow(site: Site, operands: Sequence[Any], out: Sequence[Array] | None) -> Borrowed | None:
    """Inputs that kernels cannot address are copied. If part of `out` is such, gives None."""
    targets = [target for array in out or () if (target := site.borrow(array, written=True))]
    if len(targets) < len(out or ()):
        return None
    sources: list[tuple[TensorSpec | None, Any]] = []
    copies = []
    for operand in operands:
        library = library_of(operand)
        if library is None:
            sources.append((None, operand))
        elif source := site.borrow(operand, written=False):
            sources.append(source)
        else:
            spec = TensorSpec(operand.shape, library.dtype(operand))
            copy, address = site.allocate(spec)
            library.assign(copy, operand)
            copies.append(copy)
            sources.append((spec, address))
    return Borrowed(
        tuple(spec for spec, _ in sources),
        None if out is None else tuple(spec for spec, _ in targets),
        [value for _, value in (*sources, *targets)],
        copies,
    )


@contextmanager
def lent(operands: Sequence[Any]) -> Iterator[tuple[list[int | None], int]]:
    """The addresses of those operands that are on a GPU, and the stream that makes them ready."""
    library, place, _ = placement = find_placement(operands)
    if placement.ordinal is None:
        yield [None] * len(operands), 0
        return
    with closing(cast(GpuLibrary, library).site(placement.ordinal)) as site:
        borrowed = [
            site.borrow(operand, written=False)
            if library_of(operand) is library and library.place(operand) == place
            else None
            for operand in operands
        ]
        yield [None if each is None else each[1] for each in borrowed], site.stream()


class Call:
    """A plan for one set of layouts, on one device."""

    def __init__(self, problem: Problem, device: Device) -> None:
        for spec in problem.outputs or ():
            check_distinct_elements(outline(spec))
        plan = problem.plan(device.target)
        self._executable = Executable(plan, device)
        self.kernels = plan.kernels
        self._outputs = tuple(plan.outputs)
        self._workspace_bytes = plan.workspace_bytes
        self._overlaps = Overlaps(problem.inputs, problem.outputs or (), plan.may_alias)

    def run(self, site: Site, values: list[Any], out: Sequence[Array] | None) -> list[Array] | None:
        """Takes a `Borrowed`'s values. Gives None, unrun, if `out` would spoil an input."""
        if out is None:
            results = []
            for spec in self._outputs:
                array, address = site.allocate(spec)
                results.append(array)
                values.append(address)
        elif self._overlaps.allow_writing(values):
            results = list(out)
        else:
            return None
        address = 0
        if self._workspace_bytes:
            # Held until the launches are on the stream, which then orders its memory's next use.
            _workspace, address = site.workspace(self._workspace_bytes)
        values.append(address)
        self._executable.run(values, site.stream())
        return results
