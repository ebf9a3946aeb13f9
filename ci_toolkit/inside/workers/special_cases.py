"""The plugins that need more than xdist's identity, because we do what xdist does not.

We start workers late, replace a session that has crashed, and leave tests out after collection.
"""

from __future__ import annotations

import os
import sys
from types import SimpleNamespace
from typing import Any

from ci_toolkit.inside.probing.report_files import coverage_plugin
from ci_toolkit.inside.workers.channel import packed, unpacked


def link_rerunfailures(can_connect: bool) -> None:
    """The plugin reruns a crashed test through a socket on 127.0.0.1, if it can import xdist."""
    if module := sys.modules.get("pytest_rerunfailures"):
        vars(module)["HAS_PYTEST_HANDLECRASHITEM"] = can_connect
        # Otherwise a worker would not report its reruns.
        vars(module)["works_with_current_xdist"] = lambda: True


def reruns_after_a_crash(item: Any, crashes: int) -> int:
    """How often pytest-rerunfailures lets a test run again, if it has no socket to tell that."""
    if not (module := sys.modules.get("pytest_rerunfailures")):
        return 0
    counts = getattr(item.config, "failures_db", None)
    if counts is None or type(counts).__name__ == "ClientStatusDB":
        return 0
    counts.get_test_failures = lambda nodeid: crashes
    reruns = int(module.get_reruns_count(item) or 0)
    return (
        0
        if reruns and getattr(module, "_is_rerun_path_excluded", lambda item: False)(item)
        else reruns
    )


def unbatch_testmon() -> None:
    """testmon sends many tests' data with the last one's report, which no worker can foresee."""
    if module := sys.modules.get("testmon.testmon_core"):
        vars(module)["TEST_BATCH_SIZE"] = 1


def save_early_coverage(config: Any) -> None:
    """pytest-cov would drop what a worker measured while it imported the conftests."""
    if plugin := coverage_plugin(config):
        allow_no_coverage(config)
        plugin.cov_controller.cov.stop()
        plugin.cov_controller.cov.save()


def allow_no_coverage(config: Any) -> None:
    if plugin := coverage_plugin(config):
        measuring = plugin.cov_controller.cov
        measuring._warn_no_data = measuring._warn_unimported_source = False


def backdate(config: Any, seconds: float) -> None:
    """Makes the summary and JUnit give the time of the whole run, which began before this process.

    pytest keeps a number of seconds, and from 8.4 on an `Instant`.
    """
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ in ("TerminalReporter", "LogXML"):
            fields = vars(plugin)
            for name in fields.keys() & {"_sessionstarttime", "suite_start_time"}:
                fields[name] -= seconds
            for name in fields.keys() & {"_session_start", "suite_start"}:
                vars(fields[name]).update({k: v - seconds for k, v in vars(fields[name]).items()})


def keep_snapshots(config: Any) -> None:
    """syrupy deletes the snapshots that no test used, and fails the run for them."""
    if session := getattr(config, "_syrupy", None):
        config.option.disable_unused_snapshots = config.option.warn_unused_snapshots = True
        session.remove_unused_snapshots = lambda **snapshots: None


def hide_xdist_from_benchmarks() -> None:
    """pytest-benchmark switches itself off under xdist, and warns of it. Our workers measure."""
    if not (module := sys.modules.get("pytest_benchmark.session")):
        return
    usual = module.BenchmarkSession.__init__

    def construct(session: Any, config: Any) -> None:
        module.BenchmarkSession.__init__ = usual
        worker, dist = os.environ.pop("PYTEST_XDIST_WORKER", None), config.option.dist
        config.option.dist = "no"
        try:
            usual(session, config)
        finally:
            config.option.dist = dist
            os.environ.update({"PYTEST_XDIST_WORKER": worker} if worker else {})

    module.BenchmarkSession.__init__ = construct


def keep_benchmarks_unsaved(config: Any) -> None:
    """The controller saves and compares those of all workers."""
    if session := getattr(config, "_benchmarksession", None):
        session.save = session.autosave = session.json = session.compare_fail = None


def measured_benchmarks(config: Any) -> bytes:
    import pickle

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
    import pickle

    for one in pickle.loads(data):
        one.params, one.extra_info = unpacked(one.params), unpacked(one.extra_info)
        known = config._benchmarksession.benchmarks
        known[:] = [*(other for other in known if other.fullname != one.fullname), one]
