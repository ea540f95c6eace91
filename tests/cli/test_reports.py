import copy
import csv
import json
from html.parser import HTMLParser

import pytest

from cutlass_fuse.cli import output
from cutlass_fuse.cli.records import load_run, to_json
from cutlass_fuse.cli.report import to_html
from support.runs import cutfuse, result, run

NAMES = ["<script>alert(1)</script>", "=1+1", '"><img src=x>', "@SUM(A1),b", "größe"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_self_contained_and_keeps_names_as_text():
    results = [result(name, epilogue=name) for name in NAMES] + [result("x", error=NAMES[0])]
    page = Page(to_html(run(*results)))
    assert set(NAMES) <= set(page.texts)
    assert "svg" in page.tags and not page.tags & {"script", "img", "link"}
    assert all(value[0] == "#" for name, value in page.attributes if name in ("href", "src"))


def test_no_cell_of_a_csv_is_a_formula():
    rows = list(csv.DictReader(output.to_csv(run(*map(result, NAMES))).splitlines()))
    assert [row["name"] for row in rows] == [NAMES[0], "'=1+1", NAMES[2], "'@SUM(A1),b", "größe"]
    assert float(rows[0]["estimated_tflops"]) == pytest.approx(2 * 4096 * 3072 * 768 / 40e6)


@pytest.mark.parametrize(
    "render",
    [to_html, output.to_csv, output.summary, lambda each: output.details(each, each.results[0])],
)
def test_estimates_say_so_and_losses_are_shown(render):
    assert "estimated" in render(run(result()))
    measured = render(run(result(samples=[50.0] * 8, cublas=[40.0] * 8), gpu="H100"))
    assert "estimated" not in measured
    assert "0.80x (a loss)" in measured or ",0.8," in measured


def test_runs_merge_unless_they_are_unlike(tmp_path, capsys):
    runs = {"a": run(result("a")), "b": run(result("b")), "c": run(result("c"), arch="sm_80")}
    a, b, c = paths = [tmp_path / f"{name}.json" for name in runs]
    for path, each in zip(paths, runs.values(), strict=True):
        path.write_text(to_json(each))
    assert cutfuse(capsys, "merge", a, b, "-o", tmp_path / "ab.json").status == 0
    assert load_run(tmp_path / "ab.json") == run(result("a"), result("b"))
    assert cutfuse(capsys, "merge", a, c).refused("sm_80")
    assert cutfuse(capsys, "merge", a, a).refused("appears 2 times")
    assert cutfuse(capsys, "merge", a, b, "-o", a).refused("overwritten")


def damaged(tree):
    """Each way to drop, zero or spoil one field: its name, the new value, and the whole tree."""
    items = tree.items() if isinstance(tree, dict) else enumerate(tree[:1])
    for key, item in items:
        bad = [0, -1, 1e-300, 10**40] if isinstance(item, int | float) else [type(item)()]
        for value in ["missing", *bad]:
            changed = copy.copy(tree)
            changed[key] = value
            if value == "missing":
                del changed[key]
            yield key, value, changed
        for name, value, inner in damaged(item) if isinstance(item, dict | list) else ():
            changed = copy.copy(tree)
            changed[key] = inner
            yield name, value, changed


@pytest.mark.parametrize("gpu", [None, "H100"])
def test_a_damaged_run_never_crashes_and_never_improves(tmp_path, capsys, gpu):
    timings = {"samples": [50.0] * 8, "cublas": [40.0] * 8} if gpu else {}
    text = to_json(run(result(workspace_bytes=256, **timings), gpu=gpu))
    good, bad, page, sheet = (tmp_path / name for name in ("a.json", "b.json", "c.html", "d.csv"))
    good.write_text(text)
    refused = set()
    for name, value, tree in damaged(json.loads(text)):
        bad.write_text(json.dumps(tree))
        merged = cutfuse(capsys, "merge", bad, "-o", sheet, "--report", page)
        if merged.status:
            assert merged.refused("b.json")
            refused.add(name)
        if value != 0 or name not in ("shared_bytes", "workspace_bytes"):
            assert "improved" not in cutfuse(capsys, "compare", good, bad).out, (name, value)
    assert refused >= {"kernels", "flops", "peak_flops", "estimated_us", "bandwidth", "registers"}
    if gpu:
        untimed = json.loads(text)
        untimed["results"][0]["timing"] = None
        bad.write_text(json.dumps(untimed))
        assert cutfuse(capsys, "merge", bad).refused("no usable `timing`")
