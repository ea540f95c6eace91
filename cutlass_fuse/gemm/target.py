"""The GPU that a plan is made for."""

import re
from dataclasses import dataclass, replace

from cutlass_fuse.errors import FusionError


@dataclass(frozen=True, slots=True)
class Target:
    """What planning needs to know of a GPU. The rates feed estimates only."""

    arch: str
    sm_count: int
    shared_bytes: int  # the most that one CTA can opt in to
    l2_bytes: int
    flops: float  # dense 16-bit tensor-core FLOP/s, of the whole GPU, on the path used here
    bandwidth: float  # DRAM bytes/s
    clock: float  # Hz
    # (cluster size, how many such clusters run at once), from `cuOccupancyMaxActiveClusters`.
    max_clusters: tuple[tuple[int, int], ...] = ()

    @property
    def capability(self) -> int:
        """90 for sm_90a."""
        return int(self.arch[3:].rstrip("a"))

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"

    def with_sms(self, count: int) -> "Target":
        """So many of its SMs. With few, even a small problem gives each several tiles."""
        share = count / self.sm_count
        return replace(
            self,
            sm_count=count,
            flops=self.flops * share,
            bandwidth=self.bandwidth * share,
            max_clusters=((2, count // 2), (4, count // 4)),
        )

    def resident_clusters(self, size: int) -> int:
        """How many clusters of `size` CTAs run at once, at one CTA to an SM."""
        for known_size, count in self.max_clusters:
            if known_size == size:
                return count
        # A cluster stays within one GPC, and Hopper's have at most 18 SMs.
        whole, rest = divmod(self.sm_count, 18)
        return whole * (18 // size) + rest // size


_KIB, _MIB = 2**10, 2**20

# One well-known GPU stands for each architecture until the runtime has asked the real one.
_TARGETS = {
    target.capability: target
    for target in (
        Target("sm_80", 108, 163 * _KIB, 40 * _MIB, 290e12, 1.8e12, 1.41e9),  # A100
        Target("sm_86", 84, 99 * _KIB, 6 * _MIB, 140e12, 0.65e12, 1.74e9),  # A40
        Target("sm_87", 16, 163 * _KIB, 4 * _MIB, 40e12, 0.18e12, 1.3e9),  # Jetson AGX Orin
        Target("sm_89", 142, 99 * _KIB, 96 * _MIB, 330e12, 0.8e12, 2.5e9),  # L40S
        Target("sm_90a", 132, 227 * _KIB, 50 * _MIB, 790e12, 3.0e12, 1.7e9),  # H100 SXM
        Target("sm_100", 148, 227 * _KIB, 126 * _MIB, 550e12, 7.0e12, 1.9e9),  # B200
        Target("sm_103", 148, 227 * _KIB, 126 * _MIB, 550e12, 7.0e12, 1.9e9),  # B300
        Target("sm_110", 20, 227 * _KIB, 32 * _MIB, 60e12, 0.25e12, 1.5e9),  # Jetson Thor
        Target("sm_120", 170, 99 * _KIB, 96 * _MIB, 210e12, 1.6e12, 2.4e9),  # RTX 5090
        Target("sm_121", 48, 99 * _KIB, 24 * _MIB, 100e12, 0.25e12, 2.4e9),  # GB10
    )
}


def target_for(arch: str) -> Target:
    """The usual GPU of an architecture such as `"sm_90a"` (or `"sm_90"`) or `"sm_80"`."""
    found = re.fullmatch(r"sm_?(\d{2,3})[af]?", str(arch).strip().lower())
    capability = int(found[1]) if found else None
    if capability in _TARGETS:
        return _TARGETS[capability]
    hint = "the architectures are " + ", ".join(target.arch for target in _TARGETS.values())
    if capability is not None and capability < 80:
        raise FusionError(f"{arch} is too old: the kernels need Ampere (sm_80) or newer", hint)
    raise FusionError(f"unknown GPU architecture {arch!r}", hint)
