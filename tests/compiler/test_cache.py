"""The disk cache under races, kills, damage, and disks that take nothing."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cutlass_fuse.compiler import build, build_kernel, cache, toolchain
from cutlass_fuse.errors import CompileError, FusionError

KERNEL = 'extern "C" __global__ void fill(int* out) { out[threadIdx.x] = 7; }'

# Each making leaves a mark, says that it has begun, and goes on until stdin closes.
WORKER = """
import sys
from cutlass_fuse.compiler import cache

def make():
    with open(cache.directory() / "made", "a") as marks:
        marks.write("x")
    print("making", flush=True)
    sys.stdin.read()
    return b"payload" * 1000

print("asking", flush=True)
sys.exit(cache.cached("kernel", "key", make) != b"payload" * 1000)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTFUSE_CACHE_DIR", str(tmp_path))
    return tmp_path


def worker():
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", WORKER], stdin=pipe, stdout=pipe, text=True)


def suffixes(folder):
    return sorted(path.suffix for path in (folder / "kernels").iterdir())


def test_eight_processes_make_an_entry_once(folder):
    workers = [worker() for _ in range(8)]
    assert [each.stdout.readline() for each in workers] == ["asking\n"] * 8
    for each in workers:
        each.stdin.close()
    assert [each.wait(60) for each in workers] == [0] * 8
    assert (folder / "made").read_text() == "x"
    assert suffixes(folder) == [".kernel"]


def test_a_waiter_takes_over_from_a_killed_compile(folder):
    first = worker()
    assert [first.stdout.readline(), first.stdout.readline()] == ["asking\n", "making\n"]
    second = worker()
    second.stdout.readline()
    first.kill()
    first.wait()
    second.communicate(timeout=60)
    assert second.returncode == 0
    assert (folder / "made").read_text() == "xx"
    assert suffixes(folder) == [".kernel"]


