"""Chooses the experiments for one failure, and concludes from them. It starts nothing itself.

Every cause but `flaky` rests on at least twelve outcomes that agree with it, so a test that fails
at random gets another cause about once in 1,000 times, or less. Once a test has both passed and
failed in one setting, it is flaky.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ci_toolkit.rules.signature import has_the_same_numbers
from ci_toolkit.triage.commits import FETCH_MORE, GitCommits
from ci_toolkit.triage.findings import (
    EDITS,
    Cause,
    Outcome,
    OutOfTime,
    Seen,
    Setting,
    TriageFinding,
    Untrusted,
)

#: Outcomes for each side of a device or a spoiler, and for each side of a commit.
_EACH_SIDE, _EACH_OUTCOME = 7, 6
#: A search among more commits than this has more ways to go wrong, and so needs more outcomes.
_FEW_COMMITS = 4
#: A test that fails once in five runs shows that in this many, 99 times in 100.
_TO_SEE_A_FLAKE = 22


class FailedTest(NamedTuple):
    test: str
    message: str
    #: As it failed, but with no test before it.
    alone: Setting
    before: Callable[[], Sequence[str]]
    #: Other devices of the same model, or none.
    elsewhere: tuple[str, ...]
    #: Names devices as the console does.
    label: Callable[[tuple[str, ...]], str]
    #: Why it can be run at no other commit, if it cannot.
    obstacle: str = ""


class _Flaky(Exception):
    pass


class Inquiry:
    def __init__(
        self,
        failure: FailedTest,
        run: Callable[[Setting], Outcome],
        commits: GitCommits,
        say: Callable[[str], None],
        suspects: Sequence[str],
    ) -> None:
        """`suspects` are the commits that have caused other failures, and are tried first."""
        self._failure, self._run, self._commits = failure, run, commits
        self._say, self._suspects = say, suspects
        self._seen: dict[Setting, Counter[Seen]] = {}
        self._messages: dict[Setting, list[str]] = {}
        #: Why there is no answer, and the best lead for an inquiry that ends without one.
        self._doubts: list[str] = []
        self._lead = ""

    def conclude(self) -> TriageFinding:
        try:
            return self._inquire()
        except _Flaky:
            return self._finding("flaky")
        except Untrusted as why:
            return self._finding("unknown", *dict.fromkeys([*self._doubts, str(why), self._lead]))

    def _inquire(self) -> TriageFinding:
        alone = self._failure.alone
        if (seen := self._try(alone)) is Seen.PASS:
            self._lead = "it has passed alone, so it may be flaky or depend on another test"
            return self._by_order()
        if seen is not Seen.FAILURE:
            raise Untrusted(f"alone, it {seen.value}, so its failure could not be repeated")
        self._lead = "it fails alone too, so no other test is needed for that"
        if self._failure.elsewhere:
            other = alone._replace(devices=self._failure.elsewhere)
            if self._try(other) is Seen.PASS:
                self._lead = "it has passed on another device, but that is not confirmed"
                self._confirm(other, Seen.PASS, _EACH_SIDE)
                self._confirm(alone, Seen.FAILURE, _EACH_SIDE + 1)
                return self._finding("device", device=self._failure.label(alone.devices))
        try:
            return self._by_commit()
        except Untrusted as why:
            self._doubts.append(str(why))
            if not isinstance(why, OutOfTime):  # It may still turn out to be flaky.
                self._confirm(alone, Seen.FAILURE, _EACH_OUTCOME)
            raise

    def _by_order(self) -> TriageFinding:
        alone, tests = self._failure.alone, tuple(self._failure.before())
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
        commits = self._commits
        if obstacle := self._failure.obstacle or commits.obstacle:
            raise Untrusted(obstacle)
        self._control(bad := EDITS if commits.is_dirty else commits.head)
        for base in commits.bases:
            if (seen := self._try(self._at(base))).is_good or seen is Seen.OTHER_PACKAGES:
                break
            if seen is Seen.FAILURE:
                bad, self._lead = base, f"it has failed at {base[:12]} too"
        if seen is Seen.FAILURE:
            return self._from_the_base(base)
        if not (seen.is_good or seen is Seen.OTHER_PACKAGES):
            raise Untrusted(f"at the base, it {seen.value}")
        if bad == EDITS:
            self._lead = f"it {seen.value} at {base[:12]}"
            if (seen := self._once(commits.head)).is_good:
                self._lead = "its cause seems not to be committed, but that is not confirmed"
                self._confirm_contrast(EDITS, [commits.head], 1)
                return self._finding("commit", "its cause is not yet committed", commit="")
            if seen is not Seen.FAILURE:
                raise Untrusted(f"without your uncommitted edits, it {seen.value}")
        return self._find_commit(commits.head if bad == EDITS else bad, base)

    def _control(self, commit: str) -> None:
        """A run in the copy counts only if the tested code fails there as it did here."""
        seen = self._try(control := self._at(commit))
        if seen is not Seen.FAILURE or not self._is_alike(control):
            what = "failed with other numbers" if seen is Seen.FAILURE else seen.value
            raise Untrusted(
                f"in a copy of the tested code, it {what}. So it needs something that git does not "
                "have, such as an ignored file, and no run at another commit can be believed"
            )

    def _is_alike(self, setting: Setting) -> bool:
        """A number is noise if it changes among the runs where the test failed."""
        alone = self._failure.alone
        message = self._failure.message if setting == alone else self._messages[setting][-1]
        while not has_the_same_numbers(message, repeats := self._messages[alone]):
            if len(repeats) >= _EACH_OUTCOME:
                return False
            self._confirm(alone, Seen.FAILURE, len(repeats) + 1)
        return True

    def _from_the_base(self, base: str) -> TriageFinding:
        if self._commits.looks_back and self._commits.is_cut(base):
            raise Untrusted(f"no earlier commit can be tried, since {FETCH_MORE}")
        if not self._is_alike(self._at(base)):
            raise Untrusted("at the base, it failed with other numbers")
        self._confirm_total(self._at(base), Seen.FAILURE, 2 * _EACH_OUTCOME)
        return self._finding("base")

    def _find_commit(self, newest: str, base: str) -> TriageFinding:
        commits = self._commits
        count, bad = len(commits.between(newest, [base])), self._bisect(newest, base)
        # A bisection may end at a fault that was mended before the present one came.
        while mended := next((c for c in commits.undoing(bad) if self._once(c).is_good), None):
            bad = self._bisect(commits.head, mended)
        if commits.is_cut(bad):
            raise Untrusted(f"the commit before {bad[:12]} cannot be tried, since {FETCH_MORE}")
        self._confirm_contrast(bad, commits.parents(bad), count)
        return self._finding("commit", commit=bad)

    def _bisect(self, bad: str, base: str) -> str:
        commits, good, passed_over = self._commits, [base], set[str]()
        while left := [c for c in commits.between(bad, good) if c not in {bad, *passed_over}]:
            self._lead = f"it began in one of {len(left) + 1} commits, of which {bad[:12]} is last"
            near = commits.parents(bad) if bad in self._suspects else self._suspects
            commit = next((one for one in near if one in left), left[0])
            if (seen := self._once(commit)) is Seen.FAILURE:
                bad = commit
            elif seen.is_good:
                good.append(commit)
            else:
                passed_over.add(commit)
        self._lead = f"the suspect is {bad[:12]}, but that is not confirmed"
        if doubtful := passed_over.intersection(commits.between(bad, good)):
            listed = ", ".join(sorted(commit[:12] for commit in doubtful)[:10])
            raise Untrusted(f"it fails at {bad[:12]}, and gives no answer just before: {listed}")
        return bad

    def _confirm_contrast(self, bad: str, parents: Sequence[str], candidates: int) -> None:
        each = _EACH_OUTCOME + (candidates.bit_length() // 2 if candidates > _FEW_COMMITS else 0)
        present = [self._at(one) for one in parents if self._once(one) is not Seen.ABSENT]
        # Where the test did not exist before, the one side that has outcomes must have them all.
        self._confirm_total(self._at(bad), Seen.FAILURE, each if present else 2 * each)
        for parent in present:
            self._confirm_total(parent, Seen.PASS, each)

    def _at(self, commit: str) -> Setting:
        return self._failure.alone._replace(commit=commit)

    def _once(self, commit: str) -> Seen:
        setting = self._at(commit)
        return next(iter(self._seen[setting])) if setting in self._seen else self._try(setting)

    def _try(self, setting: Setting) -> Seen:
        seen, message = self._run(setting)
        counts = self._seen.setdefault(setting, Counter())
        counts[seen] += 1
        self._messages.setdefault(setting, []).extend([message] if seen is Seen.FAILURE else ())
        self._say(f"{self._described(setting)}: it {seen.value}")
        if counts[Seen.PASS] and counts[Seen.FAILURE]:
            raise _Flaky
        return seen

    def _confirm(self, setting: Setting, expected: Seen, times: int) -> None:
        """A setting's runs follow each other, so a test that fails every second time shows."""
        while self._seen.get(setting, Counter())[expected] < times:
            if (seen := self._try(setting)) is not expected:
                raise Untrusted(f"{self._described(setting)}, it {seen.value}")

    def _confirm_total(self, setting: Setting, expected: Seen, total: int) -> None:
        """Until all settings together have shown the outcome so often, and this one twice."""
        others = sum(counts[expected] for one, counts in self._seen.items() if one != setting)
        self._confirm(setting, expected, max(total - others, 2))

    def _described(self, setting: Setting) -> str:
        commit, devices, after = setting
        order = "alone" if after is None else f"after {len(after)} test(s)"
        order = f"after {after[0]}" if after and len(after) == 1 else order
        order = "alone, with the other files imported" if after == () else order
        at = (
            " in a copy of your files"
            if commit == EDITS
            else f" at {commit[:12]}"
            if commit
            else ""
        )
        on = f" on {self._failure.label(devices)}" if devices else ""
        return order + at + on

    def _finding(self, cause: Cause, *why: str, **fields: str) -> TriageFinding:
        evidence = [
            f"{self._described(setting)}: "
            + ", ".join(
                seen.value
                if seen in (Seen.ABSENT, Seen.OTHER_PACKAGES)
                else f"{seen.value} {count} time(s)"
                for seen, count in counts.items()
            )
            for setting, counts in self._seen.items()
        ]
        return TriageFinding(
            test=self._failure.test, cause=cause, evidence=[*evidence, *filter(None, why)], **fields
        )
