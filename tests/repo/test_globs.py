from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.repo.globs import file_matcher, literally, matcher

NAMES = st.sampled_from(
    ["a", "ab", "a-b", "!a", ".a", "é b", "a.py", "[a]", "+(a)", "a|b", "{a,b}"]
)
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)


@given(st.lists(PATHS, max_size=4), PATHS)
def test_a_plain_path_means_what_it_would_as_a_glob(patterns, path):
    rooted = [f"top/{pattern}" for pattern in patterns]
    as_globs = matcher([*rooted, *(f"{pattern}/**" for pattern in rooted)])
    assert file_matcher(rooted)(f"top/{path}") == as_globs(f"top/{path}")


@given(PATHS)
def test_any_file_can_be_named_literally(path):
    matches = file_matcher([literally(f"top/{path}")])
    assert matches(f"top/{path}") and not matches(f"top/{path}x")
