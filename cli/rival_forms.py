"""What each rival computes. Where torch has a faster spelling than the formula, it gets that."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_fuse.cli import epilogues
from cutlass_fuse.cli.workloads import Workload
from cutlass_fuse.dtypes import DType
from cutlass_fuse.gemm.template import FP8
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.tuning.data import products

Function = Callable[..., Any]


def _fp8_residual(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, r: Tensor) -> Tensor:
    return torch._scaled_mm(x, w.T, x_scale, w_scale[None], out_dtype=r.dtype) + r


def _dgelu_bias_gradient(x: Tensor, w: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    gradient = torch.ops.aten.gelu_backward(x @ w, z)
    return gradient, gradient.sum(0)


def _residual_sum_squares(x: Tensor, w: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    hidden = torch.addmm(r, x, w.T)
    return hidden, torch.linalg.vector_norm(hidden, dim=-1, dtype=torch.float32).square()


# For products without a batch. `_addmm_activation` is cuBLASLt's epilogue, whose GELU is tanh's.
_TORCH: dict[Function, Function] = {
    epilogues.bias_relu: lambda x, w, b: torch._addmm_activation(b, x, w.T),
    epilogues.bias_gelu_tanh: lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True),
    epilogues.residual: lambda x, w, r: torch.addmm(r, x, w.T),
    epilogues.residual_sum_squares: _residual_sum_squares,
    epilogues.nearest_centroid: lambda x, w: torch.addmm((w * w).sum(1), x, w.T, alpha=-2).argmin(
        1
    ),
    epilogues.fp8_residual: _fp8_residual,
    epilogues.dgelu_bias_gradient: _dgelu_bias_gradient,
}


def _quack_forms() -> dict[Function, Function]:
    quack = import_module("quack.gemm_interface")

    def activated(activation: str, x: Tensor, w: Tensor, b: Tensor | None = None) -> Any:
        # Gated forms read interleaved columns: the same work, on other rows of a random weight.
        return quack.gemm_act(x, w.mT, bias=b, activation=activation, store_preact=False)[1]

    return {
        epilogues.matmul: lambda x, w: quack.gemm(x, w.mT),
        epilogues.bias: lambda x, w, b: quack.gemm(x, w.mT, bias=b),
        epilogues.bias_relu: partial(activated, "relu"),
        epilogues.bias_silu: partial(activated, "silu"),
        epilogues.bias_gelu_tanh: partial(activated, "gelu_tanh_approx"),
        epilogues.swiglu: partial(activated, "swiglu"),
        epilogues.geglu: partial(activated, "geglu"),
        epilogues.residual: lambda x, w, r: quack.gemm_add(x, w.mT, r),
        epilogues.residual_sum_squares: lambda x, w, r: quack.gemm_rms(x, w.mT, r),
    }


def aten_graph(function: Function, arguments: Sequence[Any]) -> Function:
    """The function of its tensors alone, in torch's own ops, where Dynamo finds no graph break."""

    def with_tensors(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return function(*(next(remaining) if isinstance(a, Tensor) else a for a in arguments))

    graph: Function = make_fx(with_tensors)(*_tensors(arguments))
    return graph


def _tensors(arguments: Sequence[Any]) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor)]


def calls(
    option: str, workload: Workload, argument_sets: Sequence[Sequence[Any]]
) -> list[Callable[[], Any]]:
    """The rival's call on each set of arguments."""
    function = getattr(workload.function, "__wrapped__", workload.function)
    if option == "quack":
        if (function := _quack_forms().get(function)) is None:
            raise NotImplementedError("it has no built-in form of this epilogue")
    elif option == "eager" and workload.sizes.get("b", 1) == 1:
        function = _TORCH.get(function, function)
    elif function is epilogues.fp8_residual:  # torch's `@` takes no fp8.
        function = _fp8_residual
    if option != "compile":
        return [partial(function, *arguments) for arguments in argument_sets]
    torch.compiler.reset()  # Each workload would count as a recompile of the last.
    # max-autotune, less its own CUDA graphs: the race captures every contestant alike.
    graph = aten_graph(function, argument_sets[0])
    compiled = torch.compile(graph, mode="max-autotune-no-cudagraphs", dynamic=False)
    return [partial(compiled, *_tensors(arguments)) for arguments in argument_sets]


def bare_products(problem: Problem, device: str) -> Callable[[], Any]:
    """The problem's products alone, on random K-major operands of their own."""

    def random(shape: Sequence[int], dtype: DType) -> Tensor:
        spread = 32 if dtype.kind == "int" else shape[-1] ** -0.25
        return (torch.randn(*shape, device=device) * spread).to(getattr(torch, dtype.long_name))

    steps: list[Callable[[], Tensor]] = []
    for product in products(problem):
        if len(product.inputs) > 2:
            raise NotImplementedError("it has no grouped product")
        left, right = product.inputs
        a = random(left.shape, left.dtype)
        b = random((*right.shape[:-2], right.shape[-1], right.shape[-2]), right.dtype).mT
        if left.dtype in FP8:
            one = torch.ones((), device=device)
            steps.append(partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16))
        else:
            steps.append(partial(torch._int_mm if left.dtype.kind == "int" else torch.matmul, a, b))
    return lambda: [step() for step in steps]
