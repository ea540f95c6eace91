"""What the caller may decide in place of the planner."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.problem import GemmUniversalMode, Product


@dataclass(frozen=True)
class Options:
    """They hold for every product of the program.

    `tuned(fingerprint, product)` gives a stored winner, which is used unless `config` pins one.
    """

    mode: GemmUniversalMode | None = None
    split_k: int | None = None
    config: TileConfig | None = None
    tuned: Callable[[str, Product], TileConfig | None] | None = None

    def __post_init__(self) -> None:
        if self.mode is not None and not isinstance(self.mode, GemmUniversalMode):
            raise FusionError(f"mode must be a cf.GemmUniversalMode, not {self.mode!r}")
        if self.mode is GemmUniversalMode.Invalid:
            raise FusionError(
                "GemmUniversalMode.Invalid cannot be run", hint="leave mode out to have it chosen"
            )
        if self.split_k is not None and (type(self.split_k) is not int or self.split_k < 1):
            raise FusionError(f"split_k must be a positive integer, not {self.split_k!r}")
