"""Chooses the experiments for one failure, and concludes from them. It starts nothing itself.

Every cause but `flaky` rests on at least thirteen outcomes that agree with it, so a test that fails
at random gets another cause less than once in 2,000 times. Once a test has both passed and failed
in one setting, it is flaky.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ci_toolkit.triage.commits import GitCommits
from ci_toolkit.triage.findings import Cause, Seen, Setting, TriageFinding, Untrusted

#: Failures in a row before other causes are sought, and outcomes for each side of a cause.
_TO_GO_ON, _EACH_SIDE, _EACH_COMMIT = 6, 7, 4
#: A test that fails once in five runs shows that in this many, 99 times in 100.
_TO_SEE_A_FLAKE = 22


class FailedTest(NamedTuple):
    test: str
    #: As it failed, but with no test before it.
    alone: Setting
    before: tuple[str, ...]
    #: Other devices of the same model, or none.
    elsewhere: tuple[str, ...]
    #: Names devices as the console does.
    label: Callable[[tuple[str, ...]], str]


class _Flaky(Exception):
    pass


class Inquiry:
    def __init__(
        self,
        failure: FailedTest,
        run: Callable[[Setting], Seen],
        commits: GitCommits,
        say: Callable[[str], None],
        suspects: Sequence[str],
    ) -> None:
        """`suspects` are the commits that have caused other failures, and are tried first."""
        self._failure, self._run, self._commits = failure, run, commits
        self._say, self._suspects = say, suspects
        self._seen: dict[Setting, Counter[Seen]] = {}
        #: How far a bisection had come, for an inquiry that ends before it is confirmed.
        self._progress: list[str] = []

    def conclude(self) -> TriageFinding:
        try:
            return self._inquire()
        except _Flaky:
            return self._finding("flaky")
        except Untrusted as why:
            return self._finding("unknown", str(why), *self._progress)

    def _inquire(self) -> TriageFinding:
        alone = self._failure.alone
        if (seen := self._try(alone)) is Seen.PASS:
            return self._by_order()
        if seen is not Seen.FAILURE:
            raise Untrusted(f"alone, it {seen.value}, so its failure could not be repeated")
        self._confirm(alone, Seen.FAILURE, _TO_GO_ON)
        if self._failure.elsewhere:
            other = alone._replace(devices=self._failure.elsewhere)
            if self._try(other) is Seen.PASS:
                self._confirm(other, Seen.PASS, _EACH_SIDE)
                self._confirm(alone, Seen.FAILURE, _EACH_SIDE + 1)
                return self._finding("device", device=self._failure.label(alone.devices))
        return self._by_commit()

    def _by_order(self) -> TriageFinding:
        alone, tests = self._failure.alone, self._failure.before
        if not tests or self._try(alone._replace(after=tests)) is not Seen.FAILURE:
            self._confirm(alone, Seen.PASS, _TO_SEE_A_FLAKE)
            raise Untrusted("it did not fail again, so its cause is rare or is not on this host")
        everything = tests
        while len(tests) > 1:
            half = tests[: len(tests) // 2]
            is_there = self._try(alone._replace(after=half)) is Seen.FAILURE
            tests = half if is_there else tests[len(half) :]
        if self._try(pair := alone._replace(after=tests)) is not Seen.FAILURE:
            self._confirm(alone._replace(after=everything), Seen.FAILURE, _EACH_SIDE)
            raise Untrusted("it fails after the tests before it, but after no single one")
        self._confirm(pair, Seen.FAILURE, _EACH_SIDE)
        if self._try(imported := alone._replace(after=())) is Seen.FAILURE:
            self._confirm(imported, Seen.FAILURE, _EACH_SIDE)
            raise Untrusted("importing the other files is enough to make it fail")
        self._confirm(imported, Seen.PASS, _EACH_SIDE - 1)
        return self._finding("order", after=tests[0])

    def _by_commit(self) -> TriageFinding:
        commits, bad = self._commits, self._commits.head
        if not (bases := commits.bases()):
            raise Untrusted("no base to compare it with is known. Give --base")
        for base in bases:
            if (seen := self._try(self._at(base))).is_good:
                break
            bad = base if seen is Seen.FAILURE else bad
        if seen is Seen.FAILURE:
            self._confirm(self._at(base), Seen.FAILURE, _EACH_SIDE)
            self._confirm(self._failure.alone, Seen.FAILURE, _EACH_SIDE)
            return self._finding("base")
        if not seen.is_good:
            raise Untrusted(f"at the base, it {seen.value}")
        if commits.is_dirty and bad == commits.head and self._try(self._at(bad)).is_good:
            self._confirm_good(bad, _EACH_SIDE)
            self._confirm(self._failure.alone, Seen.FAILURE, _EACH_SIDE + 1)
            return self._finding("commit", "its cause is not yet committed", commit="")
        return self._bisect(bad, [base])

    def _bisect(self, bad: str, good: list[str]) -> TriageFinding:
        passed_over: set[str] = set()
        while left := [c for c in self._commits.between(bad, good) if c not in {bad, *passed_over}]:
            self._progress = [f"{len(left) + 1} commits were left, up to {bad[:12]}"]
            near = self._commits.parents(bad) if bad in self._suspects else self._suspects
            commit = next((one for one in near if one in left), left[0])
            if (seen := self._try(self._at(commit))) is Seen.FAILURE:
                bad = commit
            elif seen.is_good:
                good.append(commit)
            else:
                passed_over.add(commit)
        self._progress = []
        if doubtful := passed_over.intersection(self._commits.between(bad, good)):
            listed = ", ".join(sorted(commit[:12] for commit in doubtful)[:10])
            raise Untrusted(f"it fails at {bad[:12]}, and gives no answer just before: {listed}")
        if self._try(self._at(bad)) is not Seen.FAILURE:
            raise Untrusted("it fails only in your checkout, perhaps by a file that git ignores")
        self._progress = [f"the suspect is {bad[:12]}, but that is not confirmed"]
        self._confirm(self._at(bad), Seen.FAILURE, _EACH_COMMIT)
        for parent in self._commits.parents(bad):
            self._confirm_good(parent, _EACH_COMMIT + 1)
        return self._finding("commit", commit=bad)

    def _at(self, commit: str) -> Setting:
        return self._failure.alone._replace(commit=commit)

    def _try(self, setting: Setting) -> Seen:
        seen = self._run(setting)
        counts = self._seen.setdefault(setting, Counter())
        counts[seen] += 1
        self._say(f"{self._described(setting)}: it {seen.value}")
        if counts[Seen.PASS] and counts[Seen.FAILURE]:
            raise _Flaky
        return seen

    def _confirm(self, setting: Setting, expected: Seen, times: int) -> None:
        """A setting's runs follow each other, so a test that fails every second time shows."""
        while self._seen.get(setting, Counter())[expected] < times:
            if (seen := self._try(setting)) is not expected:
                raise Untrusted(f"{self._described(setting)}, it {seen.value}")

    def _confirm_good(self, commit: str, times: int) -> None:
        setting = self._at(commit)
        if setting not in self._seen:
            self._try(setting)
        if not self._seen[setting][Seen.ABSENT]:
            self._confirm(setting, Seen.PASS, times)
        else:  # That side has no outcomes, so the other must have more.
            self._confirm(self._failure.alone, Seen.FAILURE, 2 * _EACH_SIDE - _EACH_COMMIT)

    def _described(self, setting: Setting) -> str:
        commit, devices, after = setting
        order = "alone" if after is None else f"after {len(after)} test(s)"
        order = f"after {after[0]}" if after and len(after) == 1 else order
        order = "alone, with the other files imported" if after == () else order
        at = f" at {commit[:12]}" if commit else ""
        on = f" on {self._failure.label(devices)}" if devices else ""
        return order + at + on

    def _finding(self, cause: Cause, *why: str, **fields: str) -> TriageFinding:
        evidence = [
            f"{self._described(setting)}: "
            + ", ".join(
                seen.value if seen is Seen.ABSENT else f"{seen.value} {count} time(s)"
                for seen, count in counts.items()
            )
            for setting, counts in self._seen.items()
        ]
        return TriageFinding(
            test=self._failure.test, cause=cause, evidence=[*evidence, *why], **fields
        )
