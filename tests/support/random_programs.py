"""Seeded random programs, as text in the expression language, so that a failure can be pasted."""

import math
import random

import torch

from cutlass_fuse.frontend import parse_expression
from support.programs import operands, widened
from support.reference import random_array

ROWS = [(1,), (7,), (64,), (72,), (130,), (3, 24), (2, 65)]
COLUMNS = [8, 33, 48, 96, 136, 264]
MAX_ELEMENTS = 200_000

UNARY = [
    "relu({})", "gelu({})", "silu({})", "tanh({})", "sigmoid({})", "-{}", "abs({})", "sin({})",
    "{0} * {0}", "{}.clamp(-1, 2)", "({0} * {0} + 1).rsqrt()", "{} * s + 1", "softplus({})",
    "{0} if {0} > 0 else 0.25 * {0}", "{}.float()", "{0} / {0}.numel() ** 0.125",
]  # fmt: skip
BINARY = ["{} + {}", "{} - {}", "{} * {}", "maximum({}, {})", "{} / (abs({}) + 1)"]
REDUCTIONS = ["sum", "mean", "amax", "amin", "logsumexp", "var"]


class Program:
    """`text` over the `arguments`, built step by step while torch works out the shapes."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        while not self._attempt():
            pass

    def function(self):
        return parse_expression(self.text, list(self.arguments))

    def __str__(self):
        shapes = {name: getattr(x, "shape", x) for name, x in self.arguments.items()}
        return f"{self.text}\nwith {shapes}"

    def _attempt(self):
        choose = self._random.choice
        x, w = operands(choose(ROWS), choose(COLUMNS))
        self.arguments = {"x": x, "w": w, "s": 0.75}
        self._values = {name: widened(value) for name, value in self.arguments.items()}
        self._steps, self._made = [], []
        self._add("x @ w.T")
        moves = [self._unary] * 3 + [self._binary] * 4 + [self._view] * 3 + [self._reduction] * 2
        moves += [self._halves, self._mask, self._normalised, self._join]
        for _ in range(self._random.randint(2, 8)):
            name = choose(self._made[-2:])
            if self._values[name].ndim:
                self._add(choose(moves)(name, list(self._values[name].shape)))
        outputs = [self._made[-1], *self._random.sample(self._made, k=1)[: choose([0, 1])]]
        if choose(range(6)) == 0:
            outputs.append(f"v0.argmax({choose([0, -1])})")
        self.text = "; ".join([*self._steps, ", ".join(outputs) + ","])
        return self._is_well_conditioned()

    def _add(self, expression):
        value = parse_expression(expression, list(self._values))(**self._values)
        if 0 < value.numel() <= MAX_ELEMENTS:
            name = f"v{len(self._made)}"
            self._values[name] = value.double()
            self._made.append(name)
            self._steps.append(f"{name} = {expression}")

    def reference(self, dtype=torch.float64):
        values = map(widened, self.arguments.values())
        return self.function()(*(x.to(dtype) if torch.is_tensor(x) else x for x in values))

    def _is_well_conditioned(self):
        """Cancellation would make any f32 result, torch's too, far from the exact one."""
        for single, double in zip(self.reference(torch.float32), self.reference(), strict=True):
            size = double.double().square().mean().sqrt()
            if not (single - double).abs().max() < 2**-18 * size < math.inf:
                return False
        return True

    def _unary(self, name, shape):
        return self._random.choice(UNARY).format(name)

    def _binary(self, name, shape):
        choose = self._random.choice
        fitting = [other for other in self._made if _broadcast(self._values[other].shape, shape)]
        other = choose(fitting)
        if other == name or choose([True, False]):
            shape = [choose([extent, extent, 1]) for extent in shape][choose(range(len(shape))) :]
            other, seed = f"a{len(self.arguments)}", len(self.arguments)
            self.arguments[other] = random_array(shape, choose(["bf16", "bf16", "f32"]), seed)
            self._values[other] = widened(self.arguments[other])
        return choose(BINARY).format(*self._random.sample([name, other], k=2))

    def _view(self, name, shape):
        choose = self._random.choice
        axis = choose(range(len(shape)))
        extent, before = shape[axis], ":, " * axis
        factor = choose([f for f in (1, 2, 3, 4, 8, 12) if extent % f == 0])
        order = self._random.sample(range(len(shape)), k=len(shape))
        return name + choose(
            [
                f".permute({order})",
                f".unflatten({axis}, {choose([(factor, -1), (-1, factor)])})",
                f".flatten({max(axis - 1, 0)}, {axis})",
                f"[{before}{choose(range(extent))}:]",
                f"[{before}:{choose(range(extent)) + 1}]",
                f"[{before}{choose([0, 1])}::{choose([2, 3])}]",
                f"[{before}{choose(range(extent))}]",
                f"[{before}None]",
                f".reshape({shape[::-1]})",
                f".repeat_interleave(2, {axis})",
            ]
        )

    def _reduction(self, name, shape):
        count = self._random.choice([1, 1, 1, 2, len(shape)])
        axes = self._random.sample(range(len(shape)), k=min(count, len(shape)))
        several = math.prod(shape[axis] for axis in axes) > 1
        kind = self._random.choice(REDUCTIONS if several else REDUCTIONS[:-1])
        return f"{name}.{kind}({axes}, keepdim={self._random.choice([True, False])})"

    def _halves(self, name, shape):
        half = shape[-1] // 2
        parts = [(f":{half}", f"{half}:{2 * half}"), (f":{2 * half}:2", "1::2")]
        first, second = self._random.choice(parts)
        return f"silu({name}[..., {first}]) * {name}[..., {second}]"

    def _mask(self, name, shape):
        if len(shape) > 1 and self._random.choice([True, False]):
            return f"{name}.tril({self._random.randint(-2, 9)})"
        return f"where(arange({shape[-1]}) % 3 > 0, {name}, 0.5)"

    def _normalised(self, name, shape):
        axis = self._random.choice([-1, -1, 0])
        forms = [f"softmax({name}, {axis})", f"log_softmax({name}, {axis})"]
        forms += [f"{norm}({name}, ({shape[-1]},))" for norm in ("rms_norm", "layer_norm")]
        return self._random.choice(forms)

    def _join(self, name, shape):
        join, axis = self._random.choice(["cat", "stack"]), self._random.choice([0, -1, -1])
        return f"{join}([{name}, tanh({name})], {axis})"


def _broadcast(a, b):
    return all(x == y or 1 in (x, y) for x, y in zip(a[::-1], b[::-1], strict=False))
