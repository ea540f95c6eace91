"""The `.approx` instructions: correctly rounded, or on request as wrong as the ISA allows."""

from collections.abc import Callable

import numpy as np

from cutlass_fuse.emulator.formats import FORMATS, Format, format_of
from cutlass_fuse.emulator.instructions.decoding import Instruction, Opcode, instruction
from cutlass_fuse.emulator.instructions.floating import operand_decoder, result_encoder
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import Array

_F32 = FORMATS["f32"]


def _divide_by_reciprocal(a: Array, b: Array) -> Array:
    """The reciprocal of a divisor above 2^126 is subnormal, and taken as zero."""
    return np.where(np.abs(b) > 2.0**126, a * (0 / np.sign(b)), a / b)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ex2.approx": np.exp2,
    "lg2.approx": np.log2,
    "sin.approx": np.sin,
    "cos.approx": np.cos,
    "tanh.approx": np.tanh,
    "sqrt.approx": np.sqrt,
    "rsqrt.approx": lambda a: 1 / np.sqrt(a),
    "rcp.approx": lambda a: 1 / a,
    "div.approx": _divide_by_reciprocal,
    "div.full": np.divide,
}


def _trigonometric_error(x: Array, y: Array) -> Array:
    """Past 100π the ISA promises nothing; the error is taken to keep growing with x."""
    error: Array = 2.0**-14.7 * np.maximum(np.abs(x) / (100 * np.pi), 1)
    error[np.abs(x) <= 2 * np.pi] = 2.0**-20.5
    return error


# The largest absolute error that the ISA states for an argument x and an exact result y.
_ERRORS: dict[tuple[str, str], Callable[[Array, Array], Array]] = {
    ("ex2", "f32"): lambda x, y: 2 * _F32.spacing(y),
    ("ex2", "f16"): lambda x, y: 2.0**-9.9 * y,
    ("ex2", "bf16"): lambda x, y: 2.0**-7 * y,
    ("lg2", "f32"): lambda x, y: 2.0**-22 * np.maximum(np.abs(y), 1),
    ("sin", "f32"): _trigonometric_error,
    ("cos", "f32"): _trigonometric_error,
    ("tanh", "f32"): lambda x, y: 2.0**-11 * np.abs(y),
    ("tanh", "f16"): lambda x, y: np.full_like(y, 2.0**-10.987),
    ("tanh", "bf16"): lambda x, y: np.full_like(y, 2.0**-8),
    ("sqrt", "f32"): lambda x, y: 2.0**-23 * y,
    ("rsqrt", "f32"): lambda x, y: 2.0**-22.9 * y,
    ("rcp", "f32"): lambda x, y: _F32.spacing(y),
    ("div", "f32"): lambda x, y: 2 * _F32.spacing(y),
}


@instruction(*_FUNCTIONS)
def approximate(decoding: Instruction, opcode: Opcode) -> Step:
    function, type_name, flushes = _FUNCTIONS[opcode.name], opcode.type, opcode.flag("ftz")
    name, format = opcode.name.partition(".")[0], format_of(type_name)
    decode, encode = operand_decoder(type_name, flushes), result_encoder(type_name, "rn", flushes)
    write = decoding.writer(decoding.operands[0], type_name)
    readers = [decoding.reader(text, type_name) for text in decoding.operands[1:]]
    error = _ERRORS.get((name, format.name))

    def step(team: Team) -> None:
        operands = [decode(read(team)).astype(np.float64) for read in readers]
        result = function(*operands)
        if error and team.grid.perturb_approx:
            result = _perturb(operands, result, error(operands[0], result), format, team.grid.seed)
            if name in ("sin", "cos", "tanh"):
                result = np.clip(result, -1, 1)
        if type_name == "f64" and flushes:
            # These forms compute only the upper word.
            result = (result.view(np.uint64) >> 32 << 32).view(np.float64)
        write(team, encode(result))

    return step


def _perturb(operands: list[Array], exact: Array, error: Array, format: Format, seed: int) -> Array:
    """The furthest value within the error, on a side that depends only on the operands and seed."""
    key = np.full(len(exact), (seed + 1) * 0xD1B54A32D192ED03 % (1 << 64), np.uint64)
    for operand in operands:
        key = (key ^ operand.view(np.uint64) >> 29) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ key >> 32) * np.uint64(0xBF58476D1CE4E5B9)
    up = key >> 63 == 1
    target = np.where(up, exact + error, exact - error)
    spacing = format.spacing(target)
    moved = np.where(up, np.floor(target / spacing), np.ceil(target / spacing)) * spacing
    # The ISA's tables give exact results for zeros, infinities and NaN.
    ordinary = (np.abs(moved - exact) <= error) & (np.abs(moved) <= format.largest)
    for values in (exact, *operands):
        ordinary &= np.isfinite(values) & (np.abs(values) >= 2.0**format.least_exponent)
    return np.where(ordinary, moved, exact)
