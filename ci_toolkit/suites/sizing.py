"""Finds the fewest parts that meet a target time. Pure."""

import math
import re
from collections.abc import Sequence

from ci_toolkit.model.config import Suite
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.registration import Registration
from ci_toolkit.partition import Plan
from ci_toolkit.partition.balance import longest_first
from ci_toolkit.plan import split
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.services.github import MATRIX_LIMIT
from ci_toolkit.suites.items import SuiteFiles

_NUMBER = r"(\d{1,9}(?:\.\d+)?)"


def seconds_in(text: str | float) -> float:
    if not isinstance(text, str):
        return text
    found = re.fullmatch(rf"(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s?)?", text.strip())
    hours, minutes, rest = map(float, found.groups("0")) if found else (0, 0, 0)
    seconds = 3600 * hours + 60 * minutes + rest
    if not seconds:
        raise InputError(f"{text!r} is not a target time. Write it as 1200, 20m or 1h30m.")
    return seconds


def fewest_parts(files: SuiteFiles, suite: Suite, target: float) -> tuple[Plan, list[str]]:
    """The plan, and warnings. A file that alone exceeds the target sets its own part's limit."""
    at_once, items = files_at_once(suite), files.items()
    live = {id: r for id, r in files.by_id.items() if r.disabled is None}
    warnings = [
        f"{id} alone takes {r.est_time:g} s, which is over the target of {target:g} s."
        for id, r in live.items()
        if r.est_time > target
    ]
    least = math.ceil(sum(min(r.est_time, target) for r in live.values()) / (at_once * target))
    for count in range(min(max(least, 1), MATRIX_LIMIT), MATRIX_LIMIT + 1):
        plan = split(items, count)
        parts = ([live[id] for id in ids if id in live] for ids in plan.parts.values())
        if all(
            wall_time(p, suite, at_once) <= max(target, p[0].est_time) + 1e-6 for p in parts if p
        ):
            return plan, warnings
    return plan, [*warnings, f"even {MATRIX_LIMIT} parts, the most in a matrix, miss the target."]


def wall_time(files: Sequence[Registration], suite: Suite, at_once: int) -> float:
    """The estimated wall time of one part on one host. `files` are longest first."""
    alone = file_matcher(suite.exclusive)
    shared = [file for file in files if not alone(file.file)]
    weights = [round(file.est_time * 1000) for file in shared]
    side_by_side = (
        max(sum(weights[n] for n in row) for row in longest_first(weights, at_once)) / 1000
    )
    locks = map(file_matcher, suite.locks.values())
    in_a_row = [sum(file.est_time for file in shared if locked(file.file)) for locked in locks]
    return max([side_by_side, *in_a_row]) + sum(file.est_time for file in files if alone(file.file))


def files_at_once(suite: Suite) -> int:
    if not suite.devices:
        return suite.jobs or 1
    at_once = max(suite.devices_per_host // suite.devices, 1) * suite.jobs_per_device
    return min(at_once, suite.jobs or at_once)
