"""The tunable choices of one GEMM launch."""

import re
from dataclasses import dataclass
from typing import Literal, cast, get_args

from cutlass_fuse.errors import FusionError

Schedule = Literal["cooperative", "pingpong", "multistage"]
Split = Literal["serial", "stream", "parallel"]
Raster = Literal["auto", "m", "n"]

_TEXT = re.compile(
    r"(?P<m>\d{1,4})x(?P<n>\d{1,4})-(?P<schedule>[a-z]+)"
    r"(?:-c(?P<cluster_m>\d)x(?P<cluster_n>\d))?"
    r"(?:-s(?P<stages>\d{1,2}))?"
    r"(?:-r(?P<swizzle>\d)(?P<raster>[mn])?)?"
    r"(?P<swap>-swap)?"
    r"(?:-(?P<split>serial|stream|parallel)(?P<split_k>\d{1,5})?)?"
)


@dataclass(frozen=True, slots=True)
class TileConfig:
    """How a product is cut into tiles. `str` gives a short form, which `parse` reads back.

    `m` and `n` are the tile as the tensor cores see it. With `swap`, the product's B is their A
    operand, so `m` runs along the product's N and `n` along its M: narrow tiles for few rows.

    K is cut into `split_k` slices that are summed in order inside the kernel ("serial") or by a
    second kernel ("parallel"); "stream" instead deals K tiles evenly to the SMs.
    """

    m: int
    n: int
    schedule: Schedule = "cooperative"
    cluster: tuple[int, int] = (1, 1)
    stages: int | None = None  # None: as many as leave the epilogue its usual room
    swizzle: int = 8  # at most this many rows of clusters are walked together, to share L2
    raster: Raster = "auto"  # the tile axis of that walk; dense Hopper launches only
    swap: bool = False
    split_k: int = 1
    split: Split = "serial"

    def __post_init__(self) -> None:
        for name, choices in (
            ("schedule", get_args(Schedule)),
            ("cluster", ((1, 1), (2, 1), (1, 2), (2, 2))),
            ("swizzle", (1, 2, 4, 8)),
            ("raster", get_args(Raster)),
            ("split", get_args(Split)),
        ):
            if getattr(self, name) not in choices:
                listed = ", ".join(map(repr, choices))
                raise FusionError(f"{name} must be one of {listed}, not {getattr(self, name)!r}")
        for name in ("m", "n", "split_k", *(() if self.stages is None else ("stages",))):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise FusionError(f"{name} must be a positive integer, not {value!r}")
        if self.split == "stream" and self.split_k != 1:
            raise FusionError("stream-K chooses its own slices", hint="leave split_k at 1")

    @property
    def reduces_in_kernel(self) -> bool:
        """Whether CTAs hand partial sums to each other, which takes the stream-K scheduler."""
        return self.split == "stream" or (self.split == "serial" and self.split_k > 1)

    def __str__(self) -> str:
        parts = [f"{self.m}x{self.n}", self.schedule]
        if self.cluster != (1, 1):
            parts.append("c{}x{}".format(*self.cluster))
        if self.stages is not None:
            parts.append(f"s{self.stages}")
        if (self.swizzle, self.raster) != (8, "auto"):
            parts.append(f"r{self.swizzle}{self.raster.removeprefix('auto')}")
        if self.swap:
            parts.append("swap")
        if self.split == "stream":
            parts.append("stream")
        elif (self.split, self.split_k) != ("serial", 1):
            parts.append(f"{self.split}{self.split_k}")
        return "-".join(parts)

    @classmethod
    def parse(cls, text: str) -> "TileConfig":
        """The config that prints as `text`."""
        found = _TEXT.fullmatch(text.strip().lower())
        if found is None:
            raise FusionError(
                f"{text!r} is not a tile config",
                hint="they look like 128x256-cooperative-c2x1 or 128x16-cooperative-swap-serial4",
            )
        return cls(
            int(found["m"]),
            int(found["n"]),
            cast(Schedule, found["schedule"]),
            (int(found["cluster_m"] or 1), int(found["cluster_n"] or 1)),
            int(found["stages"]) if found["stages"] else None,
            int(found["swizzle"] or 8),
            cast(Raster, found["raster"] or "auto"),
            found["swap"] is not None,
            int(found["split_k"] or 1),
            cast(Split, found["split"] or "serial"),
        )
