"""docs/ops.md is made from the op table. Running this file writes it anew."""

from pathlib import Path

from cutlass_fuse.ir.ops import OPS

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
COMMAND = "python tests/ops/test_reference_page.py"

INTRODUCTION = f"""\
<!-- Written by `{COMMAND}` from cutlass_fuse/ir/ops.py. -->
# Pointwise ops

Each is `cf.<name>`, a tensor method, and the torch or NumPy function of that name. Composites such
as `leaky_relu` and `clamp` are written in terms of these.

- **Inputs** are what the op computes on. One that takes only floats converts others to float.
- **Cost** is about how many SASS instructions the op takes for each f32 element, on sm_90a.
- **Error** is the most that a compiled kernel's f32 result differs from the exact result `y` of the
  first input `x`. [Numerics](numerics.md) says how that is tested.
"""


def table(chosen):
    lines = [["Op", "Meaning", "Inputs", "Cost", "Error"], ["---"] * 5]
    for op in chosen:
        names = ", ".join(f"`{name}`" for name in (op.name, *op.aliases))
        error = "exact" if op.bound == "0" else f"`{op.bound}`"
        lines.append([names, op.doc, ", ".join(op.kinds), f"{op.instructions:g}", error])
    return "".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |\n" for line in lines
    )


def page():
    public = table(op for op in OPS.values() if op.public)
    internal = table(op for op in OPS.values() if not op.public)
    return (
        f"{INTRODUCTION}\n{public}\n## Ops that appear in printed fusions\n\n"
        f"Tracing, differentiation and planning make these.\n\n{internal}"
    )


def test_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), f"run `{COMMAND}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
