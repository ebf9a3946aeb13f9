"""The outlines of a checkout's modules. Parsing is slow, so the store keeps them by content."""

import os
from functools import cache
from pathlib import Path

from ci_toolkit.reuse.checkout import Checkout, Unknown, content_of
from ci_toolkit.reuse.modules import Modules
from ci_toolkit.reuse.outline import Outline, outline_of
from ci_toolkit.reuse.store import Store


class Outlines:
    def __init__(self, checkout: Checkout, store: Store) -> None:
        self._checkout, self._store = checkout, store
        self.of = cache(self._of)
        self._unstored: set[str] = set()

    def modules(self, keeps: bool) -> Modules:
        """With `keeps`, a pass will refer to each outline that is asked for."""
        is_file = cache(lambda path: os.path.isfile(f"{self._checkout.top}/{path}"))
        return Modules(
            is_file, self._checkout.tree.folders, cache(self._kept) if keeps else self.of
        )

    def _of(self, path: str) -> Outline:
        digest, whole = self._checkout.tree.files.get(path), f"{self._checkout.top}/{path}"
        if digest and (stored := self._store.outline(digest)):
            return stored
        try:
            outline = outline_of(Path(whole).read_bytes())
        except OSError:
            return Outline("unreadable")
        if digest and content_of(whole) != digest:
            raise Unknown(f"{path} changed during the run")
        self._unstored.add(path)
        return outline

    def _kept(self, path: str) -> Outline:
        outline = self.of(path)
        if digest := self._checkout.tree.files.get(path):
            self._store.keep_outline(digest, outline if path in self._unstored else None)
        return outline
