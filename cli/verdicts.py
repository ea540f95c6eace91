"""A comparison for a terminal, a pull request, or a CI server."""

from collections import Counter
from xml.etree import ElementTree

from cutlass_fuse.cli.compare import VERDICTS, Comparison
from cutlass_fuse.cli.text import markdown, printable, table


def _summary(comparison: Comparison) -> str:
    counts = Counter(judgement.verdict for judgement in comparison.judgements)
    listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    return f"{'FAILED' if comparison.failed else 'Passed'}: {listed}"


def _rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    return [
        ("workload", "verdict", "details"),
        *((each.workload, each.verdict, each.reasons) for each in comparison.judgements),
    ]


def to_terminal(comparison: Comparison) -> str:
    heading = map(printable, [comparison.title, *comparison.notes])
    return "\n".join([*heading, "", *table(_rows(comparison)), "", _summary(comparison), ""])


def to_markdown(comparison: Comparison) -> str:
    rows = [f"| {' | '.join(map(markdown, row))} |" for row in _rows(comparison)]
    rows.insert(1, "| --- | --- | --- |")
    intro = markdown(" ".join([comparison.title + ".", *comparison.notes]))
    return "\n".join([f"### {_summary(comparison)}", "", intro, "", *rows, ""])


def to_junit(comparison: Comparison) -> str:
    """One test case to a workload. An inconclusive one is skipped, unless that fails too."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(comparison.title))
    for judgement in comparison.judgements:
        name, reasons = printable(judgement.workload), printable(judgement.reasons)
        case = ElementTree.SubElement(suite, "testcase", classname="cutfuse", name=name)
        if comparison.fails(judgement):
            ElementTree.SubElement(case, "failure", message=reasons, type=judgement.verdict)
        elif judgement.verdict == "inconclusive":
            ElementTree.SubElement(case, "skipped", message=f"inconclusive: {reasons}")
        else:
            ElementTree.SubElement(case, "system-out").text = reasons
    ElementTree.SubElement(suite, "system-out").text = printable(" ".join(comparison.notes))
    for attribute, path in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("skipped", "*/skipped"),
    ):
        suite.set(attribute, str(len(suite.findall(path))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


FORMATS = {"terminal": to_terminal, "markdown": to_markdown, "junit": to_junit}
