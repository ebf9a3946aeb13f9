"""Says which values are secrets although no `secrets` key names them."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

WELL_KNOWN = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN", "CODECOV_TOKEN"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "WANDB_API_KEY"),
    *("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "QDC_API_KEY"),
)
#: The login of a URL: a name with a password, or a long token alone. An image's digest is none.
URL_LOGIN = r"""://([^\s/:?#'"<>]{0,256}:[^\s/?#'"<>]{1,2048}|[^\s/:?#'"<>]{12,2048})@(?!sha256:)"""
_LAST_WORDS = ("TOKEN", "KEY", "SECRET", "PASSWORD")
_SHORTEST_BY_NAME = 12


def secrets_in(env: Mapping[str, str]) -> set[str]:
    found = {value for name, value in env.items() if _is_secret(name, value)}
    return found.union(*(_logins_in(value) for value in env.values() if "://" in value))


def _is_secret(name: str, value: str) -> bool:
    value = value.strip()
    if name in WELL_KNOWN:
        return not _is_placeholder(value)
    if name.replace("-", "_").rpartition("_")[2].upper() not in _LAST_WORDS:
        return False
    is_number = value.lstrip("+-").replace(".", "", 1).isdigit()
    is_path = os.path.exists(os.path.expanduser(value))
    return len(value) >= _SHORTEST_BY_NAME and not (is_number or is_path)


def _is_placeholder(value: str) -> bool:
    """Masking a word such as `EMPTY` or `testing` would only garble the logs."""
    return len(value) < 4 or (len(value) < 8 and (value.isalpha() or value.isdigit()))


def _logins_in(text: str) -> Iterator[str]:
    """The passwords, also as a program sees them once it has decoded the URL."""
    import re

    for login in re.findall(URL_LOGIN, text):
        from urllib.parse import unquote

        if not _is_placeholder(password := login.split(":", 1)[-1]):
            yield from (password, unquote(password))
