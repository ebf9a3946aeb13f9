"""The expected matches are those of picomatch 2.3.1 with `dot`, as dorny/paths-filter calls it."""

import json

import pytest

from ci_toolkit.repo.path_filters import touches
from tests.harness import PROJECT

CASES = json.loads((PROJECT / "tests/cases/path-filters.json").read_text())


@pytest.mark.parametrize(
    ("pattern", "file", "expected"),
    [
        ("lib/**", "lib/.a/b", True),
        ("lib/*", "lib/a/b", False),
        ("uv.lock", "lib/uv.lock", False),
        ("**/*.{c,h}", "a.h", True),
        ("**.md", "docs/a.md", True),
        ("!docs/**", "docs/a", False),
        ("!docs/**", "lib/a", True),
        ("lib/!(*.md)", "lib/a.md", False),
    ],
)
def test_path_globs_mean_what_they_mean_to_paths_filter(pattern, file, expected):
    assert touches([file], [pattern]) is expected


@pytest.mark.parametrize("pattern", CASES["matches"])
def test_every_change_that_the_action_would_run_is_run(pattern):
    matching = {file for file in CASES["files"] if touches([file], [pattern])}
    assert matching >= set(CASES["matches"][pattern])
    assert pattern.startswith("!") or matching == set(CASES["matches"][pattern])


@pytest.mark.parametrize(
    ("pattern", "file"),
    [
        ("lib/[a-c]*.py", "lib/b1.py"),
        ("lib/+(a|b).py", "lib/abba.py"),
        ("lib/{a,b/c}/**", "lib/b/c/d"),
        ("lib/v{1..3}/*", "lib/v2/a"),
        ("lib/a|docs/b", "docs/b"),
        ("./lib/**", "lib"),
        ("{a,b}", "{a,b}"),
        ("!lib/[ab]", "lib/c"),
        ("!*/*/**", "lib/c"),
        ("!**.py", "lib/a/b.py"),
    ],
)
def test_a_rarer_form_never_hides_a_change(pattern, file):
    assert touches([file], [pattern])
