"""The state of one trace."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.binding import Argument, Binder, Path, Source
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Shape, Val, exprs_for
from cutlass_fuse.specs import TensorSpec

if TYPE_CHECKING:
    from cutlass_fuse.frontend.changes import Changes
    from cutlass_fuse.frontend.functions import Functions
    from cutlass_fuse.frontend.identity import Keys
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
    variables: set[str]  # those that may be assigned here
    # Older tensors changed in place here, each with the value that it had before. By id.
    changed: dict[int, tuple[Traced, Val]] = field(default_factory=dict)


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
    changes: Changes
    keys: Keys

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
        self.refusal: BaseException | None = None  # the first that the function has caught
        self.leader: Operand | None = None  # a tensor on the device where the call runs
        self._leader_rank = (False, False, False)
        self._in_torch: dict[Val, bool] = {}  # for each tensor among the inputs
        # Whether new tensors are torch's: yes if any argument is, or else if the first input is.
        self.speaks_torch = "torch" in sys.modules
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

    def tensor_input(self, spec: TensorSpec, label: str, operand: Operand) -> Val:
        torch = sys.modules.get("torch")
        in_torch = torch is not None and isinstance(operand.example, torch.Tensor | TensorSpec)
        if not self._in_torch or (in_torch and isinstance(operand.source, Argument)):
            self.speaks_torch = in_torch
        with tracing(None):
            on_cpu = "cpu" in str(getattr(operand.example, "device", "cpu")).lower()
        rank = (not on_cpu, in_torch, isinstance(operand.source, Argument))
        if self.leader is None or rank > self._leader_rank:  # A CPU scalar may join a GPU's call.
            self.leader, self._leader_rank = operand, rank
        value = self.input(spec.dtype, spec.shape, label, operand)
        self._in_torch[value] = in_torch
        return value

    @property
    def example(self) -> Any:
        return self.leader and self.leader.example

    def is_torchs(self, value: Val) -> bool:
        """Whether eager code would hold `value` in a torch tensor: if any that it reads is one."""
        if (not self.speaks_torch) not in self._in_torch.values():
            return self.speaks_torch
        read = {value, *(operand for expr in exprs_for([value]) for operand in expr.inputs)}
        return max(
            (self._in_torch[x] for x in read & self._in_torch.keys()), default=self.speaks_torch
        )

    def caller_enables_grad(self) -> bool:
        read = self.binder.refer(sys.modules["torch"].is_grad_enabled)
        self.binder.require(f"{read}() is {self.grad_enabled}")
        return self.grad_enabled

    def eager_grad_mode(self) -> contextlib.AbstractContextManager[Any]:
        """For code that runs on real tensors: the mode that it would have without tracing."""
        torch = sys.modules.get("torch")
        return torch.no_grad() if torch and not self.grad_enabled else contextlib.nullcontext()

    def open_scope(self, mask: Traced, variables: Iterable[str], is_loop: bool = False) -> None:
        self.serial += 1
        self.scopes.append(Scope(mask, is_loop, self.serial, set(variables)))

    def check_size(self, adding: int = 0) -> None:
        if len(self.builder.fusion.exprs) + adding > MAX_OPS or self.calls > 5 * MAX_OPS:
            raise FusionError(
                f"the program has more than {MAX_OPS} operations",
                hint="fuse smaller functions, or write a long loop with `cf.range`",
            )


_ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
active = _ACTIVE.get


def is_tracing() -> bool:
    """Whether this thread is inside a function that is being traced."""
    return active() is not None


def is_under_no_grad() -> bool:
    """Whether the traced code is within `torch.no_grad()`. Tracing starts with gradients on."""
    torch = sys.modules.get("torch")
    return torch is not None and not torch.is_grad_enabled()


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
