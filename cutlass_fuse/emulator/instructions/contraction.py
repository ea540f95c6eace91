"""f32 products and sums that name no rounding, which ptxas is free to fuse into one `fma`.

They round separately, unless results are perturbed: then every such pair in the kernel's own body
is fused. Called functions are left alone, since CUDA's `powf` relies on pairs staying apart.
"""

from functools import partial

import numpy as np

from cutlass_fuse.emulator.formats import sum_to_odd
from cutlass_fuse.emulator.instructions.decoding import Instruction, Opcode, instruction
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import TYPES, Array, Value

_F32 = TYPES["f32"]
_FUNCTIONS = {"mul.f32": np.multiply, "add.f32": np.add, "sub.f32": np.subtract}


@instruction(*_FUNCTIONS)
def contractible(decoding: Instruction, opcode: Opcode) -> Step:
    in_entry = decoding.scope.routine.function.is_entry
    result, a, b = (decoding.value(text, "f32") for text in decoding.operands)
    return partial(_step, _FUNCTIONS[opcode.name], result, a, b, in_entry)


def _step(function: np.ufunc, result: Value, a: Value, b: Value, fuses: bool, team: Team) -> None:
    x, y = team.registers[a].view(_F32), team.registers[b].view(_F32)
    values = function(x, y)
    if not (fuses and team.grid.perturb_approx):
        team.write(result, values)
    elif function is np.multiply:
        team.write(result, values)
        team.exact_products[result] = team.registers[result], x.astype(np.float64) * y, team.active
    else:
        # Of two products only one can be fused; the seed says which.
        wide = [x.astype(np.float64), y.astype(np.float64)]
        for side in (team.grid.seed % 2, 1 - team.grid.seed % 2):
            if (exact := _exact_product(team, (a, b)[side], wide[side])) is not None:
                wide[side] = exact
                values = sum_to_odd(wide[0], wide[1] if function is np.add else -wide[1])
                break
        team.write(result, values.astype(_F32))


def _exact_product(team: Team, register: Value, rounded: Array) -> Array | None:
    """The register's value before rounding, if a product was the last thing written to it."""
    if register not in team.exact_products:
        return None
    written, exact, lanes = team.exact_products[register]
    return np.where(lanes.mask, exact, rounded) if written is team.registers[register] else None
