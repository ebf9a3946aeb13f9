"""What the runner and a container's helper know of compile caches."""

from collections.abc import Container, Sequence

from msgspec import Struct

#: Tells a container's helper what its step is offered.
OFFER_VARIABLE = "CI_TOOLKIT_CACHE_OFFER"
#: Where every container sees the caches, since some of them hold their own path.
IN_CONTAINERS = "/ci-toolkit/cache"


class Default(Struct, frozen=True):
    """A variable that is set unless the user has set it."""

    name: str
    value: str
    #: Further variables for when ours is used, and for when the user's is.
    with_it: dict[str, str] = {}
    without_it: dict[str, str] = {}


class Offer(Struct, frozen=True):
    defaults: Sequence[Default] = ()
    #: For a step in a container, the host's folder that the defaults speak of.
    mounted: str = ""

    def variables(self, given: Container[str]) -> dict[str, str]:
        """`given` has the names of the variables that the user has set."""
        env: dict[str, str] = {}
        for one in self.defaults:
            env |= one.without_it if one.name in given else {one.name: one.value, **one.with_it}
        return {name: value for name, value in env.items() if name not in given}
