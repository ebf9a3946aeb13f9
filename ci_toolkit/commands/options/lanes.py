"""The flags that `lane` and `pytest` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click
from msgspec.structs import replace

from ci_toolkit.commands import options
from ci_toolkit.lanes.by_test import BY_TEST, ONLY_SPREAD, asked_for, needs_spread, why_not_by_test
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model.config import Lane
from ci_toolkit.model.errors import InputError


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


def configured(run: LaneRun, flags: Mapping[str, Any], root: Path) -> LaneRun:
    """The run with the flags in place of its lane's keys."""
    lane, keys = run.lane, dict(flags, devices=flags["devices_per_worker"])
    del keys["devices_per_worker"]
    typed = options.typed_flags()
    if lane.spread if keys.get("spread") is None else keys["spread"]:
        asking, lane = ["spread"], options.override(lane, keys)
    else:
        if keys.get("spread") is not None:  # --no-spread sets the lane's own keys aside.
            own = asked_for(lane, (*BY_TEST, *ONLY_SPREAD))
            lane = replace(lane, **{key: getattr(Lane(), key) for key in own})
        if wrong := asked_for(lane, ONLY_SPREAD, typed):
            raise InputError(needs_spread(run.name, wrong[0]))
        # A variable such as CI_TOOLKIT_JOBS may be set for a whole workflow, and meant for suites.
        unused = (*ONLY_SPREAD, "devices", *(() if asked_for(lane, BY_TEST, typed) else BY_TEST))
        lane = options.override(lane, {key: keys[key] for key in keys if key not in unused})
        # A flag may also have switched a key off.
        asking = asked_for(lane, BY_TEST, typed.keys() - Lane.__struct_fields__)
    for key in asking[:1]:
        if why := why_not_by_test(run.name, lane, root, typed.get(key, key), run.pytest_args):
            raise InputError(why)
    return replace(run, lane=lane, by_test=bool(asking))
