"""Turns what the compile cache offers a step into that step's variables."""

import json
from collections.abc import Mapping

from ci_toolkit.inside import caching, with_hook
from ci_toolkit.model.caches import SALT_PREFIX, Offer


def variables_of(offer: Offer, given: Mapping[str, str]) -> dict[str, str]:
    """`given` has the variables that the step would have without the cache."""
    names = (name for one in offer.defaults for name in (one.name, *one.with_it, *one.without_it))
    # A run inside another run inherits that one's values, which are not the user's.
    theirs = {
        name: given[name] for name in names if SALT_PREFIX not in given.get(name, SALT_PREFIX)
    }
    env: dict[str, str] = {}
    for one in offer.defaults:
        if one.name in theirs:
            env |= one.without_it
        elif one.value is not None:
            env |= {one.name: one.value, **one.with_it}
    env = {name: value for name, value in env.items() if name not in theirs}
    env |= {
        one.name: f"{theirs.get(one.name, '')}{one.value}" for one in offer.defaults if one.joins
    }
    if offer.settings:
        env[caching.VARIABLE] = json.dumps({**offer.settings, "theirs": theirs})
    if offer.hook_folder:
        env["PYTHONPATH"] = with_hook(given.get("PYTHONPATH", ""), offer.hook_folder)
    return env
