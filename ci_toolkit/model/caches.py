"""What the runner and a container's helper know of compile caches."""

from collections.abc import Sequence

from msgspec import Struct

#: Tells a container's helper what its step is offered.
OFFER_VARIABLE = "CI_TOOLKIT_CACHE_OFFER"
#: Where every container sees the cache.
IN_CONTAINERS = "/ci-toolkit/cache"
#: The output of a GitHub step whose run has added to the cache.
ADDED_OUTPUT = "compiled"
#: How the name of a run's folder begins. That name is also the run's salt.
SALT_PREFIX = "ci-compiled-"


class Default(Struct, frozen=True):
    """A variable that is set unless the user has set it."""

    name: str
    value: str | None
    #: Further variables for when ours is used, and for when the user's is.
    with_it: dict[str, str] = {}
    without_it: dict[str, str] = {}
    #: Our value is added to the user's.
    joins: bool = False


class Offer(Struct, frozen=True):
    defaults: Sequence[Default] = ()
    #: The settings of `inside.caching`, but for those that come from the user's variables.
    settings: dict[str, str] = {}
    #: The folder of our `sitecustomize`, for a step that no probe starts.
    hook_folder: str = ""
    #: For a step in a container, the mounts that all this needs.
    mounts: Sequence[str] = ()
