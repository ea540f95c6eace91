"""Hand-made runs, and the command line as a function."""

from dataclasses import dataclass, replace

from cutlass_fuse.cli.main import main
from cutlass_fuse.cli.records import FORMAT, VERSION, Candidate, KernelFigures, Result, Rival, Run
from cutlass_fuse.tuning.statistics import summarise

CONFIG = "128x128-pingpong"
GEMM = KernelFigures(CONFIG, registers=168, spill_bytes=0, shared_bytes=232448, instructions=2000)


def result(name="layer", samples=None, cublas=None, **changes):
    timing = None if samples is None else summarise(list(map(float, samples)))
    made = Result(
        name,
        "bias_gelu",
        "x=bf16:4096x768 w=bf16:3072x768 b=bf16:3072",
        flops=2 * 4096 * 3072 * 768,
        peak_flops=790e12,
        bytes_moved=36_000_000,
        unfused_bytes=137_000_000,
        kernels=[GEMM],
        configs=[CONFIG],
        estimated_us=40.0,
        timing=timing,
        candidates=[Candidate(0, CONFIG, "ok", 40.0, figures=GEMM, timing=timing)],
        rivals=[] if cublas is None else [Rival("cuBLAS", summarise(list(map(float, cublas))))],
    )
    return replace(made, **changes)


def run(*results, gpu=None, **changes):
    made = Run(FORMAT, VERSION, "sm_90a", gpu, 3e12, {"ptxas": "13.0.88"}, list(results))
    return replace(made, **changes)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refused(self, *words):
        """Exit 2, with one line that holds these words."""
        assert (self.status, self.out) == (2, ""), self
        assert self.err.count("\n") == 1, self.err
        assert all(word in self.err for word in words), self.err
        return True


def cutfuse(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return Outcome(status, *capsys.readouterr())
