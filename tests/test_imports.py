"""Imports run one way, and only the modules that must know torch or the driver do."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# A module may import from its own entry and from those of earlier lines.
LAYERS = [
    ["errors", "emulator", "profiles"],
    ["dtypes"],
    ["specs", "launch"],
    ["ir"],
    ["frontend", "gemm"],
    ["emitters"],
    ["compiler"],
    ["planner"],
    ["runtime"],
    ["tuning"],
    ["signature"],
    ["binding"],
    ["precompile"],
    ["function"],
    ["__init__"],
    ["nn"],
    ["cli"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}

# Calls that torch takes part in are handed up to `nn`, which is imported on the first of them.
UPWARD = {("function", "nn")}

MODULES = sorted(
    Path(folder, name).relative_to(ROOT / "cutlass_fuse")
    for folder, _, names in os.walk(ROOT / "cutlass_fuse", followlinks=True)
    for name in names
    if name.endswith(".py")
)


def imports_of(module):
    for node in ast.walk(ast.parse((ROOT / "cutlass_fuse" / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers_of(prefix):
    return {
        str(module)
        for module in MODULES
        if any(f"{name}.".startswith(f"{prefix}.") for name in imports_of(module))
    }


@pytest.mark.parametrize("layer", LEVEL)
def test_imports_run_one_way(layer):
    upward = []
    for module in MODULES:
        own = module.parts[0].removesuffix(".py")
        assert own in LEVEL, f"{own} has no place in the layers"
        for name in imports_of(module) if own == layer else ():
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            other = other if other in LEVEL else "__init__"
            is_allowed = other == own or LEVEL[other] < LEVEL[own] or (own, other) in UPWARD
            if package == "cutlass_fuse" and not is_allowed:
                upward.append(f"{module} imports {name}")
    assert not upward


def test_the_emulator_shares_no_code_with_the_emitters():
    inside = {name for name in importers_of("cutlass_fuse.emulator") if name.startswith("emulator")}
    used = {name for module in inside for name in imports_of(module)}
    assert all(n.startswith("cutlass_fuse.emulator") for n in used if n.startswith("cutlass_fuse"))


def test_one_module_calls_the_driver():
    assert importers_of("cuda.bindings.driver") == {"runtime/driver.py"}


def test_torch_is_optional():
    outside = {name for name in importers_of("torch") if not name.startswith(("nn/", "cli/"))}
    assert outside == {"runtime/torch_adapter.py"}
    program = "import sys, cutlass_fuse, cutlass_fuse.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
