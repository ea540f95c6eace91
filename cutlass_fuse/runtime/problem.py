"""All that the planner needs for one call, without its data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.ir.nodes import Fusion
from cutlass_fuse.planner import Options, Plan, plan_array, plan_fusion
from cutlass_fuse.runtime.checks import name_of
from cutlass_fuse.specs import TensorSpec


@dataclass(frozen=True)
class Problem:
    """One fusion, or with `is_array` one for each item. Inputs and outputs count through them all.

    A Python number has None in `inputs`, and its value in `numbers` under the same position.
    """

    fusions: Sequence[Fusion]
    is_array: bool
    inputs: Sequence[TensorSpec | None]
    numbers: dict[int, float]
    options: Options
    outputs: Sequence[TensorSpec] | None = None

    def plan(self, target: Target, **changes: Any) -> Plan:
        """`changes` replace fields of the options."""
        values = [value for fusion in self.fusions for value in fusion.inputs]
        for value, spec in zip(values, self.inputs, strict=True):
            if spec is not None and spec.dtype is DType.f64:
                raise FusionError(
                    f"{name_of(value)} is float64, which the kernels do not support",
                    hint="cast it to float32; float64 runs only on the CPU, outside `cf.emulate`",
                )
        options = replace(self.options, **changes)
        if not self.is_array:
            return plan_fusion(self.fusions[0], self.inputs, target, options, self.outputs)
        inputs, outputs = iter(self.inputs), iter(self.outputs or ())
        items = [
            (
                fusion,
                list(islice(inputs, len(fusion.inputs))),
                None if self.outputs is None else list(islice(outputs, len(fusion.outputs))),
            )
            for fusion in self.fusions
        ]
        return plan_array(items, target, options)
