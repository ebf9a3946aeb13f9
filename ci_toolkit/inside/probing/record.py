"""Takes the probe's settings, and writes its report: one Python literal a line, as things happen.

("began",)                   the interpreter has come as far as the file
("session", FRAMEWORK)       a test session begins
("test", ID)                 a test begins
("case", ID, TEST, STATUS, …)     the fields of `messages.CaseEnded`; TEST is PATH::NAMES
("dropped", ID)              a test has ended with no outcome
("stopped-early",)           the session left tests out because one had failed
("warning", TEXT)
("secrets", VALUES)          in variables that the toolkit has not seen, as from a .env file
("end", EXIT STATUS)         the session came to its end
("returned", EXIT STATUS)    what pytest.main() gave back
("uncaught", EXCEPTIONS), ("module-skipped", REASON)
("unrun", TESTS)             defined, and started by nothing
("cannot-run", TESTS)        those of them that are surely tests, and were surely meant to run
("subtest-skipped",), ("teardown-failed",)
("needs-free-memory",)       it asked how much of the device is free, or ran out and went on
("framework", VIEW, BUILD, TIME)     what one has done with the accelerator, and when we asked
("ties", NAMES, NEEDED)      pytest-dependency's tests here, and those needed from elsewhere
("session-failed", REASON)   a plugin has set the exit status
("idle-main",)               the file's __main__ block did nothing
("exit-wait", SECONDS)       the tests have ended and the process must exit; 0 takes that back
("other-parts",)             this part of a lane has no test, but the lane has
("lock", PATH)               it was waiting for this lock file when it was stopped
("coverage", SETTINGS)       what pytest-cov was asked for, which is left to the whole suite
("junit",)                   pytest runs without the probe, and writes JUnit beside this file
("field", NAME, VALUE)       for the job's result
("verdict", STATUS, CAUSE, REASON)     from our own helpers

EXCEPTIONS is a list of (class names, message), as `failures.chain_of` gives it.
"""

from __future__ import annotations

import os

from ci_toolkit.inside.probing.settings import SETTINGS_VARIABLE, ProbeSettings, settings_in

VARIABLE = "CI_TOOLKIT_PROBE"
#: For each xdist worker, the variables that name its own devices and ports, as JSON.
SHARES_VARIABLE = "CI_TOOLKIT_SHARES"

settings = ProbeSettings()
path: str | None = None
#: The process that writes the report.
pid = 0
_known_variables: dict[str, str] = {}


class Os:
    """Tests patch these in `os`, and pyfakefs also replaces them in every module's globals."""

    open, read, write, close, getpid = os.open, os.read, os.write, os.close, os.getpid
    APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT


def begin() -> None:
    """Takes our variables out of the environment, so that tests do not inherit them."""
    global path, pid, settings
    path, pid, settings = os.environ.pop(VARIABLE, None), os.getpid(), settings_in(os.environ)
    os.environ.pop(SETTINGS_VARIABLE, None)
    if settings.in_container:  # The image and its set-up have variables of their own.
        write_new_secrets()
    _known_variables.update(os.environ)


def write_new_secrets() -> None:
    if new := {name: v for name, v in os.environ.items() if _known_variables.get(name) != v}:
        from ci_toolkit.inside.masking.secrets import secrets_in

        _known_variables.update(new)
        if secrets := secrets_in(new):
            write("secrets", list(secrets))


def write(*fields: object) -> None:
    if path:
        # Opened each time, because some tests close every descriptor.
        descriptor = Os.open(path, Os.APPEND, 0o666)
        try:
            Os.write(descriptor, f"{fields!a}\n".encode())
        finally:
            Os.close(descriptor)
