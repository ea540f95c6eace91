import csv
import os
import re
import socket
import subprocess
import sys

import pytest

from cutlass_fuse.cli import rivals
from cutlass_fuse.cli.profiler import Profiler
from cutlass_fuse.cli.records import load_run
from cutlass_fuse.cli.shrinking import shrink
from cutlass_fuse.cli.workloads import load_suite, make_workload
from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.planner import kernels
from cutlass_fuse.runtime import Executable, driver
from support.configs import COOPERATIVE, PINGPONG
from support.planting import planted
from support.racing import racing_gpu
from support.runs import cutfuse

pytestmark = pytest.mark.emulated

BERT = ["--m", 16384, "--n", 3072, "--k", 768]
SMALL = ["--m", 264, "--n", 136, "--k", 64]
SHARED = ["--config", PINGPONG, "--config", COOPERATIVE]
HOPPER = target_for("sm_90a")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTFUSE_PROFILE_DIR", str(tmp_path / "winners"))


def test_without_a_gpu_it_checks_ranks_and_says_estimated(capsys, tmp_path):
    files = ["-o", "run.json", "-o", "run.csv", "--report", "run.html"]
    outcome = cutfuse(capsys, "profile", "bias_gelu", *BERT, *SHARED, "--no-gpu", *files)
    assert outcome.status == 0
    (result,) = load_run(tmp_path / "run.json").results
    assert [each.status for each in result.candidates] == ["ok", "ok"]
    best = min(result.candidates, key=lambda each: each.estimated_us)
    assert f"chosen: {best.config}" in outcome.out and "in the emulator" in outcome.out
    assert result.flops == 2 * 16384 * 3072 * 768 and result.timing is None
    assert re.findall(r"\d us( estimated)?", outcome.out) == [" estimated"] * 3
    (row,) = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert int(row["instructions"]) == best.figures.instructions > 1000
    assert best.config in (tmp_path / "run.html").read_text()
    assert not (tmp_path / "winners").exists()


def test_a_wrong_kernel_gives_exit_1(capsys, monkeypatch):
    def swap_operands(executable, values, stream, run=Executable.run):
        run(executable, [*values[:2], values[0], *values[3:]], stream)

    monkeypatch.setattr(Executable, "run", swap_operands)
    outcome = cutfuse(capsys, "profile", "bias_gelu", *BERT, "--config", PINGPONG, "--no-gpu")
    assert outcome.status == 1 and "are wrong" in outcome.out and "chosen" not in outcome.out


def test_a_mean_loss_does_not_hide_a_wrong_second_tile(capsys):
    with planted({"wrong-tile": PINGPONG}):
        outcome = cutfuse(capsys, "profile", "cross_entropy", *BERT, *SHARED, "--no-gpu")
    assert outcome.status == 1 and f"chosen: {COOPERATIVE}" in outcome.out
    assert re.search(f"{PINGPONG} .* wrong: output 1: against NumPy", outcome.out)


def test_an_expression_and_a_file_give_the_built_in_kernel(capsys, tmp_path):
    (tmp_path / "layers.py").write_text(
        "import cutlass_fuse as cf\n@cf.fuse\ndef f(x, w, b):\n    return cf.gelu(x @ w.T + b)\n"
    )
    operands = ["w=bf16:136x64", "x=bf16:264x64", "b=bf16:136"]
    found = []
    for words in (
        ["bias_gelu", *SMALL],
        ["gelu(x @ w.T + b)", *operands],
        ["layers.py:f", *operands],
    ):
        assert cutfuse(capsys, "profile", *words, "--exact", "-o", "run.json").status == 0
        (result,) = load_run(tmp_path / "run.json").results
        found.append((result.kernels, result.bytes_moved))
    assert found[0] == found[1] == found[2]


