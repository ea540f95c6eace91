"""What an entry of the op table says. The entries are in `ops`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from cutlass_fuse.dtypes import DType, Kind

FLOAT: tuple[Kind, ...] = ("float",)
INT: tuple[Kind, ...] = ("int",)
BITS: tuple[Kind, ...] = ("bool", "int")
NUMBER: tuple[Kind, ...] = ("int", "float")
ANY: tuple[Kind, ...] = ("bool", "int", "float")

Partials = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A pointwise op: all that is needed to trace, evaluate, emit, differentiate and test it.

    `reference` takes NumPy arrays or scalars of one compute type, and gives that type, or `result`.
    Call it under `np.errstate(all="ignore")`.

    `partials(y, *inputs)` gives the derivative of the result `y` by each input. It is written with
    Python's operators and numbers, a method for each op's name, and `a.where(condition, b)`, so
    that backward programs fuse too. A partial of None is zero. A boolean one is a mask: the
    gradient passes where it holds and is exactly zero elsewhere. With no `partials` at all,
    differentiating the op is an error.

    `kinds` are the kinds of input that the op computes on. One that takes only floats `promotes`
    other inputs to float, as torch does.

    `bound` limits the error of the compiled f32 op against the exact result `y` of its first input
    `x`. It is Python, which the docs print and the tests evaluate.
    """

    name: str
    arity: int
    reference: Callable[..., Any]
    doc: str
    _: KW_ONLY
    cuda: str | Mapping[Kind, str] = ""  # by default, `cf::<name>` in math.cuh
    partials: Partials | None = None
    kinds: tuple[Kind, ...] = FLOAT
    result: DType | None = None  # where it is not the inputs' type
    instructions: float = 1  # in SASS, on the common path, for f32
    bound: str = "0"
    aliases: tuple[str, ...] = ()  # its other names in torch and NumPy
    public: bool = True  # whether users call it by name

    @property
    def is_predicate(self) -> bool:
        return self.result is DType.bool

    @property
    def promotes(self) -> bool:
        return self.kinds == FLOAT

    def emit(self, dtype: DType, *operands: str) -> str:
        """C++ for the op, where the last operand is of `dtype`.

        Operands are names, or literals of their exact type with any minus sign in parentheses.
        """
        text = self.cuda if isinstance(self.cuda, str) else self.cuda.get(dtype.kind, "")
        return text.format(*operands) if text else f"cf::{self.name}({', '.join(operands)})"

    def __repr__(self) -> str:
        return self.name
