"""What `check` looks for, and its one repair."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ci_toolkit.adopt.reach import parsed, unreached
from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.kinds.lanes.items import expected_files
from ci_toolkit.kinds.suites.jobs import time_limit
from ci_toolkit.model.config import Config, Registry, task_name
from ci_toolkit.model.errors import Finding, InputError, nearest
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry import Scan
from ci_toolkit.registry.candidates import candidate_files
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import read_bytes, read_text


def lint(config: Config, found: Scan) -> list[Finding]:
    live = [r for r in found.registrations if r.disabled is None]
    files = dict.fromkeys(r.file for r in live)
    return sorted(
        [
            *found.findings,
            *replace(found, unregistered=run_by_nothing(config, found)).unregistered_findings(),
            *_stale_quarantine(config),
            *(
                finding
                for file in files
                for finding in unreached(file, read_bytes(config.root / file))
            ),
            *_over_the_limit(config, live),
            *_in_no_workflow(config, live),
            *(() if found.findings else _settings_for_nothing(config, found.registrations)),
        ]
    )


def run_by_nothing(config: Config, found: Scan) -> list[str]:
    """The unregistered test files that no lane has either."""
    in_lanes: set[str] = set()
    for lane in config.settings.lanes.values() if found.unregistered else ():
        with suppress(InputError):  # Running the lane says which of its paths is wrong.
            files = () if lane.template else expected_files(lane, config.root)
            in_lanes.update(os.path.normpath(f"{lane.cwd}/{file}") for file in files)
    return [file for file in found.unregistered if file not in in_lanes]


def registered(data: bytes, backend: str, suite: str, est_time: int) -> bytes | None:
    """The source with a marker below its leading imports; None where it cannot be parsed."""
    if not (module := parsed(data)):
        return None
    lines = data.splitlines(keepends=True)
    after = 0
    for position, statement in enumerate(module.body):
        docstring = position == 0 and ast.get_docstring(module) is not None
        if not docstring and not isinstance(statement, ast.Import | ast.ImportFrom):
            decorators = getattr(statement, "decorator_list", [])
            after = after or min(node.lineno for node in (statement, *decorators)) - 1
            break
        after = statement.end_lineno or after
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    cut = after if module.body else len(lines)
    head, rest = b"".join(lines[:cut]), b"".join(lines[cut:])
    if not head and data.startswith(b"\xef\xbb\xbf"):
        head, rest = data[:3], data[3:]
    elif head and not head.endswith((b"\n", b"\r")):
        head += newline
    marker = f"register_{backend}_ci"
    added = [
        "",
        f"from ci_toolkit import {marker}",
        "",
        f"{marker}(est_time={est_time}, suite={suite!a})",
        "",
    ]
    return head + newline.join(line.encode() for line in added[0 if after else 1 :]) + rest


def _stale_quarantine(config: Config) -> Iterator[Finding]:
    for entry in config.settings.quarantine:
        assert config.file
        line = read_text(config.file).partition(entry.test)[0].count("\n") + 1
        place, path = (shown(config.file, config.root), line), entry.test.partition("::")[0]
        if entry.has_expired():
            problem = f"the quarantine of {entry.test} ended on {entry.until}."
            yield Finding(*place, problem, "Remove the entry, or move its `until`.")
        is_pattern = "*" in path or "?" in path
        files = candidate_files(config.root, Registry()) if is_pattern else ()
        if not (config.root / path).exists() and not any(map(matcher((path,)), files)):
            problem = f"the quarantine names {entry.test}, but there is no {path}."
            yield Finding(*place, problem, "Remove the entry, or name the file from the root.")


def _over_the_limit(config: Config, live: Sequence[Registration]) -> Iterator[Finding]:
    for r in live:
        if r.est_time > (limit := time_limit(config.settings.suite(r.suite), r.est_time)):
            problem = (
                f"its estimate, {r.est_time:g} s, is over {r.suite}'s time limit of {limit:g} s."
            )
            yield Finding(
                r.file, r.line, problem, "Raise the suite's `timeout`, or split the file."
            )


def _in_no_workflow(config: Config, live: Sequence[Registration]) -> Iterator[Finding]:
    workflows = [
        p for p in sorted(config.root.glob(".github/workflows/*")) if p.suffix in (".yml", ".yaml")
    ]
    text = re.sub(r"(?m)(^|\s)#.*", "", "\n".join(map(read_text, workflows)))
    firsts = {r.suite: r for r in reversed(live)}
    for suite, r in firsts.items() if workflows else ():
        spellings = "|".join(
            map(re.escape, (suite, task_name(suite), task_name(suite).replace("-", "_")))
        )
        if not re.search(rf"(?<![\w-])(?:{spellings})(?![\w-])", text):
            fix = "Add a job for it (`ci-toolkit workflow` writes one), or correct the name."
            yield Finding(r.file, r.line, f"no workflow runs the suite {suite!r}.", fix)


def _settings_for_nothing(
    config: Config, registrations: Sequence[Registration]
) -> Iterator[Finding]:
    known = {r.suite for r in registrations if r.suite}
    for name in config.settings.suites.keys() - known:
        if config.file:
            line = read_text(config.file).partition(name)[0].count("\n") + 1
            problem = f"no file is registered in the suite {name!r}, so its settings do nothing."
            yield Finding(shown(config.file, config.root), line, problem, nearest(name, known))
