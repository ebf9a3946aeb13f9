import pytest

from ci_toolkit.commands import SUMMARIES

PIPELINE = "[pipelines.p]\nexamples = ['ex']\nsteps = [{kind = 'run', command = 'true'}]\n"


@pytest.mark.parametrize(
    ("config", "command", "warning"),
    [
        ("[lanes.u]\nrestart_on = ['x']", "lane u", "`restart_on` in [lanes.u] has no effect without `spread`"),
        ("[lanes.t]\njobs_per_device = 2\n[lanes.u]\nextends = 't'", "lane u", "`jobs_per_device` in [lanes.u]"),
        ("[lanes.u]", "lane u --max-attempts 3", "--max-attempts has no effect without --enable-retry"),
        ("[lanes.u]", "lane u --devices 0", "--devices has no effect in a lane without `devices`"),
        ("", "pytest --retry-wait-seconds 1", "--retry-wait-seconds has no effect without --enable-retry"),
        ("[lanes.pytest]\nspread = true\nrestart_on = ['x']\nreuse = 'traced'", "pytest", None),
        (f"{PIPELINE}reuse = 'traced'", "pipeline p", "`reuse` in [pipelines.p]"),
        ("[suites.s]\nfast_exit = true", "run s", "`fast_exit` in [suites.s] has no effect without `preload`"),
        ("[suites.s]\nmax_sharers = 2", "run s", "`max_sharers` in [suites.s]"),
        ("", "run s --retry-timeouts", "--retry-timeouts has no effect without --enable-retry"),
        ("[lanes.u]\nrestart_on = ['x']", "lane u --spread", None),
        ("[suites.s]\nfast_exit = true", "run s --preload json", None),
        ("[suites.s]\njobs_per_device = 2\nmax_attempts = 3", "run s", None),
        ("[defaults]\nfast_exit = true", "run s --enable-retry --max-attempts 3", None),
        ("", "pytest --reuse exact", None),
    ],
)  # fmt: skip
def test_a_key_or_flag_that_does_nothing_gives_a_warning(repo, config, command, warning):
    repo.register("test_a.py")
    repo.write("ex/keep", "")
    repo.write("ci.toml", config)
    # A variable may be set for a whole workflow, and meant for another of its jobs.
    output = repo.dispatch(*command.split(), "--dry-run", env={"CI_TOOLKIT_MAX_ATTEMPTS": "4"})
    warnings = [line for line in output.splitlines() if "no effect" in line]
    assert [line.startswith(f"warning: {warning}") for line in warnings] == [True] * bool(warning)


def test_help_shows_no_alias(repo):
    shown = {name: repo.dispatch(name, "--help") for name in SUMMARIES}
    for alias in ("--hw", "--partition-model-file", "--auto-partition"):
        assert not any(alias in text for text in shown.values())
    assert "--device BACKEND" in shown["run"] and "--backend" not in shown["run"]
