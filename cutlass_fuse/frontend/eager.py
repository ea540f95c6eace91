"""`cf.<name>` on real tensors: by torch for torch's, and otherwise by the IR's evaluator."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.binding import Seed
from cutlass_fuse.frontend.library.products import check_no_bias
from cutlass_fuse.frontend.numbers import HostNumber
from cutlass_fuse.frontend.program import trace
from cutlass_fuse.frontend.torch_calls import torch_spellings
from cutlass_fuse.frontend.tracer import escaped
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir.evaluator import evaluate


def run_eagerly(name: str, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    values = list(trees.leaves((args, kwargs)))
    # Tuples, since torch 2.8's Dynamo cannot read a union of types.
    if any(isinstance(value, (Traced, HostNumber)) for value in values):
        raise escaped()
    torch = sys.modules.get("torch")
    if torch and any(isinstance(x, (torch.Tensor, torch.device, torch.dtype)) for x in values):
        return _run_in_torch(name, op, args, kwargs)
    return _run_in_numpy(op, args, kwargs)


def _run_in_numpy(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    weak = []

    def run(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        weak.append(isinstance(result, Traced) and result.weak)
        return result

    traced = trace(run, args, kwargs, python_float=DType.f64)
    operands = [
        np.random.randint(2**63, dtype=np.int64) if isinstance(source, Seed) else operand
        for source, operand in zip(traced.sources, traced.take_operands(), strict=True)
    ]
    result = traced.result(evaluate(traced.fusion, operands))
    return result.item() if any(weak) else result


def is_torch_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def in_torch_terms(args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments, with NumPy arrays and dtypes of any spelling as torch's."""
    torch = sys.modules["torch"]
    devices = [x.device for x in trees.leaves((args, kwargs)) if is_torch_tensor(x)]
    device = devices[0] if devices else None

    def converted(value: Any) -> Any:
        if isinstance(value, DType):
            return getattr(torch, value.long_name)
        return torch.as_tensor(value, device=device) if isinstance(value, np.ndarray) else value

    if kwargs.get("dtype") is not None:
        kwargs = kwargs | {"dtype": as_dtype(kwargs["dtype"])}
    return trees.map_leaves(converted, (args, kwargs))


def _run_in_torch(name: str, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    torch = sys.modules["torch"]
    args, kwargs = in_torch_terms(args, kwargs)
    if name == "dropout" and kwargs.get("seed") is not None:
        x, *rest = args
        options = trees.map_leaves(lambda v: v.item() if is_torch_tensor(v) else v, kwargs)
        factors = _run_in_numpy(op, (np.ones(x.shape), *rest), options)
        keep = torch.as_tensor(factors != 0, device=x.device)
        return torch.where(keep, x * float(factors.max(initial=0)), 0)
    if name == "grouped_mm":
        return _grouped_mm(*args, **kwargs)
    if spellings := torch_spellings(name):
        return spellings[0](*args, **kwargs)
    # An entry of the op table that torch lacks.
    arrays = trees.map_leaves(lambda x: x.numpy() if is_torch_tensor(x) else x, (args, kwargs))
    return torch.as_tensor(_run_in_numpy(op, *arrays))


def _grouped_mm(
    mat_a: Any, mat_b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """torch's own takes few dtypes and layouts, and leaves rows past the last offset undefined."""
    check_no_bias(bias)
    if offs is None:
        result = mat_a @ mat_b
    else:
        *groups, rest = mat_a.tensor_split(offs.tolist())
        parts = [rows @ weight for rows, weight in zip(groups, mat_b, strict=True)]
        result = sys.modules["torch"].cat([*parts, rest.new_zeros(len(rest), mat_b.shape[-1])])
    return result if out_dtype is None else result.to(out_dtype)
