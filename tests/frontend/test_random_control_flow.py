"""Seeded random nests of branches, loops and early exits, against Python on each element."""

import random
import runpy

import numpy as np
import pytest

import cutlass_fuse as cf

X, Y = np.arange(-6.0, 7.0)[:, None], np.arange(-2.0, 3.0)


def random_function(seed):
    """Whole numbers only, so that no comparison depends on rounding."""
    choose = random.Random(seed).choice

    def value():
        a, b = choose("xyabc"), choose("xyabc123")
        return choose([b, f"({a} + {b}) % 7", f"{a} - {b}", f"max({a}, {b})", f"{a} or {b}"])

    def condition():
        a, b = choose("xyabc"), choose("xyabc012")
        return choose([f"{a} > {b}", f"-2 < {a} <= {b}", f"not {a} or {b} > 1", f"{a} % 2", "flag"])

    def block(depth, in_loop):
        lines = []
        for _ in range(choose([1, 2, 3])):
            kind = choose(["set"] * 3 + ["if", "if", "for", "while", "range"] * (depth < 3))
            if kind == "set":
                lines.append(f"{choose('abc')} = {value()}")
                continue
            counter = f"i{depth}"
            lines += {
                "if": [f"if {condition()}:"],
                "for": [f"for {counter} in range(2):"],
                "range": [f"for {counter} in cf.range(int({choose('xy2')} % 3)):"],
                "while": [
                    f"{counter} = 0",
                    f"while {counter} < 3 and ({condition()}):",
                    f"    {counter} = {counter} + 1",
                ],
            }[kind]
            lines += ["    " + line for line in block(depth + 1, in_loop or kind != "if")]
            if choose([True, False]):
                lines += ["else:", *("    " + line for line in block(depth + 1, in_loop))]
        exits = [f"return {value()}", *["break", "continue"] * in_loop]
        return lines + [choose(exits)] * (depth > 0 and choose([True, False, False]))

    body = ["a, b, c = 0, x + y, 1", *block(0, False), "return a + 10 * b + 100 * c"]
    return "def f(x, y, flag):\n" + "".join(f"    {line}\n" for line in body)


@pytest.mark.parametrize(
    "seeds", [[*range(150), 1036], pytest.param(range(150, 3000), marks=pytest.mark.exhaustive)]
)
def test_each_element_runs_as_python_would(tmp_path, seeds):
    for seed in seeds:
        path = tmp_path / f"program{seed}.py"
        path.write_text(random_function(seed))
        function, flag = runpy.run_path(str(path), {"cf": cf})["f"], seed % 2 == 0
        expected = np.vectorize(function, otypes=[float])(X, Y, flag)
        result = np.broadcast_to(cf.fuse(function)(X, Y, flag), expected.shape)
        np.testing.assert_array_equal(result, expected, path.read_text())
