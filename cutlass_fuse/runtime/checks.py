"""What must hold of a call's arrays before anything is launched."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.ir.nodes import Shape, Val
from cutlass_fuse.runtime.library import Array, describe, library_of
from cutlass_fuse.runtime.overlap import check_distinct_elements, shared_outputs
from cutlass_fuse.specs import TensorSpec


def name_of(value: Val) -> str:
    return f"`{value.label}`" if value.label else "a tensor"


def check_operands(operands: Sequence[Any], inputs: Sequence[Val]) -> None:
    if len(operands) != len(inputs):
        raise FusionError(f"expected {len(inputs)} operands, not {len(operands)}")
    for operand, value in zip(operands, inputs, strict=True):
        if isinstance(operand, TensorSpec):
            raise _no_data()
        if library := library_of(operand):
            library.check_data(operand, name_of(value))
            _check_like(tuple(operand.shape), library.dtype(operand), value, name_of(value))


def out_specs(out: Sequence[Any], outputs: Sequence[Val]) -> list[TensorSpec]:
    if len(out) != len(outputs):
        raise FusionError(f"`out` has {len(out)} tensors, but there are {len(outputs)} results")
    specs = []
    for array, value in zip(out, outputs, strict=True):
        spec = describe(array)
        if spec is None:
            raise FusionError(f"`out` must hold tensors, not {type(array).__name__}")
        _check_like(spec.shape, spec.dtype, value, "`out`")
        specs.append(spec)
    return specs


def check_out(out: Sequence[Array], outputs: Sequence[Val], place: str) -> None:
    out_specs(out, outputs)
    for array in out:
        library = library_of(array)
        if library is None:
            raise _no_data()
        if library.place(array) != place:
            raise FusionError(f"`out` is on {library.place(array)} but the inputs are on {place}")
        library.check_writable(array)
        library.check_data(array, "`out`")


def check_host_out(out: Sequence[NDArray[Any]]) -> None:
    for array in out:
        check_distinct_elements(array)
    if any(np.shares_memory(first, second) for first, second in combinations(out, 2)):
        raise shared_outputs()


def _no_data() -> FusionError:
    return FusionError("a TensorSpec has no data to run on", hint="pass it to `.plan`")


def _check_like(shape: Shape, dtype: DType, value: Val, name: str) -> None:
    if shape != value.shape:
        raise FusionError(f"{name} has shape {shape}, but must have {value.shape}")
    if dtype is not value.dtype:
        raise FusionError(
            f"{name} is {dtype}, but must be {value.dtype}",
            hint="to store another dtype, cast the result inside the function with `.to`",
        )
