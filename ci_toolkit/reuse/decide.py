"""Looks for a stored pass that still holds for a job, or says why there is none."""

from collections.abc import Callable
from functools import cache

from ci_toolkit.model.item import Decision, ModuleTry
from ci_toolkit.reuse.checkout import Checkout, Tree, Unknown
from ci_toolkit.reuse.differences import Differences, Harm, Rules
from ci_toolkit.reuse.environment import Environment, difference
from ci_toolkit.reuse.outlines import Outlines
from ci_toolkit.reuse.statements import NewCode
from ci_toolkit.reuse.store import Pass, Store
from ci_toolkit.reuse.trace import module_names

NO_PASS = "no pass is stored"
READ_ONLY = "the store of passes is read-only, so a later failure may be missing from it"


class Decider:
    def __init__(self, checkout: Checkout, store: Store, outlines: Outlines, rules: Rules) -> None:
        self._checkout, self._store, self._rules = checkout, store, rules
        self._code = NewCode(outlines.modules(keeps=False))
        self._differences = cache(self._compare)
        self._content, self._ignored = cache(checkout.digest_of), cache(self._compare_ignored)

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
                elif self._store.is_read_only(job):
                    return Decision(READ_ONLY)
                else:
                    commit = f" at commit {found.commit[:12]}" if found.commit else ""
                    text = f"it passed in run {found.run_id}{commit}"
                    return Decision(text, True, seconds=found.seconds, tries=self._tries(found))
        except Unknown as why:
            return Decision(str(why))
        if not harms:
            return Decision(NO_PASS)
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
                return Harm(f"{path.removesuffix('/.')} changed")
        return self._harm_of_ignored(found)

    def _tries(self, found: Pass) -> tuple[ModuleTry, ...]:
        is_same = found.tree == self._checkout.tree.digest
        differences = None if is_same else self._differences(found.tree)
        if not (differences and found.trace):
            return ()
        return tuple(
            ModuleTry(path, *(found.trace.import_of(path) if imports else ()))
            for path, imports in differences.in_doubt(found.trace).items()
        )

    def _harm_of_ignored(self, found: Pass) -> Harm | None:
        """A trace has the ignored files that were used, but not the modules that were missing."""
        changed, new = self._ignored(found.ignored)
        if not (trace := found.trace):
            texts = [*(f"{path} changed" for path in changed), *(f"{path} is new" for path in new)]
            return Harm(texts[0], is_used=False) if texts else None
        sought = {"conftest", "__init__", *trace.sought.split(), *trace.found_here.split()}
        for path in (path for path in new if path not in found.others):
            if not sought.isdisjoint([*module_names(path), *path[:-3].split("/")]):
                return Harm(f"{path} is new")
        return None

    def _compare_ignored(self, digest: str) -> tuple[list[str], list[str]]:
        """The ignored files that have changed, and the new modules among them."""
        if not (old := self._store.tree(digest) if digest else Tree({})):
            raise Unknown("the store has lost a part of its pass")
        now = self._checkout.ignored.files
        changed = [
            path
            for path, before in old.files.items()
            if (now.get(path) or self._content(path)) != before
            and (path.endswith(".py") or not self._rules.is_ignored(path))
        ]
        modules = (path for path in now if path.endswith(".py") and path not in old.files)
        return changed, [p for p in modules if all(map(str.isidentifier, p[:-3].split("/")))]

    def _compare(self, digest: str) -> Differences | None:
        if not (old := self._store.tree(digest)):
            return None
        return Differences(old, self._checkout.tree, self._store, self._rules, self._code)
