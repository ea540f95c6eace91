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
        modes = [mode for mode in GemmUniversalMode if mode is not GemmUniversalMode.Invalid]
        if self.mode not in (None, *modes):
            names = ", ".join(mode.name for mode in modes)
            raise FusionError(
                f"cannot run in mode {self.mode}", f"use cf.GemmUniversalMode's {names}"
            )
        if self.split_k is not None and (type(self.split_k) is not int or self.split_k < 1):
            raise FusionError(f"split_k must be a positive integer, not {self.split_k!r}")
