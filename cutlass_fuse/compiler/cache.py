"""Compiled code on disk, shared between threads and processes.

An entry is written aside and renamed, and starts with its own checksum. Locks are the kernel's
(`flock`), so they end with the process that holds them. A cache that cannot be written only costs
compiles.
"""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

_DIGEST_BYTES = 32


@dataclass(frozen=True, slots=True)
class CacheInfo:
    directory: Path
    gemms: int  # CUTLASS instantiations, each shared by any number of epilogues
    kernels: int
    nbytes: int


def directory() -> Path:
    """`CUTFUSE_CACHE_DIR`, or the user's cache folder. Compiled code is in its `kernels`."""
    if chosen := os.environ.get("CUTFUSE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "cutlass-fuse"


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
        return payload
    with _locked(path):
        if (payload := _read(path)) is None:
            payload = make()
            _write(path, payload)
    return payload


def _files() -> list[Path]:
    """Only what `cached` writes, in case the folder is also someone else's."""
    return list(_folder().glob("[0-9a-f]" * 2 * _DIGEST_BYTES + ".*"))


def info() -> CacheInfo:
    suffixes, nbytes = [], 0
    for path in _files():
        with contextlib.suppress(FileNotFoundError):  # another process's lock or partial file
            nbytes += path.stat().st_size
            suffixes.append(path.suffix)
    return CacheInfo(directory(), suffixes.count(".gemm"), suffixes.count(".kernel"), nbytes)


def clear() -> CacheInfo:
    """Delete the compiled code, and say what there was. Tuned profiles stay."""
    before = info()
    for path in _files():
        path.unlink(missing_ok=True)
    return before
