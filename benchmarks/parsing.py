"""Large logs and reports."""

from pathlib import Path

from benchmarks.harness import Rows, run
from tests.stand_ins.github import actions_log

JUNITPARSER = """
import collections, junitparser
counts = collections.Counter()
for suite in junitparser.JUnitXml.fromfile("big.xml"):
    for case in suite:
        counts[type(case.result[0]).__name__ if case.result else "passed"] += 1
print(counts)
"""
PASSING = (
    '<testcase classname="tests.test_m{0}.TestKernel" name="test_shape[{1}-bf16]" time="0.031"/>\n'
)
FAILING = '<testcase classname="tests.test_m{0}" name="t{1}"><failure>{2}</failure></testcase>\n'


def measure(scratch: Path) -> Rows:
    server = [f"[rank0] Decode batch. #running-req: {n}, token usage: 0.01" for n in range(10_000)]
    block = actions_log(*server, "filename='/w/test/a.py', elapsed=120, estimated_time=100")
    with (scratch / "big.log").open("wb") as log:
        while log.tell() < 10**9:
            log.write(block)
    cost = run(scratch, "ci-toolkit", "parse", "big.log", "--json")
    yield "A 1 GB log", f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB"

    with (scratch / "big.xml").open("w") as report:
        report.write("<testsuites><testsuite>")
        for number in range(10**9):
            form = PASSING if number % 50 else FAILING
            report.write(form.format(number // 1000, number, "a line of a traceback\n" * 100))
            if number % 1000 == 0 and report.tell() > 10**8:
                break
        report.write("</testsuite></testsuites>")
    ours = run(scratch, "ci-toolkit", "parse", "big.xml", "--json")
    theirs = run(scratch, "python3", "-c", JUNITPARSER)
    yield (
        f"A 100 MB JUnit file of {number:,} cases",
        f"{ours.seconds / theirs.seconds:.2f}x junitparser's time ({ours.seconds:.1f} s); "
        f"{ours.megabytes:.0f} MB against its {theirs.megabytes:.0f} MB",
    )
