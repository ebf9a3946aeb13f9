"""Describes an exception, together with those that it was raised from."""

from __future__ import annotations

#: Far more than results keep, so that a secret is masked before its message is cut.
_LONGEST_RECORDED = 20_000
_LONGEST_CHAIN = 8
#: In characters.
_LONGEST_TRACEBACK = 50_000


def chain_of(error: BaseException) -> list[BaseException]:
    """The exceptions that its traceback would show, with the one that says most first.

    Some base classes replace every failed assertion by a plain Exception, so the last one raised
    may say nothing.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _LONGEST_CHAIN and all(link is not e for e in chain):
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return sorted(chain, key=lambda e: (not _is_assertion(e), type(e) is Exception))


def described(chain: list[BaseException]) -> list[tuple[list[str], str]]:
    return [(kinds_of(error), message_of(error)) for error in chain]


def place_of(error: BaseException, test: str, file: str) -> tuple[str, int]:
    """The line that led to the error: in the test, else in its file, else outside unittest."""
    places = []
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if "__unittest" not in entry.tb_frame.f_globals:
            rank = (code.co_name != test, code.co_filename != file)
            places.append((rank, (code.co_filename, entry.tb_lineno or 0)))
        entry = entry.tb_next
    return min(places, key=lambda place: place[0])[1] if places else ("", 0)


def statements_of(error: BaseException, file: str) -> str:
    """The statements that led to a failed assertion, one to a line.

    They are those in the test's file, and the last one. Other errors say enough by their text.
    """
    found, entry = [], error.__traceback__ if _is_assertion(error) else None
    while entry:
        code, is_last = entry.tb_frame.f_code, entry.tb_next is None
        is_library = "-packages/" in code.co_filename or "__unittest" in entry.tb_frame.f_globals
        if code.co_filename == file or (is_last and not is_library):
            found.append(_statement(code.co_filename, code.co_firstlineno, entry.tb_lineno or 0))
        entry = entry.tb_next
    return "\n".join(filter(None, found[-_LONGEST_CHAIN:]))


def _statement(file: str, first: int, number: int) -> str:
    import linecache

    try:
        lines = [line.strip() for line in linecache.getlines(file)]
        text = lines[number - 1]
    except Exception:  # The source is gone, or a test has replaced the file system.
        return ""
    earlier = lines[first - 1 : number - 1].count(text)
    for line in lines[number : number + _LONGEST_CHAIN]:
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
        text += line if text[-1] in "([{" or line[:1] in ")]}" else f" {line}"
    return text + f"  # number {earlier + 1} of its like" * bool(earlier)


def kinds_of(error: BaseException) -> list[str]:
    """The names of an exception's class and of its bases."""
    return [kind.__name__ for kind in type(error).__mro__[:-2]] or ["BaseException"]


def message_of(error: object) -> str:
    try:
        return str(error)[:_LONGEST_RECORDED]
    except Exception:
        return "(its message cannot be printed)"


def _is_assertion(error: BaseException) -> bool:
    is_pytest_fail = kinds_of(error)[:2] == ["Failed", "OutcomeException"]
    return isinstance(error, AssertionError) or is_pytest_fail


def traceback_of(error: BaseException) -> str:
    """As Python would print it, from the first frame that is not the test runner's."""
    import traceback

    entry = error.__traceback__
    while entry and str(entry.tb_frame.f_globals.get("__name__")).startswith(("_pytest", "pluggy")):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry))[-_LONGEST_TRACEBACK:]
