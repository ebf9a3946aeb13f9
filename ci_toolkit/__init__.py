"""CI for accelerator monorepos.

The top level holds only the markers, `register_<backend>_ci`, for any backend. Test files import
it under their own interpreter, so it imports nothing and works on Python 3.9.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

__version__ = "0.4.0"


def _marker(*arguments: object, **keywords: object) -> None:
    """Declare this file to CI. The scanner reads the call; at run time it does nothing."""


def __getattr__(name: str) -> "Callable[..., None]":
    if name.startswith("register_") and name.endswith("_ci"):
        return _marker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
