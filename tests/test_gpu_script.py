"""`scripts/gpu`, rehearsed on the stand-in driver. Whatever goes wrong, it names the culprit and
keeps all else."""

import json
import subprocess
import sys
import tarfile

import pytest

from gpu_stages import ROOT, stage
from gpu_stages.stage import Settings, Stage
from gpu_stages.stages import STAGES
from gpu_stages.suites import time_workloads
from gpu_stages.tests import report, run_tests
from support.configs import COOPERATIVE, PINGPONG, SWAPPED

pytestmark = pytest.mark.emulated

STUBBORN = """
import signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("begun")
time.sleep(600)
"""


def rehearsal(folder, *plants):
    return Stage("trial", Settings(folder, patience=3, suites=[], stand_in=True, plants=plants))


def archived(folder):
    (path,) = folder.iterdir()
    with tarfile.open(path) as archive:
        return {each.name: archive.extractfile(each).read().decode() for each in archive}


def test_a_command_that_hangs_is_ended_and_its_output_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "_SAVE_SECONDS", 0.1)
    monkeypatch.setattr(stage, "_GRACE_SECONDS", 0.1)
    with rehearsal(tmp_path) as trial:
        assert trial.run("stubborn", [sys.executable, "-c", STUBBORN], silence=1) is None
        assert archived(tmp_path)["trial/stubborn.log"] == "begun\n"
        assert trial.run("next", [sys.executable, "-c", "exit(3)"]) == 3


def test_an_earlier_archive_is_kept(tmp_path):
    for _ in range(2):
        with rehearsal(tmp_path):
            pass
    assert len(list(tmp_path.iterdir())) == 2


def test_tests_go_on_after_a_fault_a_hang_and_a_wrong_second_tile(tmp_path):
    plants = f"fault={COOPERATIVE}", f"hang={SWAPPED}", f"wrong-tile={PINGPONG}"
    with rehearsal(tmp_path, *plants) as trial:
        chosen = "few_sms or (one_tile and pingpong)"
        records = run_tests(trial, "first", ["tests/gemm/test_first_run.py", "-k", chosen])
        report(trial, "Tests:", records)
    summary = archived(tmp_path)["trial/summary.txt"]
    assert "3 failed" in summary and "2 passed" in summary and len(trial.problems) == 3
    assert f"running {COOPERATIVE}: cuStreamQuery failed with CUDA_ERROR_ILLEGAL_ADDRESS" in summary
    assert f"running {SWAPPED}: a kernel has not finished" in summary
    assert f"{PINGPONG} is wrong in" in summary


def test_a_workload_that_loses_the_gpu_runs_again_without_the_culprit(tmp_path):
    rows = [
        {"name": name, "epilogue": "matmul", "m": "264", "n": "136", "k": "64"} for name in "ab"
    ]
    options = [f"--config={PINGPONG}", f"--config={COOPERATIVE}", "--rivals=cublas"]
    with rehearsal(tmp_path, f"hang={PINGPONG}") as trial:
        time_workloads(trial, rows, options, "")
    assert [f"running {PINGPONG}" in problem for problem in trial.problems] == [True, True]
    run = json.loads(archived(tmp_path)["trial/profiles/measured/stand-in-sm-90a.json"])
    assert [each["configs"] for each in run["results"]] == [[str(COOPERATIVE)]] * 2
    assert not run["interrupted"] and all(each["rivals"][0]["timing"] for each in run["results"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", STAGES)
def test_each_stage_from_start_to_end(tmp_path, monkeypatch, name):
    monkeypatch.setenv("PATIENCE", "10")
    subprocess.run([ROOT / "scripts/gpu", name, "--stand-in", "--out", tmp_path], check=True)
    assert "all is well" in archived(tmp_path)[f"{name}/summary.txt"]
