"""Gives a session pytest-xdist's name, hooks, fixtures and options where that plugin is absent.

Other plugins offer their hooks for a controller only if a plugin called `xdist` is registered.
"""

from __future__ import annotations

import re
import uuid
from typing import Any

import pytest

_OPTIONS = {
    r"-[lqsvx]*n.*|--numprocesses(=.*)?": (("-n", "--numprocesses"), "numprocesses"),
    r"--dist(=.*)?": (("--dist",), "dist"),
    r"--max-worker-restart(=.*)?": (("--max-worker-restart",), "maxworkerrestart"),
}


class _Hooks:
    def pytest_configure_node(self, node: Any) -> None: ...

    def pytest_testnodeready(self, node: Any) -> None: ...

    def pytest_testnodedown(self, node: Any, error: Any) -> None: ...

    def pytest_xdist_node_collection_finished(self, node: Any, ids: Any) -> None: ...

    def pytest_xdist_setupnodes(self, config: Any, specs: Any) -> None: ...

    def pytest_xdist_newgateway(self, gateway: Any) -> None: ...

    @pytest.hookspec(firstresult=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None: ...

    @pytest.hookspec(firstresult=True)
    def pytest_xdist_auto_num_workers(self, config: Any) -> None: ...

    @pytest.hookspec(firstresult=True)
    def pytest_xdist_make_scheduler(self, config: Any, log: Any) -> None: ...


class _StandIn:
    def pytest_addhooks(self, pluginmanager: Any) -> None:
        pluginmanager.add_hookspecs(_Hooks)

    def pytest_configure(self, config: Any) -> None:
        config.addinivalue_line("markers", "xdist_group: with --dist loadgroup, share a worker.")

    @pytest.fixture(scope="session")
    def worker_id(self, request: Any) -> str:
        return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))

    @pytest.fixture(scope="session")
    def testrun_uid(self, request: Any) -> str:
        return str(getattr(request.config, "workerinput", {}).get("testrunuid", uuid.uuid4().hex))


def provide(config: Any, parser: Any, args: list[str], takes_name: bool) -> None:
    """Called before the conftests are loaded."""
    manager = config.pluginmanager
    if not (manager.has_plugin("xdist") or manager.has_plugin("xdist.plugin")):
        manager.register(_StandIn(), "ci-toolkit-xdist")
    if takes_name and not manager.has_plugin("xdist"):
        manager._name2plugin.pop("xdist", None)  # `-p no:xdist` has blocked the name.
        manager.register(object(), "xdist")
    known = config.known_args_namespace
    # An option is added only where it is used, since a conftest may have one of the same name.
    for spelling, (flags, name) in _OPTIONS.items():
        if not hasattr(known, name) and any(re.fullmatch(spelling, str(word)) for word in args):
            parser.getgroup("xdist")._addoption(*flags, dest=name)
            known.file_or_dir = parser.parse_known_args(args).file_or_dir


def switch_off(options: Any, dist: str = "no") -> None:
    """Keeps the real plugin from starting workers of its own."""
    vars(options).update(numprocesses=None, maxprocesses=None, dist=dist, distload=False, tx=[])


def others_implementing(config: Any, hook: str) -> bool:
    """Whether a conftest, or any plugin but xdist, has this hook."""
    names = (one.plugin_name for one in getattr(config.hook, hook).get_hookimpls())
    return any(not name.startswith(("xdist", "ci-toolkit")) for name in names)
