"""The flags that `lane` and `pytest` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click

from ci_toolkit.commands import options
from ci_toolkit.model.config import Lane
from ci_toolkit.model.errors import InputError

_SPREAD_KEYS = (
    "jobs",
    "test_timeout",
    "enable_retry",
    "locks",
    "exclusive",
    "reuse",
    "split_files",
)
_SPREAD_FLAGS = (*_SPREAD_KEYS, "devices_per_worker", "failed", "failed_from", "reuse_audit")


class LaneFlags(NamedTuple):
    """The flags of `lane` and `pytest` that do not stand for a config key."""

    part: str | None
    device_ids: str | None
    failed: bool
    failed_from: Path | None
    interactive: bool
    durations_file: Path | None
    store: bool
    reuse_audit: bool

    @classmethod
    def taken_from(cls, flags: dict[str, Any]) -> "LaneFlags":
        return cls(*map(flags.pop, cls._fields))


lane_flags = options.together(
    options.part,
    options.setting(
        "--split-files/--no-split-files", help="Cut a file that is longer than a part, by test."
    ),
    options.device_ids,
    options.setting(
        "--devices-per-worker", type=int, help="The devices for each pytest worker.  [default: 1]"
    ),
    options.setting("--jobs", type=int, help="Start at most this many pytest workers."),
    options.setting("--test-timeout", type=float, help="The time limit for each test, in seconds."),
    options.retry,
    options.reuse,
    options.compile_cache,
    options.failed,
    options.failed_from,
    options.interactive,
    options.durations_file,
    click.option(
        *("--store-durations", "store"),
        is_flag=True,
        help="Write the measured times to the durations file, which balances the parts.",
    ),
    options.lease_timeout,
    options.unrun_and_exit_wait,
)


def configured(name: str, lane: Lane, flags: Mapping[str, Any]) -> Lane:
    """The lane with the flags in place of its keys."""
    keys = dict(flags, devices=flags["devices_per_worker"])
    del keys["devices_per_worker"]
    if lane.spread if keys.get("spread") is None else keys["spread"]:
        return options.override(lane, keys)
    # A variable such as CI_TOOLKIT_JOBS may be set for a whole workflow, and meant for its suites.
    typed = [name for name in _SPREAD_FLAGS if name in options.typed_flags()]
    if keys.get("spread") is None:
        typed += (key for key in _SPREAD_KEYS if getattr(lane, key) != getattr(Lane(), key))
    if typed:
        raise InputError(
            f"lane {name} is one pytest process, so {typed[0]} would do nothing. "
            "Add --spread, or set spread = true."
        )
    return options.override(
        lane, {key: keys[key] for key in keys if key not in (*_SPREAD_FLAGS, "devices")}
    )
