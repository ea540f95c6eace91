"""The stages, in the order in which they are worth a GPU's time."""

import re
import shutil
import sys
from collections.abc import Callable, Sequence

from gpu_stages import pack
from gpu_stages.stage import Stage
from gpu_stages.suites import rows_of, time_workloads
from gpu_stages.tests import report, run_tests

_FIRST, _BITS = "tests/gemm/test_first_run.py", "tests/gemm/test_bits_on_gpu.py"
_FUSED_FORMS = "tests/planner/test_fused_forms.py"


def check_machine(stage: Stage) -> bool:
    """Installs the pack, and records what the machine has. False if no stage can run on it."""
    if (command := pack.install_command()) and stage.run("install", command) != 0:
        stage.problem(f"the pack did not install:\n{stage.log('install')[-1500:]}")
        return False
    if shutil.which("nvidia-smi"):
        stage.run("nvidia-smi", ["nvidia-smi", "--query"], share=0.05)
    status = stage.run("doctor", [*stage.cutfuse(), "doctor"], share=0.25)
    health = stage.log("doctor")
    if not re.search(r"^GPU +(?!none|PROBLEM)\S", health, re.MULTILINE):
        cause = "this needs a GPU, and the wheels of `scripts/gpu pack`"
        stage.problem(f"{'`cutfuse doctor` hangs' if status is None else cause}:\n{health[-1500:]}")
        return False
    for line in health.splitlines():
        if "PROBLEM: " in line:
            stage.problem(line.replace("PROBLEM: ", ""))
        elif line.startswith(("toolchain", "GPU", "optional", "self-test")):
            stage.say(line)
    if status != 0 and not stage.problems:
        stage.problem(f"`cutfuse doctor` did not finish:\n{health[-1500:]}")
    return True


def first(stage: Stage) -> None:
    """in a minute: does a kernel launch, is it right, and how fast is it beside cuBLAS"""
    records = run_tests(stage, "first", [_FIRST], share=0.5)
    report(stage, "1. Does a GEMM launch?", [r for r in records if "one_tile" in r["test"]])
    report(stage, "2. Is it right over many tiles?", [r for r in records if "many" in r["test"]])
    stage.say("3. How fast is it beside cuBLAS, untuned?")
    names = ("plain-4096", "decode-down-16", "swin-fc1")
    rows = [row for row in rows_of(["plain", "decode", "thin"]) if row["name"] in names]
    time_workloads(stage, rows, ["--top=1", "--rivals=cublas", "--budget=1"], "-first")


def tests(stage: Stage) -> None:
    """the test suite, with its kernels on the GPU"""
    folders = "gemm visitor planner sweep runtime compiler ops nn frontend cli tuning"
    selection = [f"tests/{folder}" for folder in folders.split()]
    selection += ["tests/test_docs.py", f"--ignore={_BITS}"]
    report(stage, "Tests:", run_tests(stage, "tests", selection))


def sanitizer(stage: Stage) -> None:
    """kernel tests under compute-sanitizer's memcheck and synccheck"""
    program = ["compute-sanitizer"]
    if stage.settings.stand_in:
        program = [sys.executable, "-m", "support.stand_in_sanitizer"]
    elif not shutil.which(program[0]):
        stage.problem("compute-sanitizer is not on PATH; the CUDA toolkit has it")
        return
    # Without a launch timeout of 0, it would give up on a Python that takes 10 s to reach CUDA.
    options = ["--target-processes=all", "--launch-timeout=0", "--report-api-errors=no"]
    options += ["--error-exitcode=1", "--print-limit=20"]
    selection = [_FIRST, _FUSED_FORMS, "tests/gemm/test_mainloops.py", "-k", "not every_sm"]
    # Without torch's caching allocator, each tensor ends where its allocation does.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    for tool, share in (("memcheck", 0.6), ("synccheck", 1)):
        wrapper = [*program, f"--tool={tool}", *options]
        report(stage, f"{tool}:", run_tests(stage, tool, selection, environment, wrapper, share))
        findings = re.findall(r"========= (.*)", stage.log(tool))
        if "ERROR SUMMARY: 0 errors" not in findings:
            stage.problem("\n".join([f"{tool} found errors, or did not finish", *findings[:12]]))


def _time_suites(stage: Stage, usual: Sequence[str], options: Sequence[str], name: str) -> None:
    chosen = list(dict.fromkeys(stage.settings.suites))
    name += "".join(f"-{suite}" for suite in chosen)
    try:
        time_workloads(stage, rows_of(chosen or usual), ["--budget=2", *options], name)
    finally:
        stage.keep_profiles()


def suites(stage: Stage) -> None:
    """tunes each workload, and times it beside eager torch, cuBLAS and QuACK"""
    usual = ["plain", "decode", "thin", "encoder", "llm"]
    _time_suites(stage, usual, ["--rivals=eager,cublas,quack"], "")


def inductor(stage: Stage) -> None:
    """times each workload beside torch.compile with max-autotune, which is slow to compile"""
    usual = ["thin", "encoder", "llm", "decode", "plain"]
    _time_suites(stage, usual, ["--rivals=eager,compile", "--top=1"], "-inductor")


def bits(stage: Stage) -> None:
    """whether the emulator gives the GPU's very bits"""
    report(stage, "The emulator's bits are the GPU's:", run_tests(stage, "bits", [_BITS]))


def one_piece(stage: Stage) -> None:
    """kernel tests with each kernel compiled whole, and not spliced"""
    selection, environment = [_FUSED_FORMS, "tests/visitor"], {"CUTFUSE_ONE_PIECE": "1"}
    report(stage, "In one piece:", run_tests(stage, "one-piece", selection, environment))


STAGES: dict[str, Callable[[Stage], None]] = {
    stage.__name__.replace("_", "-"): stage
    for stage in (first, tests, sanitizer, suites, inductor, bits, one_piece)
}
