import json
import multiprocessing
import shutil
from dataclasses import replace

import pytest

import cutlass_fuse as cf
from cutlass_fuse.compiler import cache
from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.tuning import store
from support.configs import AMPERE, COOPERATIVE, PINGPONG

KEY = store.Key("NVIDIA H100", "abc", cf.GemmUniversalMode.Gemm, cf.GemmCoord(512, 136, 64), 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CUTFUSE_PROFILE_DIR", raising=False)


def product(m):
    specs = cf.TensorSpec((m, 64), "bf16"), cf.TensorSpec((136, 64), "bf16")
    return cf.fuse(lambda x, w: x @ w.T).plan(*specs, arch="sm_90a").gemms[0].product


def test_a_winner_is_found_only_under_its_key():
    def found(m=300, gpu=KEY.gpu, fingerprint="abc", **forced):
        return store.lookup(gpu, target_for("sm_90a"), **forced)(fingerprint, product(m))

    store.save(KEY, COOPERATIVE, 10.0)
    assert found(257) == found(512) == COOPERATIVE
    parallel = cf.GemmUniversalMode.GemmSplitKParallel
    others = found(256), found(513), found(gpu="NVIDIA-H100"), found(fingerprint="abd")
    assert {*others, found(split_k=2), found(mode=parallel)} == {None}
    store.save(KEY, AMPERE, 10.0)
    assert found() is None, "a config that cannot run is passed over"


def test_the_first_format_is_still_found():
    path = store.directory() / "nvidia-h100" / "512x136x64-0368751ce33d4bcf.json"
    path.parent.mkdir(parents=True)
    entry = {"format": "cutlass-fuse profile", "version": 1, "config": "128x128-pingpong"}
    path.write_text(json.dumps(entry))
    assert store.load(KEY) == PINGPONG


@pytest.mark.parametrize("text", ["", "[]", '{"format": "cutlass-fuse profile", "version": 2}'])
def test_an_unreadable_entry_is_ignored_aloud(text):
    store.save(KEY, PINGPONG, 1.0).write_text(text)
    with pytest.warns(UserWarning, match="ignoring the tuned config"):
        assert store.load(KEY) is None


def test_a_store_that_cannot_be_written_says_so():
    store.directory().touch()
    with pytest.warns(UserWarning, match="later calls will not use"):
        store.save(KEY, PINGPONG, 1.0)
    assert store.load(KEY) is None


def test_stores_merge_by_copying_and_outlive_the_cache(tmp_path, monkeypatch):
    other = replace(KEY, batch=2)
    store.save(KEY, PINGPONG, 1.0)
    with monkeypatch.context() as patch:
        patch.setenv("CUTFUSE_PROFILE_DIR", str(tmp_path / "other"))
        store.save(other, COOPERATIVE, 1.0)
    shutil.copytree(tmp_path / "other", store.directory(), dirs_exist_ok=True)
    cache.clear()
    assert (store.load(KEY), store.load(other)) == (PINGPONG, COOPERATIVE)


def save_and_load(number):
    for _ in range(50):
        store.save(KEY, (PINGPONG, COOPERATIVE)[number % 2], 1.0)
        assert store.load(KEY) in (PINGPONG, COOPERATIVE)
    store.save(replace(KEY, batch=2 + number), PINGPONG, 1.0)


def test_processes_lose_nothing_and_see_nothing_half_written():
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=save_and_load, args=(number,)) for number in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert len(list((store.directory() / KEY.path.parent).iterdir())) == 9
