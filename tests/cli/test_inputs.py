import subprocess
import sys

import pytest

from cutlass_fuse.cli.selection import parse_sizes
from cutlass_fuse.cli.workloads import load_shapes, load_suite, make_workload
from support.runs import cutfuse

SHAPES = {
    "clean": "m,n,k\n16384,3072,768\n16,4096,14336\n",
    "excel": "\ufeffsep=;\r\nM;N;K\r\n16384;3072;768\r\n16;4096;14336\r\n;;\r\n",
    "title": "Shapes for m, n and k\n\n,,\nm,n,k\n16384,3072,768\n\n16,4096,14336",
    "tabs": "k\tn\tm\tnotes\r768\t3072\t16384\tBERT\r14336\t4096\t16\t\r",
    "typed": "# m  n  k\n16384  3072  768\n# decode\n   16  4096  14336  \n",
    "padded": " m , n , k , Batch Count\n 16384 , 3072 , 768 , 1\n16, 4096, 14336,\n",
    "thousands": 'm,n,k\n"16,384","3,072",768\n16,"4,096.00","14,336"\n',
    "german": "m;n;k\n16.384;3072,0;768\n16;4\xa0096;1,4336E+04\n",
    "pandas": ",m,n,k\n0,16384.0,3072.0,768.0\n1,16.0,4096.0,14336.0\n",
    "joined": "m,n,k\n16384,3072,768\nm,n,k\n16,4096,14336\n",
}


@pytest.mark.parametrize("form", SHAPES)
def test_shapes_as_people_save_them(tmp_path, form):
    path = tmp_path / "shapes.csv"
    path.write_bytes(SHAPES[form].encode())
    assert [each.signature for each in load_shapes(make_workload("matmul", [], {}), path)] == [
        "x=bf16:16384x768 w=bf16:3072x768",
        "x=bf16:16x14336 w=bf16:4096x14336",
    ]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no header"),
        (b"m,n\n1,2\n", "columns m, n, k"),
        (b"m,n,k\n", "no rows"),
        (b"m,n,k\n8,8,8\n8,8\n", ":3: no value for k"),
        (b"m,n,k\n4,096,8,8\n", ":2: 4 cells under 3 columns"),
        (b"m,n,k\n8,8.5,8\n", ":2: n must be a whole number, not '8.5'"),
        (b"m;n;k\n16.000;8;8\n", "could be 16 or 16000"),
        (b"m,n,k\n#N/A,8,8\n8,8,8\n", "not '#N/A'"),
        (b"m,n,k\n-8,8,8\n", "m must be from 1"),
        (b"m,n,k\n1e99,8,8\n", "m must be from 1"),
        (b"m,n,k\n2000000000,8,2000000000\n", "limit is 1 TiB"),
        (b"m,n,k,M\n8,8,8,8\n", "m appears twice"),
        (b"m,n,k,bacth\n8,8,8,8\n", "did you mean batch"),
        ("m,n,k\n8,8,8\n".encode("utf-16"), "UTF-8"),
        (b"m,n,k\n" + b"8,8,8\n" * 10_001, "limit is 10,000"),
        (b"8" * 2**23, "4 MiB"),
    ],
    ids=range(16),
)
def test_a_bad_shape_file_gets_one_line(tmp_path, capsys, data, words):
    (tmp_path / "s.csv").write_bytes(data)
    assert cutfuse(capsys, "profile", "matmul", "--shapes", tmp_path / "s.csv").refused(words)


def test_lists_and_ranges():
    assert parse_sizes("m", "16, 128:512:128,1:3,16") == [16, 128, 256, 384, 512, 1, 2, 3]


