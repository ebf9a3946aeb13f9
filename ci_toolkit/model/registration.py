"""What one marker call says."""

from typing import Any

from msgspec import Struct


class Registration(Struct, frozen=True):
    file: str
    line: int
    backend: str
    suite: str
    est_time: float
    nightly: bool = False
    disabled: str | None = None
    disabled_on_runners: tuple[str, ...] = ()
    disabled_on_runners_reason: str | None = None
    #: Every other argument: `stage`, `runner_config`, and those we do not know.
    extra: dict[str, Any] = {}
    #: Where each argument's value lies in the file, as (start, end) in bytes.
    spans: dict[str, tuple[int, int]] = {}
