import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from cutlass_fuse.cli.compare import compare_runs
from cutlass_fuse.cli.records import KernelFigures, load_run, to_json
from support.runs import GEMM, cutfuse, result, run

H100 = "NVIDIA H100"
STEADY = 100 + np.tile([0.0, 0.2, -0.2], 16)


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(before, after, *options):
        paths = tmp_path / "baseline.json", tmp_path / "run.json"
        for path, each in zip(paths, (before, after), strict=True):
            path.write_text(each if isinstance(each, str) else to_json(each))
        return cutfuse(capsys, "compare", *paths, *options)

    return compare


def with_gemm(**changes):
    return result(kernels=[replace(GEMM, **changes)])


WORSE = {
    "spilled bytes 0 -> 8": with_gemm(spill_bytes=8),
    "registers 168 -> 176": with_gemm(registers=176),
    "shared bytes": with_gemm(shared_bytes=232449),
    "instructions 2000 -> 2050": with_gemm(instructions=2050),
    "kernels 1 -> 2": result(kernels=[KernelFigures(None, 32, 0, 0, 100), GEMM]),
    "bytes moved": result(bytes_moved=37_000_000),
    "workspace bytes": result(workspace_bytes=4096),
    "missing from the new run": result("another"),
    "ptxas stopped": result(error="ptxas stopped"),
    "another problem": result(operands="x=bf16:1x768 w=bf16:3072x768 b=bf16:3072"),
}


@pytest.mark.parametrize("reason", WORSE)
def test_each_exact_figure_gates(compare, reason):
    outcome = compare(run(result()), run(WORSE[reason]))
    assert outcome.status == 1
    assert reason in outcome.out


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        (result(), "ok"),
        (with_gemm(instructions=2030), "ok"),
        (with_gemm(instructions=1800), "improved"),
    ],
)
def test_the_same_or_better_passes(compare, after, verdict):
    outcome = compare(run(result()), run(after, result("extra")))
    assert outcome.status == 0
    assert f"1 {verdict}" in outcome.out and "1 new" in outcome.out


def test_a_toolchain_change_is_named_and_excuses_only_what_the_compiler_decides(compare):
    def newer(each):
        return run(each, toolchain={"ptxas": "13.5.1"})

    longer = newer(with_gemm(instructions=2400, registers=176))
    outcome = compare(run(result()), longer)
    assert outcome.status == 0
    assert "toolchain changed: ptxas 13.0.88 -> 13.5.1" in outcome.out
    assert "1 inconclusive" in outcome.out
    assert compare(run(result()), longer, "--strict").status == 1
    for reason in ("spilled bytes 0 -> 8", "kernels 1 -> 2", "bytes moved"):
        assert compare(run(result()), newer(WORSE[reason])).status == 1


def test_unlike_gpus_are_refused(compare):
    timed = run(result(samples=STEADY), gpu=H100)
    assert compare(timed, replace(timed, gpu="NVIDIA H200")).refused("H100", "H200")
    assert compare(timed, run(result())).refused("no GPU", "--exact")
    assert compare(timed, run(result()), "--exact").status == 0
    assert compare(run(result()), run(result(), arch="sm_80"), "--exact").refused("sm_80")


@pytest.mark.parametrize(
    ("samples", "cublas", "verdict"),
    [
        (STEADY * 1.05, STEADY, "regression"),
        (STEADY * 1.02, STEADY, "ok"),
        (STEADY * 0.90, STEADY, "improved"),
        (STEADY * 1.05, STEADY * 1.05, "inconclusive"),  # the whole GPU is slower
        (STEADY, STEADY * 0.95, "inconclusive"),  # only cuBLAS is faster
        (np.linspace(80, 130, 48), STEADY, "inconclusive"),
        (np.linspace(75, 125, 48), STEADY, "inconclusive"),
        (STEADY[:2] * 2, STEADY[:2], "inconclusive"),
    ],
)
def test_a_slowdown_must_pass_both_the_threshold_and_the_noise(samples, cublas, verdict):
    before = run(result(samples=STEADY, cublas=STEADY), gpu=H100)
    after = run(result(samples=samples, cublas=cublas), gpu=H100)
    assert [each.verdict for each in compare_runs(before, after).judgements] == [verdict]


def synthetic_run(generator, slowed, clock_spread, has_cublas):
    """21 workloads of 48 rounds: 1% of noise, up to 2% of drift within the run, a wandering clock,
    an offset for the whole run, and one sample in twenty up to three times too long."""
    results = []
    for number in range(21):
        clock = generator.normal(0, clock_spread) + np.cumsum(generator.normal(0, 0.0005, 48))
        clock += np.linspace(-0.5, 0.5, 48) * generator.uniform(-0.02, 0.02)
        ours, cublas = 100 * np.exp(clock + generator.normal(0, 0.01, (2, 48)))
        for series in (ours, cublas):
            series *= np.where(generator.random(48) < 0.05, generator.uniform(1.1, 3, 48), 1)
        ours *= 1.05 if slowed else 1
        results.append(result(f"{number}", ours.tolist(), cublas.tolist() if has_cublas else None))
    return run(*results, gpu=H100)


@pytest.mark.parametrize(("clock_spread", "has_cublas"), [(0.003, False), (0.01, True)])
def test_five_percent_is_caught_and_false_alarms_are_rare(clock_spread, has_cublas):
    generator = np.random.default_rng(6)

    def comparisons(count, slowed):
        for _ in range(count):
            before = synthetic_run(generator, False, clock_spread, has_cublas)
            yield compare_runs(before, synthetic_run(generator, slowed, clock_spread, has_cublas))

    caught = [j.verdict == "regression" for c in comparisons(20, True) for j in c.judgements]
    false_alarms = [comparison.failed for comparison in comparisons(100, False)]
    assert np.mean(caught) >= 0.95
    assert np.mean(false_alarms) <= 0.01


def test_markdown_and_junit_keep_names_as_text(compare, tmp_path):
    name = "<script>|[a](b)\x1b[2J"
    before = run(result(name), result("fine"), result("unsure"))
    unsure = replace(with_gemm(instructions=2400), name="unsure")
    after = run(result("fine"), unsure, toolchain={})
    outcome = compare(before, after, "--junit", tmp_path / "j.xml", "--format", "markdown")
    assert outcome.status == 1
    assert r"| \<script\>\|\[a\](b)\\x1b\[2J | regression |" in outcome.out
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert suite.find("testcase[failure]").get("name").startswith("<script>|")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a JSON run"),
        ("name,m\n", "not a JSON run"),
        ("[" * 100_000, "not a JSON run"),
        ('{"format": "other", "version": 1}', "not a run"),
        (to_json(run(result(), version=2)), "upgrade"),
        (to_json(run(result())).replace("168", '"168"'), "registers"),
        (to_json(run(result(), result())), "appears 2 times"),
        (to_json(run(result(samples=[1.5] * 3))).replace("1.5", "-1.5"), "timing"),
        (to_json(run()), "no workloads"),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_one_line(compare, text, words):
    assert compare(text, run(result())).refused(words)


def test_the_first_format_still_opens(tmp_path):
    kernel = {"config": None, "registers": 32, "spill_bytes": 0, "shared_bytes": 0}
    kernel["instructions"] = 9
    stored = {"format": "cutlass-fuse run", "version": 1, "arch": "sm_90a", "gpu": None}
    stored |= {"bandwidth": 3e12, "toolchain": {}, "results": [{"name": "a", "kernels": [kernel]}]}
    (tmp_path / "old.json").write_text(json.dumps(stored))
    assert load_run(tmp_path / "old.json").results[0].kernels[0].instructions == 9