def test_on_a_gpu_it_races_stores_and_shows_rivals(capsys, tmp_path, monkeypatch):
    def contestant(option, workload, tuner, stack, real=rivals.contestant):
        if option != "cublas":
            return real(option, workload, tuner, stack)
        plan = tuner.search.problem.plan(tuner.device.target, config=PINGPONG)
        return tuner.contestant(tuner.scratch.load(plan))

    monkeypatch.setattr(rivals, "contestant", contestant)
    command = ["profile", "bias_gelu", *SMALL, "--rivals", "cublas,quack", "-o"]
    with racing_gpu(tmp_path / "winners") as gpu:
        outcome = cutfuse(capsys, *command, "baseline.json")
        gpu.microseconds[COOPERATIVE] *= 1.05
        assert cutfuse(capsys, *command, "run.json").status == 0
    assert outcome.status == 0 and "estimated" not in outcome.out
    run = load_run(tmp_path / "baseline.json")
    (result,) = run.results
    assert (run.gpu, result.configs) == ("Stand-in sm_90a", [str(COOPERATIVE)])
    assert result.speedup_over(result.rivals[0]) == pytest.approx(100 / 80, rel=0.01)
    assert result.rivals[1].timing is None and result.rivals[1].detail in outcome.out
    assert run.copy_bandwidth == pytest.approx(2e12, rel=0.01)
    assert "1 tuned configs" in cutfuse(capsys, "cache", "info").out
    assert cutfuse(capsys, "compare", "baseline.json", "run.json").status == 1


def test_ctrl_c_keeps_the_finished_workloads(capsys, tmp_path, monkeypatch):
    def profile(profiler, workload, real=Profiler.profile):
        if workload.sizes["m"] == 280:
            raise KeyboardInterrupt
        return real(profiler, workload)

    monkeypatch.setattr(Profiler, "profile", profile)
    sizes = [*SMALL[2:], "--m", "264:288:8"]
    assert cutfuse(capsys, "profile", "bias_gelu", *sizes, "--exact", "-o", "r.json").status == 130
    run = load_run(tmp_path / "r.json")
    assert run.interrupted and len(run.results) == 2


@pytest.mark.parametrize("defect", ["fault", "hang"])
def test_a_lost_gpu_ends_the_run_names_the_config_and_keeps_the_rest(
    capsys, tmp_path, monkeypatch, defect
):
    def profile(profiler, workload, real=Profiler.profile):
        if workload.sizes["m"] == 264:
            return real(profiler, workload)
        saved.append(load_run(tmp_path / "r.json", complete=True))
        with planted({defect: COOPERATIVE}):
            return real(profiler, workload)

    saved = []
    monkeypatch.setattr(Profiler, "profile", profile)
    monkeypatch.setattr(driver, "HANG_SECONDS", 0.05)
    command = ["profile", "matmul", *SMALL[2:], "--rivals", "none", "-o", "r.json"]
    with racing_gpu(tmp_path / "winners") as gpu:
        outcome = cutfuse(capsys, *command, "--m", "264:280:8")
        gpu.cuda.faults.pop()
    assert outcome.status == 1 and f"running {COOPERATIVE}" in outcome.err
    assert "272x136x64" in outcome.err and "1 of 3 finished" in outcome.err
    run = load_run(tmp_path / "r.json", complete=True)
    good, lost = run.results
    assert run.interrupted and saved[0].results == [good] and good.timing and lost.lost_gpu
    assert [each.status for each in lost.candidates] == ["faults", "not tried"]

    with racing_gpu(tmp_path / "winners"):
        assert cutfuse(capsys, *command, "--m", "272", "--exclude", COOPERATIVE).status == 0
        assert load_run(tmp_path / "r.json").results[0].configs == [str(PINGPONG)]
        both = ["--exclude", COOPERATIVE, "--exclude", PINGPONG]
        assert cutfuse(capsys, *command, "--m", "272", *both).refused("excluded")


LAYER = "def layer(x, w, b):\n    y = (x @ w.T + b).tanh()\n    return {}\n"
# 160 values that are all live beside the accumulators.
SPILL = """
  unsigned kept[160];
  #pragma unroll
  for (int i = 0; i < 160; ++i) asm volatile("mov.u32 %0, %%clock;" : "=r"(kept[i]));
  #pragma unroll
  for (int i = 159; i >= 0; --i) asm volatile("st.volatile.shared.u32 [%0], %1;" :: "r"(shared), "r"(kept[i]));
"""  # noqa: E501


