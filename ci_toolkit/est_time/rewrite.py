"""Changes the bytes of an estimate, and no others."""

from collections.abc import Mapping

from ci_toolkit.model.errors import FindingsError
from ci_toolkit.registry.markers import read_markers


def rewritten(file: str, data: bytes, estimates: Mapping[tuple[str, str], float]) -> bytes:
    """The source with a new estimate for each given (suite, backend).

    The places are found afresh, since the file may have been edited while logs were fetched.
    """
    registrations, findings = read_markers(file, data)
    if findings:
        raise FindingsError(findings)
    for registration in reversed(registrations):
        new = estimates.get((registration.suite, registration.backend), registration.est_time)
        if new != registration.est_time:
            start, end = registration.spans["est_time"]
            data = data[:start] + str(new).encode() + data[end:]
    return data
