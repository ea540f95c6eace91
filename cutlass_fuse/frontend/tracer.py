"""The state of one trace."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.binding import Binder, Path, Source
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Shape, Val
from cutlass_fuse.specs import TensorSpec

if TYPE_CHECKING:
    from cutlass_fuse.frontend.functions import Functions
    from cutlass_fuse.frontend.outside import Outside
    from cutlass_fuse.frontend.values import Traced

MAX_OPS = 20_000

Describe = Callable[[Any], TensorSpec | None]


@dataclass(frozen=True)
class TraceOptions:
    """How products are traced. Under `autocast`, their float operands are cast to that dtype."""

    allow_tf32: bool = False
    fast_accumulation: bool = False
    autocast: DType | None = None


@dataclass
class Scope:
    """A branch or loop body that only the elements in `mask` run."""

    mask: Traced
    is_loop: bool
    serial: int
    # Older tensors changed in place here, each with the value that it had before. By id.
    changed: dict[int, tuple[Traced, Val]] = field(default_factory=dict)
    # Lists and dicts made here, which are therefore free to change. By id.
    containers: dict[int, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Operand:
    """Where an input comes from: `code` fetches it on each call, and `example` is this call's."""

    source: Source
    code: str
    example: object


class Tracer:
    """What the ops and the rewritten code of one trace share."""

    outside: Outside
    functions: Functions

    def __init__(self, options: TraceOptions, describe: Describe, python_float: DType) -> None:
        self.options = options
        self.builder = IrBuilder()
        self.binder = Binder()
        self.operands: dict[Val, Operand] = {}
        self.numbers: dict[tuple[str, DType], Val] = {}
        self.specialised: dict[Path, object] = {}
        self.scopes: list[Scope] = []
        self.serial = 0  # how many scopes have been opened
        self.in_op = False
        self.calls = 0  # of ops, some of which add nothing to the program
        self.uniform: dict[Val, Val] = {}  # results of loops, to the larger ones they are cut from
        self.seed: Val | None = None
        self.draws = 0
        self.unset: dict[str, FusionError] = {}  # why control flow left a variable without a value
        self.example: Any = None  # the first tensor seen: the others are of its library and device
        self.example_has_axes = False  # torch lets one without them be on the CPU, beside a GPU's
        self.python_float = python_float  # what holds a Python float that differs between elements
        self.holds_python_floats = False
        self.grad_enabled = True  # for the caller; tracing itself starts with gradients on
        self._describe = describe

    def describe(self, value: object) -> TensorSpec | None:
        if isinstance(value, TensorSpec):
            return value
        if not hasattr(type(value), "shape") or isinstance(value, np.generic):
            return None
        with tracing(None):
            return self._describe(value)

    def input(self, dtype: DType, shape: Shape, label: str | None, operand: Operand) -> Val:
        value = self.builder.input(dtype, shape, label)
        self.operands[value] = operand
        return value

    def open_scope(self, mask: Traced, is_loop: bool = False) -> None:
        self.serial += 1
        self.scopes.append(Scope(mask, is_loop, self.serial))

    def check_size(self, adding: int = 0) -> None:
        if len(self.builder.fusion.exprs) + adding > MAX_OPS or self.calls > 5 * MAX_OPS:
            raise FusionError(
                f"the program has more than {MAX_OPS} operations",
                hint="fuse smaller functions, or write a long loop with `cf.range`",
            )

    @property
    def speaks_torch(self) -> bool:
        """Whether `.dtype` should give torch's dtypes, as opposed to NumPy's."""
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(self.example, torch.Tensor | TensorSpec | None)


_ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
active = _ACTIVE.get


def is_tracing() -> bool:
    """Whether this thread is inside a function that is being traced."""
    return active() is not None


def current() -> Tracer:
    tracer = active()
    if tracer is None:
        raise escaped()
    return tracer


def escaped() -> FusionError:
    return FusionError(
        "a traced value was used outside the call that made it",
        hint="return it from the fused function, instead of storing it",
    )


@contextlib.contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    """Makes `tracer` the active one. With None, code runs on real tensors for a while."""
    token = _ACTIVE.set(tracer)
    try:
        yield
    finally:
        _ACTIVE.reset(token)
