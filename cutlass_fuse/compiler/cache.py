"""Compiled code on disk, shared between threads and processes.

An entry is written aside and renamed, and starts with its own checksum. Locks are the kernel's
(`flock`), so they end with the process that holds them. A cache that cannot be written only costs
compiles.

Past its size limit the cache drops the entries that were used longest ago. That takes no lock: a
reader either has the file open already, or misses and compiles it again.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cutlass_fuse.errors import FusionError

DEFAULT_MEGABYTES = 1000
_DIGEST_BYTES = 32
_OWN_NAME = re.compile(rf"[0-9a-f]{{{2 * _DIGEST_BYTES}}}\.\w+")


@dataclass(frozen=True, slots=True)
class CacheInfo:
    directory: Path
    gemms: int  # CUTLASS instantiations, each shared by any number of epilogues
    kernels: int
    nbytes: int


def directory() -> Path:
    """`CUTFUSE_CACHE_DIR`, or the user's cache folder. Compiled code is in its `kernels`."""
    chosen = os.environ.get("CUTFUSE_CACHE_DIR")
    path = os.path.expanduser(chosen or os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if path.startswith("~/"):  # A user with no home has the root for one, as in Docker.
        path = path[1:]
    return Path(path) if chosen else Path(path, "cutlass-fuse")


def limit() -> int:
    """The most bytes of compiled code to keep."""
    text = os.environ.get("CUTFUSE_CACHE_MB") or str(DEFAULT_MEGABYTES)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return round(float(text) * 1e6)
    raise FusionError(
        f"CUTFUSE_CACHE_MB is {text!r}", hint="give a number of megabytes, such as 500"
    )


def _folder() -> Path:
    return directory() / "kernels"


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == stored[:_DIGEST_BYTES] else None


def _write(path: Path, payload: bytes) -> None:
    # Under the lock there is one writer, which also replaces what a killed one left.
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(hashlib.sha256(payload).digest() + payload)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = path.with_suffix(".lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX)
            # Closing would not do: a process forked meanwhile shares the lock.
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, made by one caller while any others wait. `kind` is its file suffix."""
    path = _folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.{kind}"
    if (payload := _read(path)) is not None:
        with contextlib.suppress(OSError):
            os.utime(path)
        return payload
    most_bytes = limit()
    with _locked(path):
        if (payload := _read(path)) is None:
            payload = make()
            _write(path, payload)
    _evict(most_bytes)
    return payload


def _files() -> list[tuple[str, os.stat_result]]:
    """Only what `cached` writes, in case the folder is also someone else's."""
    found = []
    with contextlib.suppress(OSError), os.scandir(_folder()) as entries:
        for entry in entries:
            if _OWN_NAME.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                    found.append((entry.path, entry.stat()))
    return found


def _evict(most_bytes: int) -> None:
    # Locks are empty, and stay. What a killed writer left goes when it has grown old.
    files = [(status.st_mtime_ns, path, status.st_size) for path, status in _files()]
    excess = sum(size for _, _, size in files) - most_bytes
    for _, path, size in sorted(files):
        if excess <= 0:
            break
        if size:
            excess -= size
            with contextlib.suppress(OSError):
                os.unlink(path)


def info() -> CacheInfo:
    files = _files()
    gemms, kernels = (sum(path.endswith(end) for path, _ in files) for end in (".gemm", ".kernel"))
    return CacheInfo(directory(), gemms, kernels, sum(status.st_size for _, status in files))


def clear() -> CacheInfo:
    """Delete the compiled code, and say what there was. Tuned profiles stay."""
    before = info()
    for path, _ in _files():
        Path(path).unlink(missing_ok=True)
    return before