def test_threads_wait_for_the_same_entry_and_not_for_others():
    both_making = threading.Barrier(2, timeout=30)
    made = []

    def ask(key):
        def make():
            made.append(key)
            both_making.wait()
            return key.encode()

        return cache.cached("kernel", key, make)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, "ababab")) == [b"a", b"b"] * 3
    assert sorted(made) == ["a", "b"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_made_again(folder, damage):
    cache.cached("kernel", "key", lambda: b"first")
    (entry,) = (folder / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("kernel", "key", lambda: b"second") == b"second"
    assert cache.cached("kernel", "key", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_created_only_costs_compiles(folder):
    (folder / "kernels").write_text("a file, which stops root too")
    assert build_kernel(KERNEL, "sm_80").entry == "fill"


def test_a_full_disk_keeps_nothing(folder, monkeypatch):
    write = Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert cache.cached("kernel", "key", lambda: b"payload") == b"payload"
    assert suffixes(folder) == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("undeclared();", r'(?s)NVRTC refused.*"undeclared" is undefined'),
        ('asm volatile("frobnicate;");', r"(?s)ptxas stopped.*frobnicate"),
    ],
)
def test_a_failed_compile_shows_the_message_and_keeps_nothing(folder, body, message):
    with pytest.raises(CompileError, match=message):
        build_kernel(f'extern "C" __global__ void broken() {{ {body} }}', "sm_90a")
    assert suffixes(folder) == []


def test_a_hit_loads_no_compiler():
    built = build_kernel(KERNEL, "sm_80")
    script = f"""
import sys
from cutlass_fuse.compiler import build_kernel
binary = build_kernel({KERNEL!r}, "sm_80")
assert not [name for name in sys.modules if name.startswith("cuda.")]
print(binary.cubin.hex(), binary.resources)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout == f"{built.cubin.hex()} {built.resources}\n", printed.stderr


def test_source_architecture_and_toolchain_are_all_in_the_key(monkeypatch):
    build_kernel(KERNEL, "sm_80")
    build_kernel(KERNEL, "sm_86")
    build_kernel(KERNEL.replace("7", "8"), "sm_80")
    build._kernel.cache_clear()
    build_kernel(KERNEL, "sm_80")
    assert cache.info().kernels == 3
    build._kernel.cache_clear()
    newer = toolchain.versions() | {"ptxas": "99"}
    monkeypatch.setattr(toolchain, "versions", lambda: newer)
    build_kernel(KERNEL, "sm_80")
    assert cache.info().kernels == 4


def test_clear_deletes_only_compiled_code(folder):
    assert cache.clear().nbytes == 0
    cache.cached("gemm", "key", lambda: b"x" * 100)
    kept = [folder / "kernels" / "notes.kernel", folder / "profiles.json"]
    for path in kept:
        path.write_text("the user's")
    assert cache.clear() == cache.CacheInfo(folder, gemms=1, kernels=0, nbytes=132)
    assert cache.info().nbytes == 0
    assert all(path.exists() for path in kept)


def is_kept(key):
    """Asking leaves no trace, since a failed making keeps nothing."""
    try:
        return bool(cache.cached("kernel", key, lambda: 1 / 0))
    except ZeroDivisionError:
        return False


def test_past_the_limit_what_was_used_longest_ago_goes(folder, monkeypatch):
    monkeypatch.setenv("CUTFUSE_CACHE_MB", "0.35")
    (folder / "profiles").mkdir()
    (folder / "kernels").mkdir()
    others = [folder / "profiles" / "tuned.json", folder / "kernels" / "notes.kernel"]
    for path in others:
        path.write_bytes(bytes(10**6))
        os.utime(path, (0, 0))
    for key in "abacad":
        for path in (folder / "kernels").iterdir():  # The clock's own steps are too coarse.
            os.utime(path, (0, max(0, path.stat().st_mtime - 1)))
        cache.cached("kernel", key, lambda: bytes(10**5))
        assert cache.info().nbytes <= 350_000
    assert [is_kept(key) for key in "abcd"] == [True, False, True, True]
    assert all(path.stat().st_size == 10**6 for path in others)


CHURN = """
import random, sys
from cutlass_fuse.compiler import cache

choose = random.Random(sys.argv[1]).randrange
for key in (str(choose(40)) for _ in range(400)):
    assert cache.cached("kernel", key, lambda: key.encode() * 9000) == key.encode() * 9000
"""


def test_processes_that_evict_each_others_entries_get_whole_ones(folder, monkeypatch):
    monkeypatch.setenv("CUTFUSE_CACHE_MB", "0.1")
    workers = [subprocess.Popen([sys.executable, "-c", CHURN, str(seed)]) for seed in range(4)]
    assert [each.wait(120) for each in workers] == [0] * 4
    assert 0 < cache.info().nbytes <= 100_000
    assert set(suffixes(folder)) == {".kernel"}


def test_a_limit_of_nothing_still_compiles(folder, monkeypatch):
    monkeypatch.setenv("CUTFUSE_CACHE_MB", "0")
    assert build_kernel(KERNEL, "sm_80").entry == "fill"
    assert suffixes(folder) == []


@pytest.mark.parametrize("text", ["2GB", "-1", "nan"])
def test_a_limit_that_is_no_number_is_refused(monkeypatch, text):
    monkeypatch.setenv("CUTFUSE_CACHE_MB", text)
    with pytest.raises(FusionError, match="CUTFUSE_CACHE_MB"):
        build_kernel(KERNEL, "sm_80")


HOMELESS = """
import pwd
pwd.getpwuid = {}.__getitem__
import numpy as np
import cutlass_fuse as cf
from cutlass_fuse.compiler import cache

cache.cached = lambda kind, key, make: make()  # Root could write to this folder, and must not.
with cf.emulate("sm_90a"):
    print(cf.fuse(lambda x: x + 1)(np.ones(1, np.float32)), cache.directory())
"""


def test_a_user_with_no_home_and_no_name(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "CUTFUSE_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    printed = subprocess.run([sys.executable, "-c", HOMELESS], capture_output=True, text=True)
    assert printed.stdout == "[2.] /.cache/cutlass-fuse\n", printed.stderr
