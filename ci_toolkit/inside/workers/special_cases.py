"""The plugins that need more than xdist's identity, because we do what xdist does not.

We start workers late, run a single worker with no variables, and leave tests out after collection.
"""

from __future__ import annotations

import pickle
import sys
from types import SimpleNamespace
from typing import Any

from ci_toolkit.inside.probing.report_files import coverage_plugin
from ci_toolkit.inside.workers.channel import packed


def link_rerunfailures(can_connect: bool) -> None:
    """The plugin reruns a crashed test through a socket on 127.0.0.1, if it can import xdist."""
    if module := sys.modules.get("pytest_rerunfailures"):
        vars(module)["HAS_PYTEST_HANDLECRASHITEM"] = can_connect
        # Otherwise a worker would not report its reruns.
        vars(module)["works_with_current_xdist"] = lambda: True


def unbatch_testmon() -> None:
    """testmon sends many tests' data with the last one's report, which no worker can foresee."""
    if module := sys.modules.get("testmon.testmon_core"):
        vars(module)["TEST_BATCH_SIZE"] = 1


def save_early_coverage(config: Any) -> None:
    """pytest-cov would drop what a worker measured while it imported the conftests."""
    if plugin := coverage_plugin(config):
        early = plugin.cov_controller.cov
        early._warn_no_data = early._warn_unimported_source = False
        early.stop()
        early.save()


def keep_snapshots(config: Any) -> None:
    """syrupy deletes the snapshots that no test used, unless it lacks a worker's account."""
    if hasattr(config.option, "disable_unused_snapshots"):
        config.option.disable_unused_snapshots = True
    else:
        config.option.numprocesses += 1


def enable_benchmarks(config: Any, is_worker: bool) -> None:
    """pytest-benchmark switches itself off under xdist. Our workers must measure."""
    if session := getattr(config, "_benchmarksession", None):
        options = config.option
        session.disabled = options.benchmark_disable and not options.benchmark_enable
        session.xdist_warning = False
        if is_worker:
            session.save = session.autosave = session.json = session.compare_fail = None


def measured_benchmarks(config: Any) -> bytes:
    session = getattr(config, "_benchmarksession", None)
    measured = session.benchmarks if session else []
    for one in measured:
        # Both fields may hold any object of the test's, which the controller could not import.
        one.fixture = SimpleNamespace(has_error=one.has_error)
        one.options = one.as_dict(include_data=False, stats=False)["options"]
        one.params, one.extra_info = packed(one.params), packed(one.extra_info)
        if one.cprofile_stats:
            one.cprofile_stats.stream = None
    return pickle.dumps(measured)


def add_benchmarks(config: Any, data: bytes) -> None:
    import marshal

    for one in pickle.loads(data):
        one.params, one.extra_info = marshal.loads(one.params), marshal.loads(one.extra_info)
        known = config._benchmarksession.benchmarks
        known[:] = [*(other for other in known if other.fullname != one.fullname), one]
