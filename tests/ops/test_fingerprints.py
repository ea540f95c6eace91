"""Tuned configs are stored under a fingerprint of the epilogue's ops, so formulas must stay put.

fingerprints.json was recorded with release 0.1.0, by running this file. Another formula for an op
that was right would silently lose every config that users have tuned for it.
"""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend import TraceOptions, parse_expression
from cutlass_fuse.function import FusedFunction
from cutlass_fuse.planner import Options

RECORD = Path(__file__).with_name("fingerprints.json")

UNARY = """abs acos acosh asin asinh atan atanh ceil celu clone cos cosh detach elu erf erfc exp
    exp2 expm1 floor frac gelu glu hardshrink hardsigmoid hardswish hardtanh isfinite isinf isnan
    leaky_relu log log10 log1p log2 logical_not logit logsigmoid mish nan_to_num neg normalize
    reciprocal relu relu6 round rsqrt selu sigmoid sign silu sin sinh softplus softshrink softsign
    sqrt square tan tanh tanhshrink tril triu trunc"""
BINARY = """add atan2 clamp_max clamp_min copysign cosine_similarity div eq floor_divide fmax fmin
    fmod ge gt hypot l1_loss le logaddexp lt maximum minimum mse_loss mul ne pow remainder rsub sub
    xlogy binary_cross_entropy_with_logits"""
OF_ROWS = """all amax amin any argmax argmin count_nonzero logsumexp mean std std_mean sum var
    var_mean"""

# y is `x @ w.T`. z is a matrix like it, m a mask, v a vector, and s a number among the arguments.
CASES = [
    *(f"cf.{name}(y)" for name in UNARY.split()),
    *(f"cf.{name}(y, z)" for name in BINARY.split()),
    *(f"cf.{name}(y, -1)" for name in OF_ROWS.split()),
    *(f"y ** {p}" for p in (1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5, "s")),
    *(f"y.norm({p}, -1)" for p in (0, 0.5, 1, 2, 3, -1, "inf")),
    *(f"y {op} {n}" for op in ("<", ">=", "*", "/", "-") for n in (0, 0.1, "s")),
    *(f"y.masked_fill(m, {n})" for n in (0, -1e4, "-inf", "s")),
    *(f"y.clamp({bounds})" for bounds in ("0, 6", "-0.1, 0.1", "-s, s", "max=s", "z, v", "y, z")),
    "y == 0", "y != inf", "y.masked_fill(z == s, 0)", "2 ** y", "3 ** y", "2 / y",
    "torch.where(m, y, 0.1)", "torch.where(y > s, s, y)",
    "y if y > 0.1 else 0.1", "y * (0.1 if y > 0 else 0.7)", "cf.maximum(y, 0.1)", "y.max(z)",
    "y.max(-1)", "y.add(z, alpha=0.3)", "y.sub(v, alpha=s)", "y.add(2, alpha=3)",
    "y.lerp(z, 0.25)", "y.lerp(z, 0.75)", "y.lerp(z, s)", "y.lerp(z, v)",
    "y.addcmul(z, v, value=0.5)", "z.addcdiv(y, v)", "y.logit(1e-6)", "y.round(decimals=2)",
    "y.nan_to_num(0.1, s, -s)", "F.gelu(y, approximate='tanh')", "F.softplus(y, 2, 5)",
    "F.threshold(y, 0.1, 0.3)", "F.hardtanh(y, -s, s)", "F.hardshrink(y, 0.3)", "F.prelu(y, v)",
    "F.softshrink(y, 0.3)", "F.leaky_relu(y, s)", "F.elu(y, 0.5)", "F.celu(y, 0.5)",
    "F.layer_norm(y, (256,), v, v)", "F.rms_norm(y, (256,), v)", "F.rms_norm(y, (256,), v) @ z.T",
    "F.normalize(y) @ z.T", "cf.dropout(y, 0.1, seed=3)", "F.pad(y, (0, 8), value=0.1)",
    "y.flip(0)", "y.roll(8, 1)", "torch.cat([y, z], 1)", "y[:, ::2] * y[:, 1::2]", "y.float()",
    "y.to(torch.float8_e4m3fn)", "y.int().clamp(0, 9)", "y.int().exp()", "y.int() * 0.5",
    "y.softmax(-1)", "y.log_softmax(-1)", "F.cross_entropy(y, m[:, 0].long())",
    "F.cross_entropy(y.float() / s, m[:, 0].long(), label_smoothing=0.1)",
    "y.mul_(2).relu_()", "y * torch.arange(256)", "y + torch.eye(384, 256)",
    "F.linear(x, w, v)", "torch.addmm(z, x, w.T, beta=0.5, alpha=s)", "torch.cdist(x, w)",
    "torch.einsum('ik,jk->ij', x, w).relu()", "torch.mm(x, w.T, out_dtype=torch.float32)",
    "torch._scaled_mm(x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn).T, z[:, :1].float(), "
    "v[None].float(), v, out_dtype=torch.bfloat16)",
]  # fmt: skip
UNDER_AUTOCAST = [
    "F.linear(F.gelu(F.linear(x, w)), w.T)", "torch.baddbmm(v, x[None], w.T[None])", "x.mm(w.T)",
    "F.gelu(F.linear(x, w, v))", "torch.addmm(z, x, w.T)", "F.mse_loss(y, z)", "y.exp() + z",
    "F.l1_loss(y, z.bfloat16())", "torch.einsum('ik,jk->ij', x, w).relu()",
]  # fmt: skip


def fingerprints(text, autocast=None):
    names = {"cf": cf, "torch": torch, "F": F, "inf": math.inf}
    function = eval(f"lambda x, w, z, m, v, s: (lambda y: {text})(x @ w.T)", names)
    if " if " in text:  # A branch needs source, which the command line's language stands in for.
        function = parse_expression(f"y = x @ w.T; {text}", list("xwzmvs"))
    dtype = "f32" if autocast else "bf16"
    x, w, z, v = (cf.TensorSpec(s, dtype) for s in [(384, 128), (256, 128), (384, 256), (256,)])
    fused = FusedFunction(function, Options(), TraceOptions(autocast=autocast))
    plan = fused.plan(x, w, z, cf.TensorSpec((384, 256), "bool"), v, 0.3)
    return " ".join(gemm.fingerprint for gemm in plan.gemms)


CALLS = {text: (text,) for text in CASES}
CALLS |= {f"autocast: {text}": (text, cf.DType.bf16) for text in UNDER_AUTOCAST}


@pytest.mark.parametrize("name", CALLS)
def test_a_released_fingerprint_is_kept(name):
    assert fingerprints(*CALLS[name]) == json.loads(RECORD.read_text())[name] != ""


if __name__ == "__main__":
    found = {name: fingerprints(*call) for name, call in CALLS.items()}
    RECORD.write_text(json.dumps(found, indent=0) + "\n")
