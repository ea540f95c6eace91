"""A workload is a function and the sizes of its operands. Suites are tables of them."""

import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cutlass_fuse as cf
from cutlass_fuse import profiles
from cutlass_fuse.cli.epilogues import BUILTINS
from cutlass_fuse.cli.operands import (
    Argument,
    Operand,
    Operands,
    check_bytes,
    describe,
    parse_operands,
)
from cutlass_fuse.cli.tables import Row, read_table
from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.runtime.device import Device
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import TensorSpec

MAX_WORKLOADS = 10_000
SUITE_FOLDER = Path(profiles.__file__).with_name("suites")
# If a run is cut short, the first say most: how the mainloop does beside cuBLAS and a copy.
SUITES = ("plain", "decode", "thin", "encoder", "llm")


@dataclass(frozen=True)
class Workload:
    """`function(*arguments)` is the call. `sizes` gives the operands' b, m, n and k."""

    epilogue: str
    function: Callable[..., Any]
    operands: Operands
    sizes: Mapping[str, int] = field(default_factory=dict)
    dtype: DType = DType.bf16
    split_k: int | None = None
    title: str | None = None
    n_multiple: int = 1

    @cached_property
    def arguments(self) -> list[Argument]:
        """The problem's inputs are these very specs, less any that the function does not use."""
        if self.sizes.get("n", 0) % self.n_multiple:
            raise FusionError(f"{self.epilogue} needs n to be a multiple of {self.n_multiple}")
        return [
            value.spec(name, self.sizes, self.dtype) if isinstance(value, Operand) else value
            for name, value in self.operands.items()
        ]

    @property
    def signature(self) -> str:
        pairs = zip(self.operands, self.arguments, strict=True)
        return " ".join(f"{name}={describe(argument)}" for name, argument in pairs)

    @property
    def name(self) -> str:
        """What identifies this workload from one run to the next."""
        if self.title is not None:
            return self.title
        size = "x".join(str(self.sizes[axis]) for axis in "mnk" if axis in self.sizes)
        words = [self.epilogue, f"{size} {self.dtype}" if size else self.signature]
        if self.sizes.get("b", 1) > 1:
            words.append(f"batch={self.sizes['b']}")
        if self.split_k is not None:
            words.append(f"split_k={self.split_k}")
        return " ".join(words)

    def problem(
        self, arguments: Sequence[Argument] | None = None, device: Device | None = None
    ) -> Problem:
        """The traced call, or the same with other arguments. `device` brings its tuned configs."""
        arguments = self.arguments if arguments is None else arguments
        forced: dict[str, Any] = {} if self.split_k is None else {"split_k": self.split_k}
        try:
            bound = cf.fuse(self.function, **forced).bind(tuple(arguments), {})
        except FusionError:
            raise
        except Exception as error:  # The user's own function may raise anything.
            raise FusionError(f"{self.epilogue} raised {type(error).__name__}: {error}") from error
        for value in bound.trace.fusion.outputs:
            check_bytes("the result", TensorSpec(value.shape, value.dtype))
        return bound.runner.problem(bound.operands, device)

    def resized(self, sizes: Mapping[str, int | None]) -> "Workload":
        """With those of `sizes` that are given, each of which some operand must use."""
        given = {axis: size for axis, size in sizes.items() if size is not None}
        used = {e for v in self.operands.values() if isinstance(v, Operand) for e in v.extents}
        for axis, size in given.items():
            if axis not in used and (axis, size) != ("b", 1):
                raise FusionError(
                    f"{'a batch count' if axis == 'b' else axis} is given, but no operand uses it",
                    "write the letters B, M, N and K as extents, like x=bf16:MxK",
                )
        return replace(self, sizes={**self.sizes, **given})


def load_functions(path: Path) -> dict[str, Any]:
    """Runs a Python file that the user named on the command line, and gives its globals."""
    if not path.is_file():
        raise FusionError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # As `python file.py` does, for its imports.
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        raise FusionError(f"{path} failed to load: {type(error).__name__}: {error}") from error


def from_command_line(target: str, words: Sequence[str]) -> Workload:
    """`target` is a built-in, an expression, or `file.py:function`."""
    file, _, name = target.rpartition(":")
    if not file.endswith(".py"):
        return make_workload(target, words, {})
    functions = load_functions(Path(file))
    if not callable(functions.get(name)):
        raise FusionError(f"{file} defines no function {name}")
    return make_workload(name, words, functions)