SIZE = "--m 64 --n 64 --k 64"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("profile", "nothing to work on"),
        (f"profile bias_gleu {SIZE}", "bias_gelu"),
        ("profile bias_gelu --m 64 --n 64", "--k"),
        ("profile bias_gelu --m 1:1000000000:1 --n 64 --k 64", "1,000,000,000 workloads"),
        ("profile bias_gelu --m 1:1000 --n 1:1000 --k 1:1000", "1,000,000,000 workloads"),
        ("profile bias_gelu --m 99999999999999999999 --n 64 --k 64", "from 1 to"),
        ("profile bias_gelu --m 2000000000 --n 2000000000 --k 8", "TiB"),
        ("profile bias_gelu --m 0 --n 64 --k 64", "from 1 to"),
        ("profile bias_gelu --m 16,000 --n 64 --k 64", "cannot read --m"),
        ("profile bias_gelu --m 64:8:8 --n 64 --k 64", "ends before"),
        ("profile bias_gelu --m 8:64:0 --n 64 --k 64", "from 1 to"),
        ("profile swiglu --m 64 --n 65 --k 64", "multiple of 2"),
        (f"profile bias_gelu {SIZE} --dtype f17", "f17"),
        (f"profile bias_gelu {SIZE} --arch sm_70", "too old"),
        (f"profile bias_gelu {SIZE} --budget nan", "--budget"),
        (f"profile bias_gelu {SIZE} --rivals triton", "triton"),
        (f"profile bias_gelu {SIZE} --config 100x100-pingpong", "cannot run"),
        (f"profile bias_gelu {SIZE} --output run.txt", ".json or .csv"),
        (f"profile bias_gelu {SIZE} --output nowhere/run.json", "no folder"),
        (f"profile bias_gelu {SIZE} --frobnicate", "--frobnicate"),
        (f"profile bias_gelu c=64 {SIZE}", "'c'"),
        ("profile x@w.T x=bf16:64x32 w=bf16:64x48", "cannot multiply"),
        ("profile x@w.T x=bf16:64x32 w=bf16:64xx", "cannot read w="),
        ("profile x@w.T x=64x32 w=64x32 --m 8", "no operand uses it"),
        ("profile x+1 x=64x32", "no matrix product"),
        ("profile absent.py:f x=64x32", "no file absent.py"),
        ("profile matmul --shapes absent.csv", "absent.csv"),
        ("profile --suite absent", "thin, encoder"),
        ("profile --suite llm --m 8", "cannot be combined"),
        ("emit matmul --m 8,16 --n 8 --k 8", "one workload"),
        ("compare absent.json absent.json", "absent.json"),
    ],
)
def test_bad_options_get_one_line(capsys, line, words):
    assert cutfuse(capsys, *line.split()).refused(words)


@pytest.mark.parametrize(
    "epilogue", ["open('ran', 'w')", "__import__('os').mkdir('ran')", "x.__class__", "own.py:f"]
)
def test_a_suite_runs_nothing_but_the_epilogue_language(tmp_path, capsys, monkeypatch, epilogue):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    (tmp_path / "suite.csv").write_text(f"epilogue;operands\n{epilogue};x=8x8\n")
    assert cutfuse(capsys, "profile", "--suite", "suite.csv").refused("suite.csv:2")
    if not epilogue.endswith(":f"):
        assert cutfuse(capsys, "profile", epilogue, "x=8x8").refused()
    assert not (tmp_path / "ran").exists()


def test_a_suite_mixes_built_ins_expressions_and_given_functions(tmp_path):
    (tmp_path / "suite.csv").write_text(
        "Name,Epilogue,Operands,M,N,K,Batch,DType,Split K\n"
        "a,SwiGLU,,8,16,32,3,F16,\n"
        'b,"clamp(x @ w.T, 0, top)",x=MxK w=e4m3:NxK top=6.0,8,16,32,,,2\n'
        "c,own,w=4x2 x=8x2\n"
    )
    a, b, c = load_suite(str(tmp_path / "suite.csv"), {"own": lambda x, w, scale=2: x @ w.T})
    assert a.signature == "x=f16:3x8x32 w=f16:3x16x32"
    assert (b.signature, b.split_k) == ("x=bf16:8x32 w=e4m3:16x32 top=6.0", 2)
    assert c.signature == "x=bf16:8x2 w=bf16:4x2"


def test_help_imports_nothing_heavy():
    script = "import sys; from cutlass_fuse.cli.main import main; main(['-h']); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "profile" in printed and not {"numpy", "torch", "cuda"} & set(printed.split())
