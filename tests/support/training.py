"""Gradients on data as training leaves it, against float64 and beside eager torch's own."""

import math
import random

import torch
import torch.nn.functional as F


def gradients(function, args, autocast=False):
    """The loss, and its gradient by each float argument."""
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    with torch.autocast(args[0].device.type, torch.bfloat16, enabled=autocast):
        loss = function(*args)
    sources = [x for x in args if x.requires_grad]
    found = torch.autograd.grad(loss, sources, materialize_grads=True)
    return [x.detach().cpu().double() for x in (loss, *found)]


def errors(fused, plain, args, autocast=False, exact=None):
    """For each gradient, the relative errors of `fused` and of `plain`, against float64.

    `exact` is the function for float64 arguments, if `plain` has casts.
    """
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in args]
    _, *truths = gradients(exact or plain, wide)
    _, *ours = gradients(fused, args, autocast)
    _, *eager = gradients(plain, args, autocast)
    return [
        tuple(float((x - truth).norm() / truth.norm().clamp_min(1e-300)) for x in pair)
        for truth, *pair in zip(truths, ours, eager, strict=True)
    ]


def as_accurate_as_eager(fused, plain, args, autocast=False, exact=None):
    """Each gradient is within 1% of float64, or within twice eager's error."""
    __tracebackhide__ = True
    found = errors(fused, plain, args, autocast, exact)
    assert all(is_within_bound(*pair) for pair in found), found
    return True


def is_within_bound(ours, eager):
    """Where eager's f16 overflows there is no bound."""
    return ours <= max(0.01, 2 * eager) or math.isnan(eager)


ROWS, CLASSES, WIDTH = 128, 72, 64

# Each is a line of the program. `y` starts as the logits, and {wide} and {narrow} are casts.
PRODUCTS = [
    "F.linear(x, w, b)",
    "x @ w.T + b",
    "F.linear(x + F.gelu(x @ v.T), w, b)",
    "F.linear(F.rms_norm(x, (WIDTH,), eps=1e-6), w, b)",
    "F.linear(F.layer_norm(x + x @ v.T, (WIDTH,)), w, b)",
]
STEPS = [
    "y{wide}",
    "y{wide}",
    "y{wide}{narrow}",
    "y * 1.3",
    "y / s",
    "30 * torch.tanh(y / 30)",
    "y - y.mean(-1, keepdim=True)",
    "y.masked_fill(banned, -1e4)",
    "y.masked_fill(padded[:, None], -1e4)",
    "y + torch.where(banned, -1e4, 0.0).to(y.dtype)",
    "y.view(4, -1, CLASSES).transpose(0, 1).transpose(1, 0).flatten(0, 1)",
    "y.clamp(-200, 200)",
]
LOSSES = [
    "F.cross_entropy(y, t)",
    "F.cross_entropy(y, t.masked_fill(padded, -100))",
    "F.cross_entropy(y, t, label_smoothing=0.1)",
    "F.cross_entropy(y, F.one_hot(t, CLASSES).to(y.dtype) * 0.875 + 0.125 / CLASSES)",
    "F.nll_loss(y.log_softmax(-1), t)",
    "-y.log_softmax(-1).gather(-1, t[:, None]).sum()",
    "(y.logsumexp(-1) - y.gather(-1, t[:, None])[:, 0]).mean()",
    "F.cross_entropy(y, t) + 1e-4 * y.logsumexp(-1).square().mean()",
    "-(y.softmax(-1) * y.log_softmax(-1)).sum()",
    "(y.softmax(-1) @ u.to(y.dtype)).square().sum()",
    "F.binary_cross_entropy_with_logits(y - 8, F.one_hot(t, CLASSES).to(y.dtype))",
    "(F.layer_norm(y, (CLASSES,)) @ u.to(y.dtype)).tanh().sum()",
    "((y - y.mean(-1, True)) * (y.var(-1, keepdim=True) + 1e-3).rsqrt()).sin().sum()",
    "(y.amax(-1) - y.mean(-1)).square().mean()",
    "F.mse_loss(y * ~banned, teacher.detach().to(y.dtype) * ~banned)",
    "(teacher.detach().softmax(-1) * -y.log_softmax(-1)).sum()",
]


class TrainedProgram:
    """A seeded classifier's loss, as Python text, with the data of a model that has learned."""

    def __init__(self, seed):
        choose = random.Random(seed).choice
        self.precision = choose(["autocast", "bfloat16"] * 2 + ["float16", "float"])
        self.autocast = self.precision == "autocast"
        steps = [choose(STEPS) for _ in range(choose(range(4)))]
        self.lines = [choose(PRODUCTS), *steps, choose(LOSSES)]
        self.margin, self.offset = choose([1, 10, 30]), choose([0, 0, 20, -100])
        self.constant_rows = choose([0, 0, 3])
        self.args = self._data(torch.Generator().manual_seed(seed))

    def _data(self, generator):
        def randn(*shape):
            return torch.randn(shape, generator=generator)

        t = torch.randint(CLASSES, (ROWS,), generator=generator)
        w, v = F.normalize(randn(CLASSES, WIDTH)), randn(WIDTH, WIDTH) / 32
        x = self.margin * w[t] + randn(ROWS, WIDTH)
        x[: self.constant_rows] = 0
        b = self.offset + randn(CLASSES) / 4 * (not self.constant_rows)
        banned = (randn(ROWS, CLASSES) > 1) & ~F.one_hot(t, CLASSES).bool()
        floats = x, w, b, v, randn(CLASSES, 8), torch.tensor(0.7)
        dtype = getattr(torch, "float" if self.autocast else self.precision)
        others = t, banned, randn(ROWS) > 1.5
        logits = self.function(exact=True, lines=-1)(*floats, None, *others)
        teacher = logits + randn(ROWS, CLASSES) / 4
        return [*(each.to(dtype) for each in (*floats, teacher)), *others]

    def text(self, exact=False, lines=None):
        narrow = "bfloat16" if self.autocast else self.precision
        casts = {"wide": ".float()", "narrow": f".to(torch.{narrow})"}
        body = "".join(f"    y = {line}\n" for line in self.lines[:lines])
        body = body.format(**(dict.fromkeys(casts, "") if exact else casts))
        return f"def loss(x, w, b, v, u, s, teacher, t, banned, padded):\n{body}    return y\n"

    def function(self, exact=False, lines=None):
        namespace = {"torch": torch, "F": F, "CLASSES": CLASSES, "WIDTH": WIDTH}
        exec(self.text(exact, lines), namespace)
        return namespace["loss"]

    def __str__(self):
        settings = ("precision", "margin", "offset", "constant_rows")
        return self.text() + ", ".join(f"{name}={getattr(self, name)}" for name in settings)