def make_workload(epilogue: str, words: Sequence[str], functions: Mapping[str, Any]) -> Workload:
    """`epilogue` names one of `functions` or a built-in, or else is an expression."""
    operands = parse_operands(words)
    if callable(function := functions.get(epilogue)):
        return Workload(epilogue, function, _in_order(epilogue, function, operands))
    if (builtin := BUILTINS.get(epilogue.lower())) is not None:
        epilogue = epilogue.lower()
        operands = {**parse_operands(builtin.operands.split()), **operands}
        operands = _in_order(epilogue, builtin.function, operands)
        return Workload(epilogue, builtin.function, operands, n_multiple=builtin.n_multiple)
    if epilogue.isidentifier():
        raise FusionError(
            f"there is no built-in epilogue {epilogue:.60}", f"use one of {', '.join(BUILTINS)}"
        )
    if epilogue.rpartition(":")[0].endswith(".py"):
        raise FusionError(
            "a suite cannot load a Python file",
            "write only the function's name, and run `cutfuse profile FILE.py --suite SUITE`",
        )
    from cutlass_fuse.frontend import parse_expression

    return Workload(epilogue, parse_expression(epilogue, list(operands)), operands)


def _in_order(epilogue: str, function: Callable[..., Any], operands: Operands) -> Operands:
    """The operands in the order of the function's parameters, with defaults in any gaps."""
    try:
        bound = inspect.signature(function).bind(**operands)
    except TypeError as error:
        raise FusionError(f"{epilogue}: {error}", "give each like x=bf16:4096x768") from None
    bound.apply_defaults()
    names = list(bound.arguments)
    if bound.kwargs.keys() & operands.keys():
        raise FusionError(f"{epilogue}: keyword-only parameters cannot be given as operands")
    last = max(map(names.index, operands), default=-1)
    return {name: bound.arguments[name] for name in names[: last + 1]}


@contextmanager
def _blaming(row: Row) -> Iterator[None]:
    try:
        yield
    except FusionError as error:
        raise FusionError(f"{row.place}: {error.message}", error.hint) from error


def _apply_row(workload: Workload, row: Row) -> Workload:
    sizes = {"b": row.size("batch"), "m": row.size("m"), "n": row.size("n"), "k": row.size("k")}
    workload = replace(
        workload.resized(sizes),
        dtype=as_dtype(row.cells.get("dtype", workload.dtype)),
        split_k=row.size("split_k") or workload.split_k,
        title=row.cells.get("name"),
    )
    _ = workload.arguments  # Refuses bad sizes while the line can still be named.
    return workload


def check_count(count: int) -> None:
    if count > MAX_WORKLOADS:
        raise FusionError(f"that is {count:,} workloads; the limit is {MAX_WORKLOADS:,} a run")


def load_shapes(workload: Workload, path: Path) -> list[Workload]:
    """One workload for each row of a file with the columns m, n and k."""
    rows = read_table(path, ("m", "n", "k"))
    check_count(len(rows))
    workloads = []
    for row in rows:
        with _blaming(row):
            workloads.append(_apply_row(workload, row))
    return workloads


def load_suite(
    suite: str, functions: Mapping[str, Any] | None = None, dtype: DType = DType.bf16
) -> list[Workload]:
    """`suite` is one of `SUITES`, "all", or the path of a CSV file."""
    if suite.lower() == "all":
        return [workload for name in SUITES for workload in load_suite(name, dtype=dtype)]
    path = SUITE_FOLDER / f"{suite.lower()}.csv" if suite.lower() in SUITES else Path(suite)
    if not path.exists():
        raise FusionError(
            f"there is no suite {suite}", f"use {', '.join(SUITES)}, all, or the path of a CSV file"
        )
    rows = read_table(path, ("epilogue",))
    check_count(len(rows))
    workloads = []
    for row in rows:
        with _blaming(row):
            words = row.cells.get("operands", "").split()
            workload = make_workload(row.cells["epilogue"], words, functions or {})
            workloads.append(_apply_row(replace(workload, dtype=dtype), row))
    return workloads
