"""Each op of the language against torch, in float64."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend.torch_calls import torch_spellings
from cutlass_fuse.frontend.trees import leaves
from cutlass_fuse.ir.evaluator import evaluate
from cutlass_fuse.ir.ops import OPS
from support.reference import matches
from support.tracing import agrees_with_torch, assert_same, randn

# A case takes these by name.
OPERANDS = {
    "x": randn(4, 6),
    "y": randn(4, 6, seed=1),
    "v": randn(6, seed=2),
    "w": randn(5, 6, seed=3),
    "t": randn(2, 4, 6, seed=4),
    "u": randn(2, 6, 3, seed=5),
    "q": randn(2, 3, 4, 6, seed=6),
    "z": randn(seed=7),
    "empty": randn(0, 6),
    "odd": torch.tensor([0.0, -0.0, math.nan, math.inf, -math.inf, 2.5], dtype=torch.float64),
    "target": torch.tensor([1, 5, 0, 3]),
    "ignored": torch.tensor([1, -100, 0, 3]),
    "k": torch.tensor([[3, -7, 0, 5, 2, -1]] * 4),
    "s": 0.3,
    "n": 2,
}

POINTWISE = [
    lambda x, y: (x + y, x - y, x * y, x / y, x // y, x % y, -x, +x, abs(x)),
    lambda x: (2 + x, 2 - x, 2 * x, 2 / x, 2 // x, 2 % x, 2**x, 3**x, x / 4, x / 3),
    lambda x, y: (x < y, x <= 0, x > y, x >= y, x == y, x != y),
    lambda k: (k & 3, k | 3, k ^ 3, ~k, k << 2, k >> 1, k // 2, k % 3, k**2, k**5, k / 2),
    lambda x: [x**p for p in (0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.5, 2.0)],
    lambda x, s, n: (x.abs() ** s, x**n, x * s + n, x / math.sqrt(n), x * (1 - s) ** -n),
    lambda x, y: (torch.add(x, y, alpha=2), x.sub(y, alpha=0.5), torch.rsub(x, y, alpha=3)),
    lambda x, y: [torch.div(x, y, rounding_mode=mode) for mode in (None, "floor", "trunc")],
    lambda x, y: (x.clamp(-0.5, 0.5), x.clip(max=0), x.clamp(min=y), x.clamp_min(min=0.1)),
    lambda x, y: (torch.where(x > 0, x, y), x.where(y > 0, 0.0), torch.where(x > 0, 1.0, -1)),
    lambda x, v: (x.masked_fill(v > 0, -math.inf), v.masked_fill(x > 0, 2)),
    lambda x, y, v, s: (x.lerp(y, 0.25), x.lerp(y, 0.75), torch.lerp(x, y, v), x.lerp(y, s)),
    lambda x, y, v: (torch.addcmul(x, y, v, value=2), x.addcdiv(y, v)),
    lambda x, y: (x.square(), x.frac(), x.round(decimals=1), x.logaddexp(y), x.xlogy(y.abs())),
    lambda x: (x.sigmoid().logit(), torch.special.logit(x, 0.1), torch.special.expit(x)),
    lambda odd: (odd.nan_to_num(), odd.nan_to_num(1, 2, 3), odd.logaddexp(odd), odd.relu()),
    lambda odd: (F.relu6(odd), F.hardshrink(odd), F.softshrink(odd), odd.clamp(0, 1)),
    lambda x: (x.float(), x.half(), x.bfloat16(), x.int(), x.long(), x.bool(), x.to(torch.int8)),
    lambda x, k: (k.type_as(x), k.to(x), x.to(x.device, x.dtype), x.to(device="cpu")),
    lambda x: (x.detach() * x, x.clone(), x.contiguous(), x.data),
    lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.logsigmoid(x)),
    lambda x: (F.softplus(x * 20), F.softplus(x, beta=2, threshold=1), F.softsign(x)),
    lambda x: (F.leaky_relu(x, 0.2), F.elu(x, 0.5), F.celu(x, 0.5), F.selu(x), F.tanhshrink(x)),
    lambda x: (F.hardtanh(x), F.hardsigmoid(x * 3), F.hardswish(x * 3), F.threshold(x, 0.1, 9)),
    lambda x, v: (F.glu(x), F.glu(x, 0), F.prelu(x, v), F.prelu(x, v[:1])),
]

VIEWS = [
    lambda t: (t.reshape(8, 6), t.view(-1, 3, 2), t.reshape((6, -1)), torch.reshape(t, [48])),
    lambda t: (t.flatten(), t.flatten(1), t.flatten(0, 1), t.unflatten(-1, (-1, 2)), t.ravel()),
    lambda t: (t[:, :1].squeeze(), t[:1, :1].squeeze(0), t.squeeze(1), t.unsqueeze(-1)),
    lambda t, x: (t.transpose(0, 2), t.mT, x.T, x.t(), t.permute(1, 2, 0), t.swapaxes(0, 1)),
    lambda q: (q.movedim(1, -1), q.movedim((0, 1), (2, 0)), torch.permute(q, (3, 2, 1, 0))),
    lambda v, x: (v.expand(3, -1), v[:, None].expand(-1, 2), v.expand_as(x), v.broadcast_to(2, 6)),
    lambda t: (
        t[0],
        t[-1, 1],
        t[..., ::2],
        t[:, 1:3, None],
        t[None, ..., -1],
        t[:, 9:],
        t[:, -3:-1],
    ),
    lambda t, n: (t[:, n], t[:, :n], t.narrow(2, n, 3), t.select(1, n), t.sum(n)),
    lambda x: (x.chunk(2, -1), x.chunk(4, 1), x.split(4, 1), x.split([1, 5], dim=-1), x.unbind()),
    lambda x: (x.tensor_split(4, 1), x.tensor_split([1, 3]), torch.split(x, 2), [*x]),
    lambda x, y: (torch.cat([x, y]), torch.cat((x, y[:, :2]), -1), torch.stack([x, y], -1)),
    lambda x: (x.repeat_interleave(2, -1), x.repeat_interleave(3), x.repeat(2, 1, 3), x.tile(2)),
    lambda x: (x.roll(2, 1), x.roll((-1, 7), (0, 1)), x.roll(5), x.flip(1), x[:2].flip(0, 1)),
    lambda t: (F.pad(t, (1, 2)), F.pad(t, (0, -2, -1, 3), value=0.5)),
    lambda x, v: torch.broadcast_tensors(x, v),
    lambda t: t.reshape(*t.shape[:-1], 2, t.size(-1) // 2) / t.numel() * len(t) * t.dim(),
    lambda z: (z[None], z.reshape(1, 1), z.flatten(), z.squeeze(0), z.sum(0), z.argmax(), z[...]),
    lambda empty: (empty.reshape(0, 2, 3), empty.unflatten(1, (-1, 2)), empty.T, empty.chunk(2)),
    lambda x, target: (x.gather(1, target[:, None]), x.gather(1, target[None])),
    lambda x, target: (x[torch.arange(4), target], x[:, target], x[:, -target], x.T[target]),
    lambda t, target: (t[:, target % 4, target], t[1, :, target], t[:, [2, 0]]),
    lambda x, target: (x.index_select(1, target), x.take_along_dim(target[None], 1)),
    lambda x, target: (F.one_hot(target, 6), F.embedding(target.view(2, 2), x.T, padding_idx=5)),
]

REDUCTIONS = [
    lambda t: (t.sum(), t.sum(0), t.sum(dim=(0, 2), keepdim=True), t.sum(axis=-1, keepdims=True)),
    lambda t: (t.mean(), t.mean(-1), t.mean([0, 1], True), torch.mean(t, dim=1)),
    lambda t: (t.var(), t.var(1), t.var(-1, False), t.var(0, correction=0, keepdim=True), t.std(2)),
    lambda t: (torch.var_mean(t, 1), torch.std_mean(t, dim=-1, correction=0), t.var(False)),
    lambda t: (t.amax(), t.amax((0, 1)), t.amin(-1, keepdim=True), t.max(), t.min()),
    lambda x, y: (tuple(x.max(1)), x.min(dim=0, keepdim=True).indices, x.max(y), torch.min(x, y)),
    lambda t: (t.argmax(), t.argmin(1), t.argmax(-1, keepdim=True), t.argmin(keepdim=True)),
    lambda t: (t.logsumexp(-1), torch.logsumexp(t, (0, 1), keepdim=True)),
    lambda x: (
        (x > 1).any(),
        (x > 1).any(1),
        (x > -1).all(0, keepdim=True),
        x.all(),
        (x > 0).sum(),
    ),
    lambda x, k: ((x > 0).amax(1), k.sum(1), k.amin(), k.count_nonzero(1), k.sum(dtype=x.dtype)),
    lambda x: [x.norm(p, 1) for p in (0, 1, 2, 3, math.inf, -math.inf)],
    lambda x: (
        x.norm(),
        torch.norm(x, dim=0),
        torch.linalg.norm(x),
        torch.linalg.vector_norm(x, 1),
    ),
    lambda odd: (odd.amax(), odd.argmax(), odd.argmin(), odd[3:].logsumexp(0), odd[4:5].softmax(0)),
    lambda empty: (empty.sum(0), empty.mean(0), empty.amax(1), empty.any(0), empty.all(0)),
    lambda empty: (empty.softmax(0), empty.softmax(1), empty.logsumexp(0)),
]

PRODUCTS = [
    lambda x, w, t: (x @ w.T, t @ w.T, w @ t.mT, torch.matmul(t, w.T[None]), x.mm(w.T)),
    lambda t, u, q: (
        t @ u,
        torch.bmm(t, u),
        t[:1] @ u,
        q @ u[:, None],
        q @ q.mT,
        q[:1] @ q[:, :1].mT,
    ),
    lambda x, v, u, t: (x @ v, v @ x.T, v @ v, v @ u, t @ v, x.mv(v), v.dot(v), v.outer(v)),
    lambda x, w, v, t: (F.linear(t, w), F.linear(x, w, v[:5]), F.linear(v, w), F.linear(x, v)),
    lambda x, w, v, s: (torch.addmm(v[:5], x, w.T), v[:5].addmm(x, w.T, beta=s, alpha=2)),
    lambda x, w, odd: torch.addmm(odd[:5], x, w.T, beta=0),
    lambda t, u, v: torch.baddbmm(v[:3], t, u, alpha=0.5),
    lambda x, w, t: (torch.cdist(x, w), torch.cdist(t, w).argmin(-1).double()),
    lambda empty, w: (empty @ w.T, empty.T @ empty),
    lambda t, w: (torch.einsum("bsk,nk->bsn", t, w), torch.einsum("...k,nk", t, w)),
    lambda t, u: (torch.einsum("bik,bkj->jbi", t, u), torch.einsum("bik,bkj->ij", [t, u])),
    lambda q, x: (torch.einsum("bhsd,bhtd->bhst", q, q), torch.einsum("bhsd,sd->b", q, x)),
    lambda x, v: (torch.einsum("ij,j->ij", x, v), torch.einsum("ij->j", x), torch.einsum("ji", x)),
]

LAYERS = [
    lambda t: (t.softmax(-1), F.softmax(t, dim=1), torch.log_softmax(t, 0), F.log_softmax(t, -1)),
    lambda x, v: (F.layer_norm(x, (6,)), F.layer_norm(x, x.shape[-1:], v, v + 1, 0.1)),
    lambda t, x, v: (F.rms_norm(t, (6,), v), F.rms_norm(t, (4, 6), x, eps=0.1), F.rms_norm(x, [6])),
    lambda x, y, v: (F.normalize(x), F.normalize(x, 1, 0), F.cosine_similarity(x, v, -1)),
    lambda x, target, ignored: (F.cross_entropy(x, target), F.cross_entropy(x, ignored)),
    lambda x, ignored, v: [
        F.cross_entropy(x, ignored, weight, reduction=reduction, label_smoothing=smoothing)
        for weight in (None, v.detach().abs())
        for reduction in ("mean", "sum", "none")
        for smoothing in (0.0, 0.1)
    ],
    lambda x, target, s: F.cross_entropy(x, target, ignore_index=5, label_smoothing=s),
    lambda x, y, v: F.cross_entropy(x, y.softmax(1), v.detach().abs(), label_smoothing=0.2),
    lambda t, target: F.cross_entropy(t.mT, target.expand(2, 4), reduction="none"),
    lambda v, target: F.cross_entropy(v, target[0]),
    lambda x, ignored, v: (F.nll_loss(x, ignored), F.nll_loss(x, ignored, v.detach().abs())),
    lambda x, y: (F.mse_loss(x, y), F.mse_loss(x, y, reduction="none"), F.l1_loss(x, y)),
    lambda x, y, v: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=v.detach().abs()),
]

CREATION = [
    lambda x, n: (torch.arange(5), torch.arange(n, n + 4, device=x.device), torch.arange(7, 0, -2)),
    lambda x: (torch.arange(0, 1, 0.3), torch.arange(x.shape[1], dtype=x.dtype)),
    lambda t, n: (t.tril(), t.triu(1), torch.tril(t, -n), torch.ones(3, 4, dtype=bool).triu()),
    lambda x, s: (torch.zeros(2, 3), torch.ones((2,)), torch.full((2,), s), torch.full([1], 7)),
    lambda x: (torch.zeros_like(x), torch.ones_like(x, dtype=torch.int32), torch.full_like(x, 2)),
    lambda x: (x.new_zeros(3), x.new_ones((1, 2)), x.new_full((2,), 3), torch.eye(2, 3)),
    lambda x: (x * torch.tensor(0.5), x + torch.tensor([1.0] * 6), x * torch.linspace(0, 1, 6)),
    lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
    lambda x, s: (F.dropout(x, s, training=False), F.dropout(x, 0.0), F.dropout(x, 1.0)),
]


def line_of(case):
    return f"line{case.__code__.co_firstlineno}"


CASES = POINTWISE + VIEWS + REDUCTIONS + PRODUCTS + LAYERS + CREATION
each_case = pytest.mark.parametrize("case", CASES, ids=line_of)


def operands_of(case):
    return [OPERANDS[name] for name in inspect.signature(case).parameters]


@each_case
def test_matches_torch(case):
    assert agrees_with_torch(case, *operands_of(case))


@each_case
def test_matches_torch_with_no_source_to_read(case):
    code = case.__code__.replace(co_filename="<stdin>")
    assert agrees_with_torch(type(case)(code, globals()), *operands_of(case))


@pytest.mark.parametrize("case", LAYERS + PRODUCTS, ids=line_of)
def test_composites_have_torchs_gradients(case):
    def gradients(function):
        operands = [
            x.clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x
            for x in operands_of(case)
        ]
        results = function(*operands)
        results = [results] if torch.is_tensor(results) else results
        sum((y * randn(*y.shape)).sum() for y in results).backward()
        return [
            x.grad if x.grad is not None else torch.zeros_like(x)
            for x in operands
            if torch.is_tensor(x)
        ]

    assert_same(gradients(cf.fuse(case)), gradients(case))


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.public and op.arity < 3], ids=repr)
def test_table_ops_are_reached_by_every_spelling(op):
    names = ("x", "y") if "float" in op.kinds else ("k", "target")
    operands = [OPERANDS[name].flatten()[:4] for name in names[: op.arity]]
    function = getattr(cf, op.name)
    expected = function(*operands)
    spellings = [function, lambda x, *rest: getattr(x, op.name)(*rest), *torch_spellings(op.name)]
    ufuncs = [getattr(np, name, None) for name in (op.name, *op.aliases)]
    for spelling in spellings + [ufunc for ufunc in ufuncs if isinstance(ufunc, np.ufunc)]:
        assert_same(cf.fuse(spelling)(*operands), expected)
    assert_same(torch.as_tensor(function(*(x.numpy() for x in operands))), expected)


NUMPY = [
    lambda x, v: (np.tanh(x) * np.maximum(v, 0), np.square(x), np.clip(x, 0, 1), np.dot(x, v)),
    lambda x: (np.sum(x, axis=0), np.mean(x, 1, keepdims=True), np.max(x, 1), np.argmin(x, axis=1)),
    lambda x: (np.var(x, axis=1), np.std(x, ddof=1), np.linalg.norm(x, axis=-1), np.min(x)),
    lambda x: (x.max(axis=1, keepdims=True), x.var(axis=0), x.sum(axis=1), x.repeat(2, axis=1)),
    lambda x, y: (np.concatenate([x, y], axis=1), np.stack([x, y], -1), *np.split(x, 2, axis=-1)),
    lambda t: (
        np.transpose(t, (1, 0, 2)),
        np.expand_dims(t, 1),
        np.reshape(t, (-1, 6)),
        np.tril(t),
    ),
    lambda x: (np.where(x > 0, x, 0), np.arange(6) * x, np.ones(6) - x, x.astype(x.dtype)),
    lambda x, w, s: (np.matmul(x, w.T) / np.sqrt(x.shape[1]), np.einsum("ik,jk", x, w) * np.exp(s)),
    lambda x, target: (np.take_along_axis(x, target[:, None], 1), x[np.arange(4), target]),
]


@pytest.mark.parametrize("case", NUMPY, ids=line_of)
def test_matches_numpy(case):
    operands = [x.numpy() if torch.is_tensor(x) else x for x in operands_of(case)]
    for got, expected in zip(cf.fuse(case)(*operands), case(*operands), strict=True):
        np.testing.assert_allclose(got, expected, strict=True)


def test_an_undecorated_function_is_its_own_reference():
    def layer(x, w, target):
        hidden = cf.rms_norm(cf.gelu(cf.linear(x, w), approximate="tanh"), (5,))
        hidden = cf.dropout(hidden + cf.arange(5, device=x.device), 0.25, seed=3)
        return cf.softmax(hidden, -1), cf.cross_entropy(hidden, target % 5), cf.max(hidden, 1)[1]

    operands = operands_of(layer)
    assert agrees_with_torch(layer, *operands)
    assert_same([*map(torch.as_tensor, layer(*(x.numpy() for x in operands)))], layer(*operands))


def test_eager_ops_compile_with_no_graph_break():
    def layer(x):
        return cf.softmax(cf.gelu(x, approximate="tanh"), dim=-1)

    x = OPERANDS["x"]
    assert_same(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_grouped_mm_multiplies_each_group_by_its_own_matrix():
    x, w, offsets = randn(7, 6), randn(3, 6, 5), torch.tensor([2, 2, 6], dtype=torch.int32)
    expected = torch.cat([x[:2] @ w[0], x[2:6] @ w[2], 0 * x[6:] @ w[0]])
    assert_same(cf.fuse(lambda x, w, o: cf.grouped_mm(x, w, offs=o))(x, w, offsets), expected)
    assert_same(cf.grouped_mm(x, w, offs=offsets), expected)


def test_scaled_mm_multiplies_fp8_operands():
    def layer(x, w, row, column):
        return torch._scaled_mm(x, w.T, row, column, out_dtype=torch.float32)

    x, w = (randn(16, 32, seed=seed).to(torch.float8_e4m3fn) for seed in (0, 1))
    row, column = randn(16, 1).float(), randn(1, 16).float()
    assert_same(cf.fuse(layer)(x, w, row, column), x.float() @ w.float().T * row * column)


def test_dropout_follows_torchs_generator_unless_seeded():
    x = torch.ones(200, 100)
    drop = cf.fuse(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    torch.manual_seed(0)
    (first, second), (later, _) = drop(x), drop(x)
    torch.manual_seed(0)
    assert torch.equal(drop(x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, later)
    assert_same(first.unique(), torch.tensor([0, 1 / 0.75]))
    assert abs((first == 0).float().mean() - 0.25) < 0.01

    seeded = cf.fuse(lambda x, seed, offset=0: cf.dropout(x, 0.5, seed=seed, offset=offset))
    assert torch.equal(seeded(x, 2**64 - 1), seeded(x, torch.tensor(-1)))
    assert not torch.equal(seeded(x, 1), seeded(x, 2))
    assert not torch.equal(seeded(x, 1, 1), seeded(x, 1, 2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", POINTWISE + VIEWS + REDUCTIONS + LAYERS + CREATION, ids=line_of)
def test_compiled_kernels_match_the_evaluator(device, case):
    def narrowed(x):
        return x.float() if x.is_floating_point() else x

    def placed(move):
        return [move(narrowed(x)) if torch.is_tensor(x) else x for x in operands_of(case)]

    fused = cf.fuse(case)
    bound = fused.bind(tuple(placed(torch.clone)), {})
    operands = [x.numpy() if torch.is_tensor(x) else x for x in bound.operands]
    found = [x.cpu() if torch.is_tensor(x) else x for x in leaves(fused(*placed(device.tensor)))]
    assert matches(found, evaluate(bound.trace.fusion, operands), slack=2**-12)
