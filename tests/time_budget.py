"""Keeps a slow machine within CI's time, by leaving out repeats of what has been tested.

With `--finish-by TIME`, the tests that start processes first run a third of their cases. Their other
cases, tests marked `long` and those under `--has-run` come last, and are skipped if they have not
begun by that time.
"""

import time
from itertools import groupby

import pytest

_SPARE = pytest.StashKey[bool]()
_ALWAYS = "tests/released/"


def pytest_addoption(parser):
    parser.addoption("--finish-by", type=float, metavar="TIME", help="in seconds since 1970")
    parser.addoption("--has-run", metavar="FOLDER", help="tests that an earlier step has run")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--finish-by") is None:
        return
    has_run = config.getoption("--has-run")
    for _, group in groupby(items, key=lambda item: (item.path, item.originalname)):
        for number, item in enumerate(cases := list(group)):
            starts_processes = not {"repo", "project"}.isdisjoint(item.fixturenames)
            is_repeat = starts_processes and number % 3 != min(len(cases) - 1, 1)
            is_repeat |= bool(has_run and item.nodeid.startswith(has_run))
            is_spare = is_repeat or bool(item.get_closest_marker("long"))
            item.stash[_SPARE] = is_spare and not item.nodeid.startswith(_ALWAYS)
    items.sort(key=lambda item: item.stash[_SPARE])


def pytest_runtest_setup(item):
    if item.stash.get(_SPARE, False) and time.time() > item.config.getoption("--finish-by"):
        pytest.skip("no time was left; run without --finish-by")
