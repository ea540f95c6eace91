"""Tuned configs on disk.

Each winner is one small JSON file, named by its key and put in place by a rename. So a look-up
reads one file, processes need no lock, and two stores merge by copying one folder over the other.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cutlass_fuse.compiler import cache
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.legality import refusal
from cutlass_fuse.gemm.problem import GemmCoord, GemmUniversalMode, Product
from cutlass_fuse.gemm.target import Target

VERSION = 1
_FORMAT = "cutlass-fuse profile"
_SHIPPED = Path(__file__).parents[1] / "profiles" / "tuned"


@dataclass(frozen=True)
class Key:
    """What a winner is good for. `size.m` is the top of a bucket; `split_k` is a forced count."""

    gpu: str
    fingerprint: str
    mode: GemmUniversalMode
    size: GemmCoord
    batch: int
    split_k: int | None = None

    @property
    def fields(self) -> dict[str, str | int | None]:
        return {
            "gpu": self.gpu,
            "fingerprint": self.fingerprint,
            "mode": self.mode.name,
            **self.size._asdict(),
            "batch": self.batch,
            "split_k": self.split_k,
        }

    @property
    def path(self) -> Path:
        """Relative to a store."""
        digest = hashlib.sha256(json.dumps(self.fields).encode()).hexdigest()[:16]
        folder = re.sub(r"[^a-z0-9]+", "-", self.gpu.lower()).strip("-") or "gpu"
        return Path(folder, "{}x{}x{}-{}.json".format(*self.size, digest))


def m_bucket(m: int) -> int:
    """The largest M that shares a winner with `m`: the next power of two."""
    return 1 << (max(m, 1) - 1).bit_length()


def key_for(
    gpu: str,
    fingerprint: str,
    product: Product,
    mode: GemmUniversalMode | None = None,
    split_k: int | None = None,
) -> Key:
    """`mode` and `split_k` are what the user forced: they narrow the race, so they are keyed."""
    if mode is None:
        unbatched = GemmUniversalMode.Array if product.in_array else GemmUniversalMode.Gemm
        mode = GemmUniversalMode.Batched if product.batch > 1 else unbatched
    # The items of an Array share one launch only while they share a config, whatever their M.
    size = product.size._replace(m=0 if product.in_array else m_bucket(product.size.m))
    return Key(gpu, fingerprint, mode, size, product.batch, split_k)


def directory() -> Path:
    """Where winners are written."""
    return Path(os.environ.get("CUTFUSE_PROFILE_DIR") or cache.directory() / "profiles")


def load(key: Key) -> TileConfig | None:
    """The user's own winner, or else one that ships with the library."""
    for root in (directory(), _SHIPPED):
        path = root / key.path
        try:
            entry = json.loads(path.read_bytes())
            if (entry["format"], entry["version"]) != (_FORMAT, VERSION):
                raise ValueError("another release wrote it")
            return TileConfig.parse(str(entry["config"]))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, KeyError, TypeError, FusionError) as error:
            warnings.warn(f"ignoring the tuned config in {path}: {error!r}", stacklevel=2)
    return None


def save(key: Key, config: TileConfig, microseconds: float) -> Path:
    """Stores a winner. `microseconds` is its measured time, which only people read."""
    entry = {"format": _FORMAT, "version": VERSION, **key.fields, "config": str(config)}
    path = directory() / key.path
    text = json.dumps({**entry, "measured_us": round(microseconds, 3)}, indent=2)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text + "\n")
    except OSError as error:  # The caller still has the result, and perhaps hours of others.
        warnings.warn(f"later calls will not use {config}: {error}", stacklevel=2)
    return path


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, whole, even if this process is killed."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def lookup(
    gpu: str, target: Target, mode: GemmUniversalMode | None = None, split_k: int | None = None
) -> Callable[[str, Product], TileConfig | None]:
    """The planner's `Options.tuned` for the GPU of this name."""

    def tuned(fingerprint: str, product: Product) -> TileConfig | None:
        config = load(key_for(gpu, fingerprint, product, mode, split_k))
        return None if config is None or refusal(config, product, target) else config

    return tuned
