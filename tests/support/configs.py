"""The tile configs that tests share: each new one costs CI a whole CUTLASS compile.

With K-major bf16 operands, the first three and AMPERE are also what an untuned call chooses.
"""

from cutlass_fuse.gemm.config import TileConfig

COOPERATIVE = TileConfig(128, 256, "cooperative", cluster=(2, 1))
PINGPONG = TileConfig(128, 128, "pingpong")
SWAPPED = TileConfig(128, 16, "cooperative", swap=True)
SWAPPED_PAIRS = TileConfig(256, 16, "cooperative", swap=True)

# The first two share an instantiation, and the third shares PINGPONG's.
SERIAL_SPLIT = TileConfig(128, 128, "cooperative", split_k=3)
STREAM_K = TileConfig(128, 128, "cooperative", split="stream")
PARALLEL_SPLIT = TileConfig(128, 128, "pingpong", split_k=3, split="parallel")

AMPERE = TileConfig(128, 128, "multistage")
