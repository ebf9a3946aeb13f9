"""Which repository, on which host, and with which token."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.repo.git import git
from ci_toolkit.repo.programs import output_of

PUBLIC = "github.com"
_REMOTE = re.compile(
    r"(?:\w+://)?(?:[^@/]+@)?([\w.-]+)(?::\d+)?[:/]+([\w.-]+/[\w.-]+?)(?:\.git)?/?"
)
_NAMED = re.compile(r"(?:([\w.-]+)/)?([\w-][\w.-]*/[\w.-]+)")


def find_address(repo: str | None, root: Path, env: Mapping[str, str]) -> tuple[str, str]:
    """The API's URL and OWNER/NAME. `repo` may start with HOST/; without it, the origin tells."""
    origin = _REMOTE.fullmatch((git(root, "remote", "get-url", "origin") or "").strip())
    named = _NAMED.fullmatch(repo) if repo else origin
    if not named:
        problem = (
            f"--repo takes OWNER/NAME, not {repo!r}"
            if repo
            else "no origin remote names a repository"
        )
        raise InputError(f"{problem}. Give --repo OWNER/NAME, or read files with --from PATH.")
    if api := env.get("GITHUB_API_URL"):
        return api.rstrip("/"), named[2]
    host = (named[1] if repo else None) or env.get("GH_HOST")
    if not host and origin and origin[2] == named[2]:
        host = _github_host(origin[1])
    host = host or PUBLIC
    hosted = host == PUBLIC or host.endswith(".ghe.com")
    return (f"https://api.{host}" if hosted else f"https://{host}/api/v3"), named[2]


def find_token(api: str, env: Mapping[str, str]) -> str:
    token = (env.get("GH_TOKEN") or env.get("GITHUB_TOKEN") or _from_gh(api)).strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise HostError(
            "GitHub gives job logs only to a token that can read Actions, and there is no usable "
            "one. Set GH_TOKEN, or run `gh auth login`."
        )
    return token


def _github_host(host: str) -> str:
    """The token must not go to another forge merely because it is the origin."""
    if host == f"ssh.{PUBLIC}" or re.fullmatch(r"github(\.com)?[-_][\w-]+|github", host):
        return PUBLIC  # An alias in the SSH config.
    if "github" in host or host.endswith(".ghe.com"):
        return host
    raise InputError(f"the origin is on {host}. If that is GitHub Enterprise, set GH_HOST={host}.")


def _from_gh(api: str) -> str:
    host = (urlsplit(api).hostname or PUBLIC).removeprefix("api.")
    return output_of("gh", "auth", "token", "--hostname", host, timeout=30) or ""
