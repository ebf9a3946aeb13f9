"""HTTP for GitHub: redirects, retries and rate limits. Safe to share between threads.

The token goes only to the API's own scheme, host and port. No message holds it, nor a signed URL.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter

from ci_toolkit import __version__
from ci_toolkit.model.errors import HostError

T = TypeVar("T")

#: GitHub asks for few API calls at once. Log downloads go elsewhere and are not counted.
API_CALLS_AT_ONCE = 5
TRIES = 4
FIRST_BACKOFF = 0.5
#: For a limit that does not say when it ends.
FIRST_LIMIT_WAIT = 60.0
_TIMEOUT = (10, 60)
_MOST_REDIRECTS = 5


class Refused(HostError):
    def __init__(self, status: int) -> None:
        advice = {
            401: " The token is wrong or has expired.",
            403: " The token needs read access to Actions.",
            404: " Check the name, and that the token can see the repository.",
        }
        super().__init__(f"GitHub answered {status}.{advice.get(status, '')}")
        self.status = status


class _TransientError(Exception):
    """A fault that may be gone on the next try."""


class _Limit(Exception):
    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds


class Client:
    def __init__(self, api: str, token: str, max_wait: float, say: Callable[[str], None]) -> None:
        self.api = api
        self._token = token
        self._max_wait = max_wait
        self._say = say
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=32))
        self._session.headers["User-Agent"] = f"ci-toolkit/{__version__}"
        self._calls = threading.Semaphore(API_CALLS_AT_ONCE)
        self._lock = threading.Lock()
        self._resume_at = 0.0
        self._over = threading.Event()
        self._why_over = "the download was stopped."

    def close(self) -> None:
        self._over.set()
        self._session.close()

    def get(self, url: str, read: Callable[[requests.Response], T]) -> T:
        """`read` gets the final reply. A retry starts from `url` again, as signed URLs expire."""
        faults = limits = 0
        while True:
            try:
                with self._follow(url) as reply:
                    return read(reply)
            except _Limit as limit:
                self._hold_everyone(limit.seconds or FIRST_LIMIT_WAIT * 2**limits, limits)
                limits += 1
            except (_TransientError, requests.RequestException) as fault:
                faults += 1
                if faults == TRIES:
                    what = fault if isinstance(fault, _TransientError) else type(fault).__name__
                    host = urlsplit(self.api).netloc
                    message = f"no answer from {host} in {TRIES} tries ({what}). Try again later."
                    raise HostError(message) from None
                self._over.wait(FIRST_BACKOFF * 2 ** (faults - 1))

    def blocks(self, reply: requests.Response) -> Iterator[bytes]:
        for block in reply.iter_content(1 << 18):
            if self._over.is_set():
                raise HostError(self._why_over)
            yield block

    def _follow(self, url: str) -> requests.Response:
        for _ in range(_MOST_REDIRECTS):
            ours = urlsplit(url)[:2] == urlsplit(self.api)[:2]
            reply = self._request(url, ours)
            if reply.status_code == 200:
                return reply
            with reply:
                if not reply.is_redirect:
                    raise _fault_of(reply, ours)
                url = urljoin(url, reply.headers["Location"])
        raise _TransientError("too many redirects")

    def _request(self, url: str, ours: bool) -> requests.Response:
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            # As `auth`, so that requests adds nothing from ~.netrc either.
            if ours:
                request.headers["Authorization"] = f"Bearer {self._token}"
                request.headers["Accept"] = "application/vnd.github+json"
                request.headers["X-GitHub-Api-Version"] = "2022-11-28"
            return request

        with self._calls if ours else nullcontext():
            while ours and (left := self._resume_at - time.monotonic()) > 0:
                if self._over.wait(left):
                    break
            if self._over.is_set():
                raise HostError(self._why_over)
            return self._session.get(
                url, auth=sign, allow_redirects=False, stream=True, timeout=_TIMEOUT
            )

    def _hold_everyone(self, seconds: float, waits_so_far: int) -> None:
        with self._lock:
            if seconds > self._max_wait or waits_so_far == TRIES:
                self._why_over = (
                    f"GitHub's rate limit holds for another {seconds:.0f} s. Run again then: what "
                    "was fetched is kept."
                )
                self._over.set()
                raise HostError(self._why_over)
            if self._resume_at < time.monotonic():
                self._say(f"GitHub's rate limit was reached; waiting {seconds:.0f} s")
            self._resume_at = max(self._resume_at, time.monotonic() + seconds)


def _fault_of(reply: requests.Response, ours: bool) -> Exception:
    status, headers = reply.status_code, reply.headers
    if ours and status in (403, 429):
        if (after := headers.get("retry-after", "")).isdigit():
            return _Limit(max(int(after), 0.1))
        reset = headers.get("x-ratelimit-reset", "")
        if headers.get("x-ratelimit-remaining") == "0" and reset.isdigit():
            return _Limit(max(int(reset) - time.time(), 0) + 1)
        if status == 429 or "rate limit" in reply.text.lower():
            return _Limit(None)
    # From the log's own host, a 403 is a signed URL that has expired.
    if status >= 500 or status in (408, 429) or (not ours and status in (401, 403)):
        return _TransientError(f"status {status}")
    return Refused(status)
