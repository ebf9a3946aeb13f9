"""A test's id is its file's path from the root, followed by pytest's names."""

import re

#: Follows the id of a test that pytest has collected more than once, before the copy's number.
COPY = "\0"


def without_copy(test: str) -> str:
    return test.partition(COPY)[0]


def file_of(test: str) -> str:
    return without_copy(test.partition("::")[0])


def function_of(test: str) -> str:
    """The id without its parameters."""
    return re.sub(r"(?s)(::[^[]*)\[.*", r"\1", without_copy(test))
