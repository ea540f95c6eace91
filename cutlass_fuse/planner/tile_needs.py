"""What an epilogue asks of the tile that it runs in."""

from dataclasses import dataclass

from cutlass_fuse.gemm.config import TileConfig


@dataclass(frozen=True)
class TileNeeds:
    """Columns count pairs, where the product has two `halves`."""

    halves: int
    adjacent_pairs: bool  # the halves are neighbours in an ordinary tile
    fold_columns: int  # a tile holds whole runs of this many columns; 0 if nothing is folded
    starts: tuple[int, ...]  # of the sections

    @property
    def is_demanding(self) -> bool:
        return self.adjacent_pairs or self.fold_columns > 0

    def width(self, config: TileConfig) -> int:
        """The tile along the MMA's columns."""
        return config.n if config.swap else config.n // self.halves

    def allows(self, config: TileConfig) -> bool:
        if not self.is_demanding:
            return True
        return not config.swap and config.n % (self.halves * (self.fold_columns or 8)) == 0

    def suits(self, config: TileConfig) -> bool:
        """Whether no tile straddles two sections either, which would keep them from using TMA."""
        return self.allows(config) and (
            config.swap or not any(start % self.width(config) for start in self.starts)
        )
