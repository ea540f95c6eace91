"""Write `gelu(x @ w.T + b)` in Python; run one fused CUTLASS kernel.

Names load on first use, so importing this package costs nothing, and never imports torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:
    from cutlass_fuse.dtypes import DType as DType
    from cutlass_fuse.errors import CompileError as CompileError
    from cutlass_fuse.errors import FusionError as FusionError
    from cutlass_fuse.function import FusedFunction as FusedFunction
    from cutlass_fuse.function import fuse as fuse
    from cutlass_fuse.gemm.config import TileConfig as TileConfig
    from cutlass_fuse.gemm.problem import GemmCoord as GemmCoord
    from cutlass_fuse.gemm.problem import GemmUniversalMode as GemmUniversalMode
    from cutlass_fuse.planner import Plan as Plan
    from cutlass_fuse.runtime import DriverError as DriverError
    from cutlass_fuse.runtime import emulate as emulate
    from cutlass_fuse.specs import TensorSpec as TensorSpec

_HOMES = {
    "CompileError": "errors",
    "DType": "dtypes",
    "DriverError": "runtime",
    "FusedFunction": "function",
    "FusionError": "errors",
    "GemmCoord": "gemm.problem",
    "GemmUniversalMode": "gemm.problem",
    "Plan": "planner",
    "TensorSpec": "specs",
    "TileConfig": "gemm.config",
    "emulate": "runtime",
    "fuse": "function",
}
_OPS = "frontend.functional"
_PACKAGES = ("ir", "nn", "runtime")


def _load(name: str) -> object:
    if name in _PACKAGES:
        return _import_module(f"{__name__}.{name}")
    if name == "__version__":
        return _import_module("importlib.metadata").version("cutlass-fuse")
    if name == "__all__":
        return [*_HOMES, *_import_module(f"{__name__}.{_OPS}").__all__]
    # `from cutlass_fuse import compiler` asks here first, and must not pull in the frontend.
    is_module = _import_module("importlib.util").find_spec(f"{__name__}.{name}") is not None
    if not is_module and not name.startswith("_"):
        home = _import_module(f"{__name__}.{_HOMES.get(name, _OPS)}")
        if name in _HOMES or name in home.__all__:
            return getattr(home, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __getattr__(name: str) -> _Any:
    value = globals()[name] = _load(name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_PACKAGES, *__getattr__("__all__")})
