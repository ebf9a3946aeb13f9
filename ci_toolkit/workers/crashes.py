"""Describes a worker that ended in the middle of a test or an import. Pure."""

import re

from ci_toolkit.model.result import LONGEST_MESSAGE, Cause, Status, Verdict

_STACK = re.compile(
    r"(?:Current thread 0x|Thread 0x|Stack \().*most recent call first.*(?:\n  .*)+"
)
#: How Python begins the stacks that it logs as it dies.
STACK_START = re.compile(rb"Fatal Python error|(?:Current t|T)hread 0x|Stack \(most recent")


def as_crash(verdict: Verdict, when: str = "") -> Verdict:
    """Such a process has failed, whatever its exit status."""
    if verdict.status is Status.TIMEOUT:
        return verdict._replace(reason=verdict.reason + when)
    killed = verdict.cause in (Cause.CRASH, Cause.OUT_OF_MEMORY)
    cause = verdict.cause if killed else Cause.UNFINISHED
    return Verdict(Status.FAILED, cause, f"pytest ended{when}: {verdict.reason}")


def before_stack(output: bytes | bytearray) -> str:
    """The failure's message has the part of the stack that matters."""
    found = STACK_START.search(output)
    return output[: found.start() if found else None].decode(errors="replace")


def with_stack(reason: str, output: str, file: str) -> str:
    """The reason, and the stack that the dying process logged, down to the test's own frame."""
    name = file.rpartition("/")[2]
    lines = max(_STACK.findall(output), key=lambda stack: name in stack, default="").splitlines()
    in_file = [number for number, line in enumerate(lines) if name in line]
    return "\n".join([reason, *(lines[: in_file[-1] + 1] if in_file else lines)])[:LONGEST_MESSAGE]
