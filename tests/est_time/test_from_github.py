import contextlib
import time

import pytest

from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.services.github import client
from ci_toolkit.services.github.address import find_address
from tests.harness import TASKS
from tests.stand_ins.github import TOKEN, GitHub, actions_log


@pytest.fixture
def github(repo):
    with contextlib.closing(GitHub()) as server:
        repo.env |= {"GITHUB_API_URL": server.url, "GH_TOKEN": TOKEN}
        repo.git("remote", "add", "origin", "git@github.com:o/r.git")
        repo.register("test/a.py", backend="cuda", est=10)
        yield server


def took(seconds, file="a.py", more=""):
    return actions_log(
        f"\x1b[1mfilename='/home/runner/work/r/r/test/{file}', elapsed={seconds}, estimated_time=1{more}\x1b[0m"
    )


def estimates(repo):
    return {(entry["file"], entry["suite"]): entry["est_time"] for entry in repo.json("list")}


def test_invoke_updates_through_pages_faults_and_a_rate_limit(repo, github):
    repo.write("tasks.py", TASKS)
    repo.register("test/b.py", "register_amd_ci(7, 't')", backend="cuda", est=7)
    ids = []
    for seconds in (100, 120, 500):
        filler = [(f"lint ({n})", "success", b"") for n in range(110)]
        ids.append(
            github.add_run(
                *filler,
                ("call / s (2, h100)", "success", took(seconds)),
                ("t", "success", took(33, "b.py")),
            )[-2:]
        )
    (expired,) = github.add_run(("s (0)", "success", took(9999)))
    github.add_run(
        ("s", "failure", took(9999)),
        ("s", "cancelled", took(9999)),
        ("s-health", "success", took(9999)),
    )
    github.add_run(("s", "success", took(9999)), branch="other")
    github.faults = {
        expired: [410],
        ids[0][0]: [502, 500],
        ids[1][0]: ["drop"],
        ids[2][0]: [(403, {"retry-after": 1})],
    }
    output = repo.cli("update-est-times", program="invoke")
    assert estimates(repo) == {
        ("test/a.py", "s"): 120,
        ("test/b.py", "s"): 7,
        ("test/b.py", "t"): 33,
    }
    assert f"1 log(s) could not be read, as the log has expired: s (0) ({expired})" in output
    assert (
        "waiting 1 s" in output and "jobs that name no suite (see [est_times] jobs): lint" in output
    )
    assert "much slower: test/a.py" in output
    assert TOKEN not in output and "sig=" not in output
    assert {token for *_, token in github.log_requests} == {None}
    asked = [at for at, path, _ in github.api_requests if f"/{ids[2][0]}/logs" in path]
    assert asked[1] - asked[0] >= 1

    github.add_run(
        ("s", "failure", took(130, more=", suite='s', backend='cuda', status='passed', run='x'"))
    )
    github.api_requests.clear()
    repo.cli("update-est-times", "--repo", "o/r", "--workflow", "pr-test.yml")
    assert sum(path.endswith("/logs") for _, path, _ in github.api_requests) == 1
    assert estimates(repo)["test/a.py", "s"] == 125


def test_max_runs_counts_only_usable_runs_and_a_full_window_ends_the_search(repo, github):
    for seconds in [900] * 20 + [20, 30, 40]:
        github.add_run(("s", "success", took(seconds)))
        github.add_run(("check-changes", "success", b""), ("s", None, b""))
    repo.cli("update-est-times", "--repo", "o/old-name", "--max-runs", "3")
    assert estimates(repo)["test/a.py", "s"] == 30
    github.log_requests.clear()
    repo.cli("update-est-times", "--window", "3")
    assert len(github.log_requests) <= 4


def test_a_long_rate_limit_ends_the_search_and_keeps_what_was_read(repo, github):
    limit = (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) + 3000})
    (oldest,) = github.add_run(("s", "success", took(50)))
    for _ in range(5):
        github.add_run(("s", "success", took(50)))
    github.faults[oldest] = [limit]
    assert "rate limit holds for another" in repo.cli("update-est-times")
    assert estimates(repo)["test/a.py", "s"] == 50


def test_a_limit_with_no_end_is_waited_for_longer_each_time(github, monkeypatch):
    monkeypatch.setattr(client, "FIRST_LIMIT_WAIT", 0.01)
    (job,) = github.add_run(("s", "success", b"log"))
    github.faults[job] = [429] * 9
    api = client.Client(github.url, TOKEN, 900, lambda text: None)
    with pytest.raises(HostError, match="rate limit"):
        api.get(f"{github.url}/repos/o/r/actions/jobs/{job}/logs", lambda reply: reply.text)
    times = [at for at, *_ in github.api_requests]
    assert len(times) == 5 and times[4] - times[3] >= 0.08


@pytest.mark.parametrize(
    ("arguments", "env", "status", "words"),
    [
        ([], {}, 3, "needs read access to Actions"),
        ([], {"GH_TOKEN": "wrong"}, 3, "401"),
        (["--repo", "o/private"], {}, 3, "404"),
        (["--workflow", "PR Tests"], {}, 2, "Did you mean `PR Test`?"),
        (["--event", "push"], {}, 3, "Check --workflow"),
    ],
)
def test_when_nothing_can_be_read_it_says_why(repo, github, arguments, env, status, words):
    (job,) = github.add_run(("s", "success", took(50)))
    github.faults[job] = [403]
    assert words in repo.cli("update-est-times", *arguments, env=env, status=status)


def test_the_token_may_come_from_gh(repo, github):
    github.add_run(("s", "success", took(50)))
    repo.tool("gh", "#!/bin/sh\nexit 1")
    assert "Set GH_TOKEN" in repo.cli("update-est-times", env={"GH_TOKEN": ""}, status=3)
    repo.tool("gh", f'#!/bin/sh\n[ "$1 $2" = "auth token" ] && echo {TOKEN}')
    assert "read 1 log" in repo.cli("update-est-times", env={"GH_TOKEN": ""})


@pytest.mark.parametrize(
    ("remote", "api"),
    [
        ("https://user:pw@github.com/o/r.git", "https://api.github.com"),
        ("ssh://git@github.example.test:2222/o/r", "https://github.example.test/api/v3"),
        ("git@github-work:o/r.git", "https://api.github.com"),
        ("git@forge.example.test:o/r.git", None),
    ],
)
def test_the_origin_names_the_api(repo, remote, api):
    repo.git("remote", "add", "origin", remote)
    if api:
        assert find_address(None, repo.root, {}) == (api, "o/r")
    else:
        with pytest.raises(InputError, match="GH_HOST"):
            find_address(None, repo.root, {})
