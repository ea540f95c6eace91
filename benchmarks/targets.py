"""Every speed target that needs no GPU: `PYTHONPATH=tests python benchmarks/targets.py`.

Times are CPU time, child processes included. Compiles start from an empty cache of their own.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import call_time
import torch

import cutlass_fuse as cf
from cutlass_fuse.cli import rival_forms
from cutlass_fuse.cli.rivals import NAMES
from cutlass_fuse.cli.text import table
from cutlass_fuse.cli.workloads import Workload, load_suite, make_workload
from cutlass_fuse.gemm.target import target_for

HOPPER = target_for("sm_90a")
CONFIG = cf.TileConfig(128, 256, "cooperative", cluster=(2, 1))
# Of QuACK 0.6.5's kernels with the same tile, counted with CUDA 13.
QUACK_INSTRUCTIONS = {"bias_gelu_tanh": 2056, "bias_gelu": 3336, "swiglu": 1416}
WARM_CALL_TARGET = 15  # microseconds


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    target: float | None = None


def cpu_seconds(work: Callable[[], object]) -> float:
    def used() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    work()
    return used() - before


def bert(epilogue: str) -> Workload:
    return make_workload(epilogue, [], {}).resized({"m": 16384, "n": 3072, "k": 768})


def compiled(epilogue: str) -> cf.Plan:
    plan = bert(epilogue).problem().plan(HOPPER, config=CONFIG)
    plan.compile()
    return plan


def compiling() -> Iterator[Figure]:
    yield Figure("first kernel, empty cache", cpu_seconds(lambda: compiled("bias_gelu")), "s", 16)
    seconds = cpu_seconds(lambda: compiled("bias_gelu_tanh"))
    yield Figure("new epilogue, bias + tanh GELU", seconds, "s", 0.6)
    for epilogue, quack in QUACK_INSTRUCTIONS.items():
        used = compiled(epilogue).gemms[0].resources
        name = f"SASS of {epilogue} at {CONFIG} (QuACK: {quack})"
        yield Figure(name, used.instructions, "instructions", int(1.1 * quack))
        yield Figure(f"spills of {epilogue}", used.spill_bytes, "bytes", 0)


def planning() -> Iterator[Figure]:
    def chain(steps: int) -> float:
        def program(x, w):
            y = x @ w.T
            for step in range(steps):
                y = cf.tanh(y) if step % 2 else y * (1 + step)
            return y

        specs = [cf.TensorSpec((4096, 768), "bf16")] * 2
        return cpu_seconds(lambda: cf.fuse(program).plan(*specs, arch=HOPPER.arch))

    seconds = [cpu_seconds(lambda w=w: w.problem().plan(HOPPER)) for w in load_suite("all")]
    yield Figure("tracing and planning, slowest workload", 1e3 * max(seconds), "ms")
    yield Figure("tracing and planning 500 ops", chain(500), "s", 1)
    yield Figure("tracing and planning 5000 ops", chain(5000), "s", 10)


def calling() -> Iterator[Figure]:
    for name, value in call_time.measure().items():
        if name.startswith("new process"):
            yield Figure(name, value / 1e6, "s", 0.5)
        else:
            is_warm = any(word in name for word in ("same tensors", "new addresses", "out="))
            yield Figure(f"call: {name}", value, "µs", WARM_CALL_TARGET if is_warm else None)
    x, gradient = call_time.tensor(128, 64), call_time.tensor(128, 64)
    layers = {
        "Linear with GELU": cf.nn.Linear(64, 64, activation="gelu", dtype=torch.bfloat16),
        "MLP": cf.nn.MLP(64, 128, dtype=torch.bfloat16),
    }
    with call_time.no_op_gpu():
        for name, layer in layers.items():
            with torch.no_grad():
                inference = call_time.microseconds(lambda layer=layer: layer(x), 500)
            training = call_time.microseconds(lambda layer=layer: layer(x).backward(gradient), 50)
            yield Figure(f"call: {name}, no_grad", inference, "µs")
            yield Figure(f"call: {name}, forward and backward", training, "µs")
    command = [sys.executable, "-m", "cutlass_fuse.cli.main", "--help"]
    seconds = min(cpu_seconds(lambda: subprocess.check_output(command)) for _ in range(5))
    yield Figure("cutfuse --help", seconds, "s")


def peers(device: str) -> Iterator[Figure]:
    """Their first and warm calls of a small bias + tanh GELU. They need a GPU."""
    arguments = [call_time.tensor(*shape).to(device) for shape in ((128, 64), (128, 64), (128,))]
    for option in ("eager", "compile", *["quack"] * (find_spec("quack") is not None)):
        (call,) = rival_forms.calls(option, bert("bias_gelu_tanh"), [arguments])
        yield Figure(f"{NAMES[option]}: first call, with its own cache", cpu_seconds(call), "s")
        yield Figure(f"{NAMES[option]}: warm call", call_time.microseconds(call, 200), "µs")


def main() -> None:
    warnings.filterwarnings("ignore", "unrolling")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUTFUSE_CACHE_DIR=folder),
    ):
        if "--peers" in sys.argv:  # A process has either the real driver or the stand-in.
            figures = list(peers("cuda"))
        else:
            figures = [*compiling(), *planning(), *calling()]
    rows = [["", "measured", "", "target", ""]]
    for name, value, unit, target in figures:
        verdict = "" if target is None else "met" if value <= target else "MISSED"
        digits = 2 if unit == "s" else 1 if unit in ("µs", "ms") else 0
        limit = "" if target is None else f"≤ {target:g}"
        rows.append([name, f"{value:.{digits}f}", unit, limit, verdict])
    print(*table(rows, right=(1, 3)), sep="\n", flush=True)
    if "--peers" not in sys.argv:
        if torch.cuda.device_count():
            subprocess.run([sys.executable, __file__, "--peers"], check=True)
        else:
            print("Peers (torch eager, torch.compile, QuACK): not measured, as they need a GPU.")


if __name__ == "__main__":
    main()