@pytest.mark.parametrize(
    ("plant", "returned", "finding"),
    [
        (None, "y", "unchanged"),
        ("spill", "y", "spilled bytes 0 ->"),
        ("kernel", "y, y.sum()", "kernels 1 ->"),
        ("arithmetic", "y * 1.25", "GEMM 1 instructions"),
    ],
)
def test_the_gate_catches_what_is_planted(capsys, tmp_path, monkeypatch, plant, returned, finding):
    def record(returned, name):
        (tmp_path / "layers.py").write_text(LAYER.format(returned))
        operands = ["x=MxK", "w=NxK", "b=N", *SMALL]
        assert (
            cutfuse(capsys, "profile", "layers.py:layer", *operands, "--exact", "-o", name).status
            == 0
        )
        return load_run(tmp_path / name).results[0].kernels[0].instructions

    def spilling(*arguments, emit=kernels.emit_visitor):
        visitor = emit(*arguments)
        head, store, tail = visitor.source.partition(" visitor_store(")
        return visitor._replace(source=head + store + tail.replace("{\n", "{" + SPILL, 1))

    before = record("y", "baseline.json")
    if plant == "spill":
        monkeypatch.setattr(kernels, "emit_visitor", spilling)
    after = record(returned, "run.json")
    if plant == "arithmetic":
        assert after <= 1.1 * before
    outcome = cutfuse(capsys, "compare", "baseline.json", "run.json")
    assert outcome.status == (plant is not None)
    assert finding in outcome.out


def test_torchrun_ranks_share_the_work_and_merge_it(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        "cutlass_fuse.cli.main",
        "profile",
        "bias_gelu",
        "--m=264:280:8",
        "--n=136",
        "--k=64",
    ]
    subprocess.run(
        [
            sys.executable,
            "-m",
            *launcher,
            f"--master-port={port}",
            "-m",
            "--",
            *command,
            "--exact",
            "-o",
            "run.json",
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    names = [result.name for result in load_run(tmp_path / "run.json").results]
    assert names == [f"bias_gelu {m}x136x64 bf16" for m in (264, 272, 280)]


@pytest.mark.parametrize("workload", load_suite("all"), ids=lambda workload: workload.name)
def test_every_workload_shrinks_to_the_same_instantiation(workload):
    (large,) = workload.problem().plan(HOPPER).gemms
    problem, _ = shrink(workload, HOPPER, gemms=1)
    (small,) = problem.plan(HOPPER, config=large.config).gemms
    assert small.template == large.template and small.problem.n % 128 + small.problem.m % 128


def test_operands_in_proportion_shrink_together():
    gated = "g, u = (x @ w.T).chunk(2, -1); (silu(g) * u) @ v.T"
    workload = make_workload(gated, ["x=8192x4096", "w=28672x4096", "v=4096x14336"], {})
    _, (x, w, v) = shrink(workload, HOPPER, gemms=2)
    assert x.shape[0] < 1000 and w.shape[0] == 2 * v.shape[1] < 1000


def test_doctor_precompile_and_cache(capsys, tmp_path, monkeypatch):
    assert cutfuse(capsys, "precompile", "bias_gelu", *SMALL, "--arch", "sm_90a").status == 0
    monkeypatch.setenv("CUTFUSE_CACHE_DIR", str(tmp_path / "cache"))
    outcome = cutfuse(capsys, "doctor")
    assert outcome.status == 0 and "matched NumPy" in outcome.out
    assert "0 GEMMs, 3 kernels" in cutfuse(capsys, "cache", "info").out
    assert cutfuse(capsys, "cache", "clear").status == 0
    assert "0 GEMMs, 0 kernels" in cutfuse(capsys, "cache", "info").out
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTFUSE_CACHE_DIR", str(tmp_path / "file"))
    outcome = cutfuse(capsys, "doctor")
    assert outcome.status == 1 and "cannot write" in outcome.out
