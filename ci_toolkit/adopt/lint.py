"""What `check` looks for."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import filterfalse

from msgspec.structs import replace

from ci_toolkit.adopt.hazards import find_kills
from ci_toolkit.adopt.imports import Repository
from ci_toolkit.adopt.reach import unreached
from ci_toolkit.adopt.shortening import areas_of
from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.lanes.by_test import why_refused
from ci_toolkit.lanes.items import files_if_known
from ci_toolkit.model.config import Config, Lane, Registry, task_name
from ci_toolkit.model.errors import Finding, nearest
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry import Scan
from ci_toolkit.registry.arguments import KNOWN_ARGUMENTS
from ci_toolkit.registry.candidates import candidate_files
from ci_toolkit.repo.git import listed_files
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import read_bytes, read_text
from ci_toolkit.services.workflows.present import without_comments, workflow_texts
from ci_toolkit.suites.jobs import time_limit

_ARGUMENTS = (*KNOWN_ARGUMENTS, "labels", "in_process_group")
#: A name that an expression or a variable completes is not judged.
_NAME = r"""["']?(\w[\w.-]*)(?=["']?(?:\s|;|$))"""
_PROGRAM = re.compile(r"[\w./-]+\.py\b|(?<= -m )\w+\.[\w.]+|\bci.toolkit\b|\bnox\b|\binvoke\b")
_DEFINITION = re.compile(rb"(?m)^(?:def|class) ")
_SIGN_OF_A_TEST = re.compile(rb"(?mi)\bdef test|^class .*test|^test|__main__|^assert\b|^[\w.]+\(")
_NAMES_A_SUITE = re.compile(rf"(?:--suite[ =]+|ci-toolkit +(?:run|plan) +){_NAME}")
_NAMES_A_SESSION = re.compile(rf"(?:--suite[ =]+|ci-toolkit +(?:run|plan) +|exec nox -s ){_NAME}")


def lint(config: Config, found: Scan) -> dict[str, list[Finding]]:
    """The findings by their kind. The smallest groups come first, so that none is buried."""
    live = [r for r in found.registrations if r.disabled is None]
    sources = (
        (file, read_bytes(config.root / file)) for file in dict.fromkeys(r.file for r in live)
    )
    workflows = workflow_texts(config.root)
    groups: dict[str, Iterable[Finding]] = {
        "unreadable-registration": found.findings,
        "misspelled-argument": _near_misses(found.registrations),
        "unregistered-file": _in_no_suite_or_lane(config, found),
        "unreached-test": (finding for source in sources for finding in unreached(*source)),
        "kills-by-name": _kills_by_name(config, found, live),
        "over-the-time-limit": _over_the_limit(config, live),
        "suite-in-no-workflow": _in_no_workflow(workflows, config, live),
        "stale-quarantine": _stale_quarantine(config),
        "lane-cannot-run": _refused_lanes(config),
    }
    # An unreadable registration may be the very one that these two miss.
    if not found.findings:
        groups["suite-without-files"] = _for_nothing(workflows, config, found.registrations)
        groups["unused-settings"] = _settings_for_nothing(config, found.registrations)
    listed = {kind: own for kind, findings in groups.items() if (own := sorted(findings))}
    return dict(sorted(listed.items(), key=lambda group: (len(group[1]), group[1][0])))


def runs_nowhere(
    config: Config, found: Scan, groups: Mapping[str, Sequence[Finding]]
) -> Iterator[Finding]:
    """The findings that surely mean a test that no job runs."""
    yield from groups.get("suite-in-no-workflow", ())
    # The tests of a tool or of a vendored package are nobody's oversight.
    tops = {_top_folder(r.file) for r in found.registrations}
    for finding in groups.get("unregistered-file", ()) if tops else ():
        is_among_them = config.settings.registry.paths or _top_folder(finding.file) in tops
        if is_among_them and not _only_helps(config, finding.file):
            yield finding


def _only_helps(config: Config, file: str) -> bool:
    """Helpers are often named like tests, as test_utils.py is."""
    source = read_bytes(config.root / file)
    return bool(_DEFINITION.search(source) and not _SIGN_OF_A_TEST.search(source))


def _top_folder(file: str) -> str:
    return os.path.dirname(file).partition("/")[0]


def _is_plain_pytest(config: Config, found: Scan) -> bool:
    """Nothing says that this repository registers its tests, so `ci-toolkit pytest` runs them."""
    settings = config.settings
    has_tables = settings.lanes or settings.suites or settings.registry != Registry()
    return not (found.registrations or found.findings or has_tables)


def _kills_by_name(config: Config, found: Scan, live: Sequence[Registration]) -> Iterator[Finding]:
    """Finds the files that would end the processes of a test that runs beside them."""
    settings, tables = config.settings, dict[str, str]()
    suites = {name: settings.suite(name) for name in {r.suite for r in live}}
    is_exclusive = {name: file_matcher(suite.exclusive) for name, suite in suites.items()}
    for r in live:
        suite = suites[r.suite]
        shares = suite.devices or suite.pack_by_memory or (suite.jobs or 1) > 1
        if shares and suite.jobs != 1 and not (suite.container or is_exclusive[r.suite](r.file)):
            tables[r.file] = f"the suite {r.suite}"
    for name, lane in settings.lanes.items():
        if lane.spread and lane.jobs != 1 and not (lane.template or lane.container):
            files = filterfalse(file_matcher(lane.exclusive), _files_of(lane, config))
            tables |= dict.fromkeys(files, f"[lanes.{name}]")
    if _is_plain_pytest(config, found):
        tables = dict.fromkeys(found.unregistered, "[lanes.pytest], with `spread = true`")
    kills = find_kills(Repository(config.root), tables) if tables else {}
    for file, (command, place) in {f: key for key, own in kills.items() for f in own}.items():
        problem = f"it reaches `{command}` at {place}, which would end the tests beside it too."
        yield Finding(file, 1, problem, f"Kill by pid, or add it to `exclusive` of {tables[file]}.")


def _files_of(lane: Lane, config: Config) -> list[str]:
    """The lane's files, named from the root."""
    files = () if lane.template else files_if_known(lane, config.root)
    return [os.path.normpath(f"{lane.cwd}/{file}") for file in files]


def _in_no_suite_or_lane(config: Config, found: Scan) -> list[Finding]:
    if _is_plain_pytest(config, found):
        return []
    files = run_by_nothing(config, found)
    if found.registrations or not config.settings.lanes:
        return replace(found, unregistered=files).unregistered_findings()
    fix = "Add it to a lane's `tests`, or list it in [registry] exclude."
    tests = (file for file in files if not _only_helps(config, file))
    return [Finding(file, 1, "no lane runs this test file.", fix) for file in tests]


def in_test_areas(config: Config, found: Scan) -> list[str]:
    """The unregistered test files in those parts of the tree where tests are registered."""
    areas = areas_of([r.file for r in found.registrations])
    if config.settings.registry.paths or not areas:
        return found.unregistered
    return [file for file in found.unregistered if file.startswith(tuple(f"{a}/" for a in areas))]


def run_by_nothing(config: Config, found: Scan) -> list[str]:
    """The unregistered test files that no lane runs either."""
    unregistered, in_lanes = in_test_areas(config, found), set[str]()
    for lane in config.settings.lanes.values() if unregistered else ():
        in_lanes.update(_files_of(lane, config))
    return [file for file in unregistered if file not in in_lanes]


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


def _refused_lanes(config: Config) -> Iterator[Finding]:
    for name, lane in config.settings.lanes.items():
        if config.file and not lane.template and (why := why_refused(name, lane, config.root)):
            line = read_text(config.file).partition(f"lanes.{name}")[0].count("\n") + 1
            problem, _, fix = why.rpartition(". ")
            yield Finding(shown(config.file, config.root), line, f"{problem}.", fix)


def _over_the_limit(config: Config, live: Sequence[Registration]) -> Iterator[Finding]:
    for r in live:
        if r.est_time > (limit := time_limit(config.settings.suite(r.suite), r.est_time)):
            problem = (
                f"its estimate, {r.est_time:g} s, is over {r.suite}'s time limit of {limit:g} s."
            )
            yield Finding(
                r.file, r.line, problem, "Raise the suite's `timeout`, or split the file."
            )


def _near_misses(registrations: Sequence[Registration]) -> Iterator[Finding]:
    for r in registrations:
        for name in r.extra.keys() - _ARGUMENTS:
            if close := difflib.get_close_matches(name.lower(), _ARGUMENTS, n=1, cutoff=0.8):
                problem = f"`{name}` is not an argument of a marker, so it does nothing."
                yield Finding(r.file, r.line, problem, f"Did you mean `{close[0]}`?")


def _in_no_workflow(
    workflows: Mapping[str, str], config: Config, live: Sequence[Registration]
) -> Iterator[Finding]:
    if not workflows:
        return
    # A workflow may hand the work to a pipeline that has YAML files of its own.
    tracked = listed_files(config.root, "*.yml", "*.yaml")
    others = (config.root / file for file in tracked if file not in workflows)
    texts = (without_comments(read_text(path)) for path in others if path.is_file())
    # The other words of our own workflow are no suites, though a mistyped name may be among them.
    own = workflows.get(config.settings.workflow.file, "")
    commands = re.findall(r"(?m)(?<=exec ).*$", own) if "CI_TOOLKIT_INSTALL" in own else [own]
    theirs = (text for file, text in workflows.items() if file != config.settings.workflow.file)
    text = "\n".join([*commands, *theirs, *texts])
    words = set(re.findall(r"[\w-]+", text))
    firsts = {r.suite: r for r in reversed(live)}
    for suite, r in firsts.items():
        spellings = {suite, task_name(suite), task_name(suite).replace("-", "_")}
        if words.isdisjoint(spellings) and (re.fullmatch(r"[\w-]+", suite) or suite not in text):
            fix = "Add a job for it (`ci-toolkit workflow` writes one), or correct the name."
            yield Finding(r.file, r.line, f"no workflow runs the suite {suite!r}.", fix)


def _for_nothing(
    workflows: Mapping[str, str], config: Config, registrations: Sequence[Registration]
) -> Iterator[Finding]:
    """Finds workflow lines that run a suite with no file.

    A nox session may be the user's own, so only those in the generated workflow are judged.
    """
    suites, settings = {r.suite for r in registrations if r.suite}, config.settings
    known = set(map(task_name, (*suites, *settings.lanes, *settings.pipelines, *settings.cloud)))
    mentions = []
    for file, text in workflows.items():
        for found in (
            _NAMES_A_SESSION if file == settings.workflow.file else _NAMES_A_SUITE
        ).finditer(text):
            command = text[max(found.start() - 1000, 0) : found.end()]
            program = ["", *_PROGRAM.findall(command)][-1]
            mentions.append((program, found[1], file, text.count("\n", 0, found.start(1)) + 1))
    # Where one script runs the registered suites, another that runs none has suites of its own.
    runners = {program for program, name, *_ in mentions if task_name(name) in known}
    for program, name, file, line in mentions:
        ours = program in runners or not runners or "." not in program
        if ours and task_name(name) not in known and not name.endswith(".py"):
            problem = f"it runs the suite {name!r}, in which no file is registered."
            yield Finding(file, line, problem, nearest(name, suites))


def _settings_for_nothing(
    config: Config, registrations: Sequence[Registration]
) -> Iterator[Finding]:
    known = {r.suite for r in registrations if r.suite}
    for name in config.settings.suites.keys() - known:
        if config.file and not any(fnmatchcase(suite, name) for suite in known):
            line = read_text(config.file).partition(name)[0].count("\n") + 1
            problem = f"no file is registered in the suite {name!r}, so its settings do nothing."
            fix = "Remove its table." if "*" in name else nearest(name, known)
            yield Finding(shown(config.file, config.root), line, problem, fix)
