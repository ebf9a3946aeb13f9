"""The closing block of SGLang's and TokenSpeed's runners, which their scrapers read."""

import json
from pathlib import Path

from ci_toolkit.model.result import Result, Run, Status

_RULE = "=" * 60


def summary_block(run: Run, root: Path) -> list[str]:
    """As there, a file that skipped itself has passed, and a disabled one is not counted."""
    due = [r for r in run.results if r.attempts or not r.status.green or r.status is Status.REUSED]
    passed = [result for result in due if result.status.green]
    failed = [result for result in due if result.status.at_fault]
    lines = ["", _RULE, f"Test Summary: {len(passed)}/{len(due)} passed", _RULE]
    if passed:
        lines += ["✓ PASSED:", *(f"  {root / result.file}" for result in passed)]
    if failed:
        lines += ["", "✗ FAILED:", *(f"  {root / r.file} ({_why(r)})" for r in failed)]
    ran = (result for result in (*passed, *failed) if result.attempts)
    rows = (
        {"file": r.file, "passed": r.status.green, "elapsed": round(r.duration_s)}
        for r in sorted(ran, key=lambda result: result.start_s or 0)
    )
    timings = ["========== TIMINGS BEGIN ==========", *map(json.dumps, rows)]
    return [*lines, _RULE, "", *timings, "========== TIMINGS END =========="]


def _why(result: Result) -> str:
    """A short cause. The full reason may name a .py file, which scrapers would count as failed."""
    if result.status is Status.TIMEOUT:
        return f"timeout after {result.duration_s:.0f}s"
    return f"exit code {result.exit_code}" if result.exit_code else str(result.status)
