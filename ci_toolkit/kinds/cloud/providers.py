"""The providers, by name."""

from collections.abc import Callable

from ci_toolkit.kinds.cloud.local import Local
from ci_toolkit.kinds.cloud.provider import Provider
from ci_toolkit.kinds.cloud.qdc import Qdc
from ci_toolkit.model.config import Cloud

#: Each raises HostError where it cannot be used here, and makes no request.
PROVIDERS: dict[str, Callable[[Cloud], Provider]] = {"qdc": Qdc, "local": Local}
