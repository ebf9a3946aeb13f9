"""The compile cache of one run: what each step is offered, and what is kept at the end.

Most runs compile nothing, so the lasting entries are looked at only if a process has reported.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import ci_toolkit
from ci_toolkit.caches import ccache
from ci_toolkit.caches.home import LIMIT_VARIABLE, MB, Home
from ci_toolkit.caches.report import Report
from ci_toolkit.caches.table import CACHES
from ci_toolkit.caches.work_folder import WorkFolder
from ci_toolkit.devices.vendors import models_of
from ci_toolkit.inside import HOOK_FOLDER
from ci_toolkit.inside.caching.store import processor
from ci_toolkit.inside.frameworks import inductor
from ci_toolkit.model.caches import IN_CONTAINERS, Default, Offer
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.job import Job, Pool, Step
from ci_toolkit.model.result import CacheUse
from ci_toolkit.reuse.checkout import digest_of

if TYPE_CHECKING:
    from ci_toolkit.reuse.environment import JobSettings

_PACKAGE = Path(ci_toolkit.__file__).parent
_PACKAGE_IN_CONTAINERS = f"{IN_CONTAINERS}-hook/ci_toolkit"


class CachePolicy(NamedTuple):
    keeps: bool
    keeps_ccache: bool
    #: A stale entry could store a false pass, so such a run is safe even if it keeps nothing.
    stores_passes: bool
    settings: "Callable[[], JobSettings]"


class CacheSession:
    def __init__(
        self,
        root: Path,
        policies: Mapping[str, CachePolicy],
        pools: Sequence[Pool],
        out: Path | None,
    ) -> None:
        """`policies` has only the suites, lanes or pipelines that need anything of us."""
        self._root, self._policies, self._pools, self._out = root, policies, pools, out
        self._home = Home(os.environ)
        self._folders: dict[str, WorkFolder] = {}
        self._ccaches: dict[bool, ccache.Ccache] = {}
        #: A container cannot write to a run's folder, so its report lies among the entries.
        self._report_of_containers = self._home.own / f".report-{os.urandom(6).hex()}"
        self._has_containers = False
        self._unwritable = ""

    def offer(self, job: Job, step: Step) -> Offer:
        name = job.suite or next(iter(self._policies))
        if name not in self._policies or (step.helper and not step.workspace):
            return Offer()
        policy = self._policies[name]
        mounts = self._mounts(step) if step.workspace and policy.keeps else []
        defaults = list(self._for_ccache(policy, step))
        # Set-up may still write code, which must not meet what was compiled for other code.
        if step.name == "setup":
            return Offer(defaults, mounts=mounts)
        folder = self._folder(name)
        # A container may write as root, so what it leaves must go with it.
        work = f"/tmp/{folder.path.name}" if step.workspace else str(folder.path)
        is_shared = self._shares_a_device(step)
        defaults += _for_frameworks(f"{work}/{'shared' if is_shared else 'own'}", folder, step)
        if not policy.keeps:
            return Offer(defaults)
        places = {"own": self._home.own, "main": self._home.main, "report": folder.report}
        if step.workspace:
            own = Path(IN_CONTAINERS)
            places = {
                "own": own,
                "main": Path(f"{own}-main"),
                "report": own / self._report_of_containers.name,
            }
        models = {
            m for pool in self._pools if pool.name == step.pool for m in models_of(pool).values()
        }
        settings = {name: str(path) for name, path in places.items()} | {
            "work": work,
            "salt": folder.path.name,
            "devices": " ".join([*sorted(models), "shared" * is_shared]),
            "checkout": step.workspace or str(self._root),
        }
        hook = (
            HOOK_FOLDER.replace(str(_PACKAGE), _PACKAGE_IN_CONTAINERS)
            if step.workspace
            else HOOK_FOLDER
        )
        return Offer(defaults, settings, "" if step.probed else hook, mounts)

    def close(self, interrupted: bool, warn: Callable[[str], None]) -> CacheUse | None:
        """After a signal there is no time to look at the files."""
        try:
            report = Report(
                [self._report_of_containers, *(f.report for f in self._folders.values())]
            )
            with suppress(OSError):
                self._report_of_containers.unlink()
            return None if interrupted else self._use(report, warn)
        finally:
            for folder in self._folders.values():
                folder.remove()
            self._home.tidy()

    def _use(self, report: Report, warn: Callable[[str], None]) -> CacheUse | None:
        home = self._home
        added = report.total("added") + sum(one.close() for one in self._ccaches.values())
        added += sum(self._keep_unpatched(name, report, warn) for name in self._folders)
        if why := min(report.texts("unwritable"), default=self._unwritable):
            warn(
                f"nothing is added to the compile cache in {home.path} ({why}), so runs are slower."
            )
        hits, misses = report.count("hit"), report.count("miss")
        if not (hits or misses or added):
            return None
        for side, _, name in (entry.partition("/") for entry in report.texts("read")):
            with suppress(OSError):  # Its time tells when it was last used.
                os.utime((home.own if side == "own" else home.main) / os.path.basename(name))
        size = home.trim()
        if added > home.limit:
            warn(f"this run compiled more than the cache may hold. Raise {LIMIT_VARIABLE}.")
        seconds = round(report.total("miss"), 3)
        return CacheUse(round(size / MB, 3), round(added / MB, 3), hits, misses, seconds)

    def _keep_unpatched(self, name: str, report: Report, warn: Callable[[str], None]) -> int:
        """Keeps what was compiled under a framework's own key. Returns the bytes that it added."""
        policy, folder, archive = self._policies[name], self._folders[name], self._archive(name)
        if not policy.keeps:
            return 0
        found = folder.unpatched(report.texts("keyed"))
        versions = dict(text.partition(" ")[::2] for text in report.texts("unknown"))
        given = {*os.environ, *policy.settings().env} if versions else ()
        for cache in CACHES:
            if cache.name in versions and (self._has_containers or cache.variable in given):
                found.setdefault(cache.name, not archive.exists())
        for kind in found:
            cause = (
                f"the toolkit does not know the insides of {kind} {versions[kind]}"
                if kind in versions
                else f"a process that the toolkit could not reach has used {kind}"
            )
            warn(f"{cause}, so what that compiled is kept only for this checkout.")
        try:
            if any(found.values()):
                self._home.make(self._home.own)
                return folder.keep(archive)
            # While an archive is there, each run pays for a digest of the code.
            with suppress(OSError):
                os.utime(archive) if found else archive.unlink()
        except OSError as error:
            self._unwritable = error.strerror or str(error)
        return 0

    def _folder(self, name: str) -> WorkFolder:
        if name not in self._folders:
            archive = self._archive(name)
            archives = [archive] * self._policies[name].keeps
            try:
                parent = Path(tempfile.gettempdir())
                if os.statvfs(parent).f_flag & os.ST_NOEXEC:  # Triton loads libraries from there.
                    self._home.make(parent := self._home.path / "runs")
                self._folders[name] = WorkFolder(parent, archives, partial(self._code, name))
            except OSError as error:
                raise HostError(
                    f"cannot make a folder for compiling in ({error}). Set TMPDIR to another."
                ) from error
        return self._folders[name]

    def _archive(self, name: str) -> Path:
        place = ascii((str(self._root), name, processor()))
        return self._home.own / f"checkout-{digest_of(place.encode())}"

    def _code(self, name: str, unchanged_since_ns: int | None) -> str | None:
        from ci_toolkit.caches.code import digest_of_code

        given = self._policies[name].settings()
        return digest_of_code(self._root, self._out, given, unchanged_since_ns)

    def _for_ccache(self, policy: CachePolicy, step: Step) -> Iterator[Default]:
        in_container = bool(step.workspace)
        if policy.keeps_ccache and in_container not in self._ccaches:
            try:
                self._ccaches[in_container] = ccache.Ccache(self._home, in_container)
            except OSError as error:
                self._unwritable = error.strerror or str(error)
        if policy.keeps_ccache and in_container in self._ccaches:
            yield self._ccaches[in_container].default(step, self._root)
        if policy.keeps_ccache or policy.stores_passes:
            yield ccache.WITHOUT_DIRECT_MODE

    def _mounts(self, step: Step) -> list[str]:
        home = self._home
        mounts = [] if step.probed else [f"{_PACKAGE}:{_PACKAGE_IN_CONTAINERS}:ro"]
        try:
            home.make(home.own)
            self._report_of_containers.touch()
            # The container may have any user, so the folder above is what keeps others out.
            home.own.parent.chmod(0o700)
            home.own.chmod(0o777)
            self._report_of_containers.chmod(0o666)
        except OSError as error:
            self._unwritable = error.strerror or str(error)
            return mounts
        self._has_containers = True
        mains = [f"{home.main}:{IN_CONTAINERS}-main:ro"] * (
            home.own != home.main and home.main.is_dir()
        )
        return [*mounts, f"{home.own}:{IN_CONTAINERS}", *mains]

    def _shares_a_device(self, step: Step) -> bool:
        has_devices = any(pool.backend and pool.name == step.pool for pool in self._pools)
        return has_devices and bool(step.packing or step.seats > 1 or step.shares > step.width)


def _for_frameworks(place: str, folder: WorkFolder, step: Step) -> Iterator[Default]:
    for cache in CACHES:
        own = f"{place}/{cache.name}" if cache.salted_by else None
        yield Default(cache.variable, own, without_it=dict(cache.in_their_folder))
        if cache.salted_by:
            yield Default(cache.salted_by, folder.path.name, joins=cache is inductor.CACHE)
        # A hit skips the user's code, which would then be missing from a trace.
        if step.trace or step.traces_itself:
            yield from (Default(*one) for one in cache.for_tracing.items())
