"""The choice of experiments, with no process: a test that fails at random gets no other cause."""

import random
from collections import Counter
from itertools import count

import pytest

from ci_toolkit.triage.findings import Outcome, OutOfTime, Seen, Setting
from ci_toolkit.triage.inquiry import FailedTest, Inquiry


class Line:
    """Commits in a row, after the base 0."""

    is_dirty, looks_back, bases, obstacle = False, False, ("0",), ""

    def __init__(self, length):
        self.head = str(length)

    def undoing(self, commit):
        return []

    def is_cut(self, commit):
        return False

    def between(self, bad, good):
        low = max(map(int, good))
        return sorted(
            map(str, range(low + 1, int(bad) + 1)), key=lambda n: abs(2 * int(n) - low - int(bad))
        )

    def parents(self, commit):
        return [str(int(commit) - 1)]


def inquire(fails, suspects=(), length=64, elsewhere=("1",)):
    runs, before = count(), tuple(map(str, range(200)))
    failure = FailedTest("t", "", Setting(None, ("0",)), lambda: before, elsewhere, str)

    def run(setting):
        return Outcome(Seen.FAILURE if fails(setting, next(runs)) else Seen.PASS)

    return Inquiry(failure, run, Line(length), lambda text: None, suspects).conclude(), next(runs)


@pytest.mark.parametrize("length", [1, 4, 64])
@pytest.mark.parametrize("rate", [0.2, 0.35, 0.5])
def test_a_random_failure_is_hardly_ever_given_another_cause(rate, length):
    chance = random.Random(1)
    found = (inquire(lambda *_: chance.random() < rate, (), length, ())[0] for _ in range(4000))
    causes = Counter(finding.cause for finding in found)
    assert causes["flaky"] > 3900 and causes.total() - causes["flaky"] - causes["unknown"] <= 8


def test_a_commit_between_two_others_takes_12_runs_and_the_base_is_the_third():
    tried = []

    def fails(setting, number):
        tried.append(setting.commit)
        return int(setting.commit or 3) >= 2

    finding, runs = inquire(fails, length=3, elsewhere=())
    assert (finding.commit, runs, tried[:3]) == ("2", 12, [None, "3", "0"])


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_nor_is_one_that_comes_in_turns(period):
    for phase in range(period):
        assert inquire(lambda _, number, p=phase: number % period == p)[0].cause == "flaky"


def test_every_culprit_and_every_spoiler_is_found_within_25_runs():
    for n in range(1, 65):
        finding, runs = inquire(lambda setting, _, n=n: int(setting.commit or 64) >= n)
        assert finding.commit == str(n) and runs <= 25
        assert inquire(lambda setting, _, n=n: int(setting.commit or 64) >= n, [str(n)])[1] <= 19
    for n in map(str, range(200)):
        finding, runs = inquire(lambda setting, _, n=n: n in (setting.after or ()))
        assert finding.after == n and runs <= 25


def test_two_spoilers_that_are_both_needed_are_not_blamed_on_one():
    assert (
        inquire(lambda setting, _: {"3", "150"} <= {*(setting.after or ())})[0].cause == "unknown"
    )


@pytest.mark.parametrize(
    ("runs", "last"),
    [
        (2, "it fails alone too, so no other test is needed for that"),
        (6, "it began in one of 16 commits, of which 48 is last"),
        (12, "the suspect is 40, but that is not confirmed"),
    ],
)
def test_when_the_time_is_up_it_says_how_far_it_has_come(runs, last):
    def fails(setting, number):
        if number == runs:
            raise OutOfTime("no time")
        return int(setting.commit or 64) >= 40

    finding, _ = inquire(fails)
    assert (finding.cause, finding.commit, finding.evidence[-1]) == ("unknown", None, last)
