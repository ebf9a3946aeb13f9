"""The compile caches of one run: what each step is offered, and what is kept at the end.

A run that stores passes for reuse gets the safeguards too, though it keeps nothing.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache as memoized
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.caches.folder import Folder
from ci_toolkit.caches.home import LIMIT_VARIABLE, MB, Home
from ci_toolkit.caches.keys import Keys
from ci_toolkit.caches.table import CACHES
from ci_toolkit.inside.frameworks import CACHE_VARIABLE
from ci_toolkit.inside.frameworks.cache import Cache
from ci_toolkit.model.caches import IN_CONTAINERS, Default, Offer
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.job import Job, Pool, Step
from ci_toolkit.model.result import CacheUse
from ci_toolkit.repo.paths import state_folder
from ci_toolkit.reuse.checkout import Checkout, Unknown, digest_of
from ci_toolkit.reuse.environment import JobSettings

_CMAKE_LAUNCHERS = [f"CMAKE_{name}_COMPILER_LAUNCHER" for name in ("C", "CXX", "CUDA", "HIP")]


class CachePolicy(NamedTuple):
    #: Its entries are kept. Otherwise it only stores passes.
    keeps: bool
    settings: JobSettings


class _InUse(NamedTuple):
    folder: Folder
    cache: Cache
    shares: bool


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
        keeps = any(policy.keeps for policy in policies.values())
        self._home = Home(os.environ) if keeps else None
        self._is_usable = True
        #: It stands for the code where that is not known, or not worth finding out.
        self._this_run = os.urandom(12).hex()
        self._private: Path | None = None
        self._in_use: dict[Path, _InUse] = {}
        self._keys = memoized(self._find_keys)
        self._emit: Emit = lambda event: None
        # Each warning is given once.
        self._warn = memoized(lambda text: self._emit(Notice(text, warning=True)))

    def offer(self, job: Job, step: Step, emit: Emit) -> Offer:
        name = job.suite or next(iter(self._policies))
        is_ours = step.controller or (step.helper and not step.workspace)
        if name not in self._policies or is_ours:
            return Offer()
        self._emit, home = emit, self._home if self._policies[name].keeps else None
        if home and self._is_usable:
            try:
                home.make()
                if not home.is_full():
                    return self._offer(name, step, home)
                why = "its disk is full"
            except OSError as error:
                why = error.strerror or str(error)
            self._is_usable = False
            self._warn(f"the compile cache in {home.path} is not used ({why}), so this is slower.")
        return self._offer(name, step, None)

    def close(self, interrupted: bool, emit: Emit) -> CacheUse | None:
        """After a signal there is no time to look at the files, so a later run removes the new."""
        self._emit, added = emit, 0
        if self._private:
            shutil.rmtree(self._private, ignore_errors=True)
        changed = not interrupted and self._first_change()
        for folder, cache, shares in self._in_use.values():
            # What was compiled after an edit would be stored under the digest from before it.
            unwanted = ("*",) if changed and cache.salted_by else cache.autotuning * shares
            try:
                added += 0 if interrupted else folder.close(_except(unwanted))
            except OSError as error:
                self._warn(f"nothing was added to {folder.path} ({error.strerror}).")
            folder.release()
        if changed:
            self._warn(
                f"{changed} changed during the run, so the work of Triton and Inductor is not "
                "kept. If tests write it, let git ignore it."
            )
        if interrupted or not (self._home and self._home.path.is_dir()):
            return None
        size = self._home.trim()
        if added > self._home.limit:
            self._warn(f"this run compiled more than the cache may hold. Raise {LIMIT_VARIABLE}.")
        return CacheUse(round(size / MB, 3), round(added / MB, 3))

    def _offer(self, name: str, step: Step, home: Home | None) -> Offer:
        # Set-up may install packages or write code, so the keys are not known yet.
        caches = [cache for cache in CACHES if not (cache.packages and step.name == "setup")]
        defaults = [one for cache in caches for one in self._defaults(cache, name, step, home)]
        mounted = home.own if home else self._private
        return Offer(defaults, str(mounted) if mounted and step.workspace else "")

    def _defaults(
        self, cache: Cache, name: str, step: Step, home: Home | None
    ) -> Iterator[Default]:
        off, is_by_folder = dict(cache.unsafe_layers_off), cache.salted_by == cache.variable
        # A hit skips the user's code, which would then be missing from a trace.
        if step.trace or not cache.salted_by:
            yield from (Default(*variable) for variable in off.items())
        salt = self._salt(name, step, home) if cache.salted_by else ""
        if cache.salted_by in {*os.environ, *self._policies[name].settings.env}:
            self._warn(
                f"{cache.salted_by} is set, so an edit could hide behind {cache.name}'s cache, "
                f"and {' and '.join(off)} switch it off. Unset it to get the cache back."
            )
        if cache.salted_by and not is_by_folder:
            yield Default(cache.salted_by, salt, without_it=off)
        if home:
            folder = self._opened(cache, name, step, home, salt if is_by_folder else "")
        elif is_by_folder:
            folder = self._private_folder(cache)
        else:
            return
        seen = f"{IN_CONTAINERS}/{folder.name}" if step.workspace else str(folder)
        settings = {**cache.settings, **(self._settings_here(cache, step, folder) if home else {})}
        yield Default(cache.variable, seen, settings, off if is_by_folder else {})

    def _settings_here(self, cache: Cache, step: Step, folder: Path) -> dict[str, str]:
        if cache.packages:
            return {CACHE_VARIABLE: IN_CONTAINERS if step.workspace else str(folder.parent)}
        # torch finds ccache by itself, and CMake must be told.
        is_installed = not step.workspace and shutil.which(cache.name, path=step.env.get("PATH"))
        launchers = dict.fromkeys(_CMAKE_LAUNCHERS, cache.name) if is_installed else {}
        return {"CCACHE_BASEDIR": step.workspace or str(self._root), **launchers}

    def _salt(self, name: str, step: Step, home: Home | None) -> str:
        if not home:
            return self._this_run
        if not (code := self._keys(name).code()):
            self._warn(
                "the checkout or its packages cannot be told from another, so Triton's kernels "
                "and Inductor's graphs last only for this run. Run it in a git checkout."
            )
        # These entries hold their own path.
        place = IN_CONTAINERS if step.workspace else home.own
        return digest_of(os.fsencode(f"{code or self._this_run}{place}"))

    def _opened(self, cache: Cache, name: str, step: Step, home: Home, salt: str) -> Path:
        # A compiled program holds autotuning's choices, so those of a shared device stay apart.
        shares = bool(cache.autotuning) and self._shares_a_device(step)
        key = self._keys(name).compatibility(cache) if cache.packages else ""
        words = (cache.name, key, salt[:12], "shared" * shares, "container" * bool(step.workspace))
        path = home.own / "-".join(filter(None, words))
        if path not in self._in_use:
            folder = Folder(path, cache.heals)
            folder.open()
            self._in_use[path] = _InUse(folder, cache, shares)
            if step.workspace:
                with suppress(OSError):  # The container may have any user.
                    path.chmod(0o777)
            if home.own != home.main:
                folder.take_from(home.main / path.name, _except(cache.unmovable))
            if folder.was_damaged:
                self._warn(f"damaged entries were removed from {path}, so this run is slower.")
        return path

    def _shares_a_device(self, step: Step) -> bool:
        has_devices = any(pool.backend and pool.name == step.pool for pool in self._pools)
        return has_devices and bool(step.packing or step.seats > 1 or step.shares > step.width)

    def _private_folder(self, cache: Cache) -> Path:
        self._private = state_folder(self._root) / "runs" / f"compiled-{self._this_run}"
        with suppress(OSError):
            (self._private / cache.name).mkdir(parents=True)
            (self._private / cache.name).chmod(0o777)
        return self._private / cache.name

    def _find_keys(self, name: str) -> Keys:
        return Keys(self._policies[name].settings, self._pools, self._checkout)

    @cached_property
    def _checkout(self) -> Checkout | None:
        with suppress(Unknown):
            return Checkout(self._root, filter(None, [self._out]))
        return None

    def _first_change(self) -> str | None:
        folders = (one.folder for one in self._in_use.values() if one.cache.salted_by)
        if not (any(map(Folder.has_entries, folders)) and self._checkout):
            return None
        try:
            return self._checkout.first_change()
        except Unknown as why:
            return str(why)


def _except(globs: Sequence[str]) -> Callable[[str], bool]:
    return lambda name: not any(map(partial(fnmatchcase, name), globs))
