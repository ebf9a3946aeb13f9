"""Looks for a stored pass that still holds for a job, or says why there is none."""

from collections.abc import Callable
from functools import cache

from ci_toolkit.model.item import Decision
from ci_toolkit.reuse.checkout import Checkout, Unknown, content_of
from ci_toolkit.reuse.differences import Differences, Harm, Rules
from ci_toolkit.reuse.environment import Environment, difference
from ci_toolkit.reuse.outline import Outline, outline_of
from ci_toolkit.reuse.store import Pass, Store


class Decider:
    def __init__(self, checkout: Checkout, store: Store, rules: Rules) -> None:
        self._checkout, self._store, self._rules = checkout, store, rules
        self._outline = cache(self._read_outline)
        self._differences = cache(self._compare)
        self._content = cache(lambda path: content_of(f"{checkout.top}/{path}"))

    def decide(
        self, job: str, file: str, environment: Callable[[], Environment], by_trace: bool
    ) -> Decision:
        """Decides for one job. If no pass holds, the reason is the one for the newest pass."""
        harms: list[Harm] = []
        try:
            for found in self._store.passes(job):
                if isinstance(found, str):
                    harms.append(Harm(found))
                elif harm := self._harm_to(found, file, environment(), by_trace):
                    harms.append(harm)
                else:
                    commit = f" at commit {found.commit[:12]}" if found.commit else ""
                    text = f"it passed in run {found.run_id}{commit}"
                    return Decision(text, reusable=True)
        except Unknown as why:
            return Decision(str(why))
        if not harms:
            return Decision("no pass is stored")
        return Decision(harms[0].text, meets_change=harms[0].is_used)

    def _harm_to(self, found: Pass, file: str, now: Environment, by_trace: bool) -> Harm | None:
        if why := difference(found.environment, found.variables, now):
            return Harm(why, is_used=False)
        if found.tree != self._checkout.tree.digest:
            if not (differences := self._differences(found.tree)):
                return Harm("the checkout has changed", is_used=False)
            if not (by_trace and found.trace):
                untraced = f" (it has no trace: {found.untraced})" if by_trace else ""
                return Harm(differences.first() + untraced, is_used=False)
            if harm := differences.harm_to(file, found.trace):
                return harm
        for path, digest in found.others.items():
            if self._content(path) != digest:
                return Harm(f"{path} changed")
        return None

    def _compare(self, digest: str) -> Differences | None:
        if not (old := self._store.tree(digest)):
            return None
        return Differences(old, self._checkout.tree, self._store, self._rules, self._outline)

    def _read_outline(self, path: str) -> Outline:
        try:
            with open(f"{self._checkout.top}/{path}", "rb") as file:
                return outline_of(file.read())
        except OSError:
            return Outline("unreadable")
