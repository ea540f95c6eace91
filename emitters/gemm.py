"""The CUDA C++ of a GEMM: a few constants, between headers that are written in terms of them."""

from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.gemm_headers import self_contained
from cutlass_fuse.gemm.template import GemmTemplate

ENTRY = "gemm"

# CUTLASS's type, and the name by which its MMA atoms go.
_ELEMENTS = {
    DType.bf16: ("cutlass::bfloat16_t", "BF16"),
    DType.f16: ("cutlass::half_t", "F16"),
    DType.f32: ("cutlass::tfloat32_t", "TF32"),
    DType.e4m3: ("cutlass::float_e4m3_t", "E4M3"),
    DType.e5m2: ("cutlass::float_e5m2_t", "E5M2"),
    DType.i8: ("int8_t", "S8"),
    DType.u8: ("uint8_t", "U8"),
}
# CuTe keeps the wgmma atoms of other widths in headers that take seconds more to parse.
_COMMON_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)


def _atom(template: GemmTemplate, width: int) -> str:
    sums = "S32" if template.accumulator_dtype is DType.i32 else "F32"
    types = sums + _ELEMENTS[template.dtype_a][1] + _ELEMENTS[template.dtype_b][1]
    depth = 32 // template.dtype_a.itemsize
    if not template.has_tma:
        generation = 89 if sums == "F32" and depth == 32 else 80
        return f"cute::SM{generation}_16x8x{depth}_{types}{sums}_TN"
    name = f"cute::SM90_64x{width}x{depth}_{types}_SS"
    if template.dtype_a.itemsize != 2:
        return name + ("_TN" if sums == "S32" else "_TN<>")
    a, b = ("K" if major else "MN" for major in (template.a_k_major, template.b_k_major))
    return f"{name}<cute::GMMA::Major::{a}, cute::GMMA::Major::{b}>"


def _switches(**switches: bool) -> list[str]:
    return [f"#define CUTFUSE_{name} {int(value)}" for name, value in switches.items()]


def _includes(*names: str) -> list[str]:
    return [f'#include "{name}.cuh"' for name in names]


def _namespace(aliases: dict[str, str], constants: dict[str, int]) -> list[str]:
    return [
        "namespace cutfuse_gemm {",
        *(f"using {name} = {value};" for name, value in aliases.items()),
        *(
            f"constexpr {type(value).__name__} {name} = {str(value).lower()};"
            for name, value in constants.items()
        ),
        "}  // namespace cutfuse_gemm",
    ]


def _socket_constants(template: GemmTemplate) -> list[str]:
    """What both ends of the sockets must agree on."""
    return [
        *_switches(HOPPER=template.has_tma, ARRAY=template.array),
        *_namespace(
            {"Accumulator": "int" if template.accumulator_dtype is DType.i32 else "float"},
            {
                "accumulator_count": template.accumulator_count,
                "tile_threads": 128 * template.groups,
            },
        ),
    ]


def _headers(template: GemmTemplate) -> list[str]:
    tiles = "array" if template.array else "grouped" if template.grouped else "dense"
    if not template.has_tma:
        return ["multistage_sources", f"tiles_{tiles}", "multistage_kernel"]
    scheduler = ["hopper_ragged"]
    if tiles == "dense":
        scheduler = [
            "hopper_stream_k" if template.stream_k else "hopper_persistent",
            "hopper_dense",
        ]
    mainloop = ["hopper_parts"] if template.promotes_in_parts else []
    mainloop += ["hopper_mainloop", "hopper_kernel"]
    return ["hopper_sources", f"tiles_{tiles}", *scheduler, *mainloop]


def _instantiation(template: GemmTemplate, *preludes: str) -> list[str]:
    aliases = {
        "ElementA": _ELEMENTS[template.dtype_a][0],
        "ElementB": _ELEMENTS[template.dtype_b][0],
        "Atom": _atom(template, template.tile_n),
    }
    lines = _switches(PROMOTES=template.promotes, IN_PARTS=template.promotes_in_parts)
    if template.has_tma:
        aliases["Schedule"] = f"cutlass::gemm::KernelTmaWarpSpecialized{template.schedule.title()}"
        lines += _switches(
            PINGPONG=template.schedule == "pingpong",
            CLUSTERED=template.cluster != (1, 1),
        )
        widths = {template.tile_n}
        if template.promotes_in_parts:
            aliases["PartAtom"] = _atom(template, template.part_n)
            widths.add(template.part_n)
        if not widths.issubset(_COMMON_WIDTHS):
            lines.append("#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    constants = {
        "tile_m": template.tile_m,
        "tile_n": template.tile_n,
        "tile_k": template.tile_k,
        "tile_rows": template.tile_rows,
        "tile_columns": template.tile_columns,
        "cluster_m": template.cluster[0],
        "cluster_n": template.cluster[1],
        "stages": template.stages,
        "shared_bytes": template.shared_bytes,
        "visitor_shared_bytes": template.visitor_shared_bytes,
        "a_k_major": template.a_k_major,
        "b_k_major": template.b_k_major,
        "paired_a": template.paired and template.swap,
        "paired_b": template.paired and not template.swap,
        "nested_batch": template.nested_batch,
    }
    return [
        *lines,
        *_includes("gemm_prelude", *preludes),
        "",
        *_namespace(aliases, constants),
        "",
        *_includes(*_headers(template)),
    ]


def _joined(*lines: str) -> str:
    return self_contained("\n".join(lines) + "\n")


def gemm_source(template: GemmTemplate, visitor_source: str) -> str:
    """The whole kernel in one piece. It needs only the headers of CUDA and CUTLASS."""
    return _joined(
        '#include "sockets.cuh"',
        visitor_source,
        *_socket_constants(template),
        *_instantiation(template, "gemm_standalone"),
    )


def socketed_source(template: GemmTemplate) -> str:
    """The GEMM, with marked sockets in place of a visitor."""
    return _joined(
        *_socket_constants(template), '#include "socket_markers.cuh"', *_instantiation(template)
    )


def plugged_source(template: GemmTemplate, visitor_source: str) -> str:
    """The visitor, as one kernel for each socket."""
    return _joined(
        '#include "sockets.cuh"',
        visitor_source,
        *_socket_constants(template),
        '#include "socket_plugs.cuh"',
    )
