"""The table of pointwise ops."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    arity: int
    is_predicate: bool = False
    instructions: float = 1
