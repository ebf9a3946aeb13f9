"""Submits one remote job and follows it. Every wait has a deadline, and it is submitted once."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import NoReturn, TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_before_delay,
    wait_exponential,
)

from ci_toolkit.cloud.provider import JobState, Provider, QueueFull, TransientError
from ci_toolkit.model.config import Cloud
from ci_toolkit.model.errors import HostError

T = TypeVar("T")

_LONGEST_BACKOFF = 300.0
#: After a stop signal: for a submit that is under way, and then for the abort.
_SUBMIT_PATIENCE = 1.5
_ABORT_PATIENCE = 2.5
_LOOKS_FOR_LOST_SUBMIT = 3


def ticks(seconds: float, every: float) -> Iterator[float]:
    """The time passed: at once, then at each interval, and last at the deadline."""
    began = time.monotonic()
    while True:
        yield time.monotonic() - began
        if (left := began + seconds - time.monotonic()) <= 0:
            return
        time.sleep(min(every, left))


def _in_thread(call: Callable[[], T]) -> Future[T]:
    """Runs a call in a thread, so that it can be abandoned if it has no time limit of its own."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class RemoteJob:
    def __init__(self, provider: Provider, settings: Cloud, say: Callable[[str], None]) -> None:
        self.provider = provider
        self.say = say
        self.job: str | None = None
        self._settings = settings
        self._token = f"ci-toolkit-{os.urandom(8).hex()}"
        self._submitting: Future[str] | None = None
        self._settled = False

    def retried(self, call: Callable[[], T], limit: float | None = None) -> T:
        limit = limit or self._settings.transfer_timeout
        deadline = time.monotonic() + limit
        retrying = self._retrying(lambda error: isinstance(error, TransientError), limit)
        try:
            return retrying(lambda: _in_thread(call).result(max(deadline - time.monotonic(), 1)))
        except TimeoutError:
            raise HostError(f"no answer within {limit:g} s") from None

    def wait_for_capacity(self) -> None:
        settings = self._settings
        for _ in ticks(settings.capacity_wait, settings.capacity_poll):
            try:
                active = self.retried(self.provider.active_jobs, settings.call_timeout)
            except HostError as error:
                return self.say(
                    f"warning: the job list cannot be read ({error}); submitting anyway"
                )
            if active < settings.max_active_jobs:
                return None
            self.say(f"waiting for capacity: {active} jobs are active")
        return self.say(
            f"warning: still no capacity after {settings.capacity_wait:g} s; submitting anyway"
        )

    def submit(self, target: str, artifact: str) -> str:
        settings = self._settings

        def send() -> str:
            self._submitting = _in_thread(
                lambda: self.provider.submit(target, artifact, self._token)
            )
            return self._submitting.result(2 * settings.call_timeout)

        def surely_not_done(error: BaseException) -> bool:
            return isinstance(error, TransientError) and not error.maybe_done

        queue = ticks(settings.capacity_wait, settings.capacity_poll)
        next(queue)
        while not self.job:
            try:
                self.job = self._retrying(surely_not_done, math.inf)(send)
            except QueueFull as fault:
                self.say(f"{fault}; waiting")
                if next(queue, None) is None:
                    raise
            except (TransientError, TimeoutError) as fault:
                self.job = self._recover(str(fault) or "the submit got no answer")
        return self.job

    def wait_for_end(self, job: str, seconds: float) -> JobState | None:
        """Returns None if the time ran out. Temporary errors do not end the wait for a paid job."""
        last = ""
        for _ in ticks(seconds, self._settings.poll):
            try:
                state = _in_thread(lambda: self.provider.state(job)).result(
                    2 * self._settings.call_timeout
                )
            except (TransientError, TimeoutError) as fault:
                state = JobState(f"not known ({fault or 'no answer'})", False)
            if state.text != last:
                self.say(f"job {job}: {state.text}")
                last = state.text
            if state.ended:
                self._settled = True
                return state
        return None

    def abort(self, job: str) -> None:
        try:
            self.retried(lambda: self.provider.abort(job), self._settings.call_timeout)
            self._settled = True
            self.say(f"job {job} was aborted")
        except HostError as error:
            self.say(f"warning: job {job} could not be aborted ({error}), and may still be running")

    def wait_for_logs(self, job: str) -> list[str]:
        settings = self._settings
        for waited in ticks(settings.log_wait, settings.poll):
            with suppress(HostError):
                state = self.retried(lambda: self.provider.log_state(job), settings.call_timeout)
                # "None" also shows before the upload starts, and the list lags behind "ready".
                if state == "failed" or (state == "none" and waited >= settings.no_logs_wait):
                    break
                if state == "ready" and (
                    files := self.retried(lambda: self.provider.log_files(job))
                ):
                    return files
        self.say("warning: the logs are not known to be complete; downloading what exists")
        return self.retried(lambda: self.provider.log_files(job))

    def leave(self) -> None:
        """Aborts the remote job if it is still running. It is called however the helper ends."""
        if self._settled or not (self.job or self._submitting):
            return
        if not self.job and self._submitting:
            with suppress(Exception):
                self.job = self._submitting.result(_SUBMIT_PATIENCE)

        def abort() -> None:
            self.job = self.job or self.provider.find_submitted(self._token)
            if not self.job:
                return None
            for _ in ticks(_ABORT_PATIENCE, 0.3):
                with suppress(TransientError):
                    self.provider.abort(self.job)
                    return self.say(f"job {self.job} was aborted")
            raise TimeoutError

        try:
            _in_thread(abort).result(_ABORT_PATIENCE)
        except (HostError, TimeoutError):
            self.say(
                f"warning: job {self.job or self._token} may still be running. Abort it by hand."
            )

    def _recover(self, why: str) -> str:
        """Looks for a job whose submit got no answer. Submitting it again could rent a second
        device.
        """
        for _ in range(_LOOKS_FOR_LOST_SUBMIT):
            time.sleep(self._settings.retry_wait)
            with suppress(HostError):
                if job := self.retried(
                    lambda: self.provider.find_submitted(self._token), self._settings.call_timeout
                ):
                    self.say(f"{why}, but job {job} is ours")
                    return job
        raise HostError(
            f"{why}. It was not sent again; look for a job with external id {self._token}"
        )

    def _retrying(self, worth_it: Callable[[BaseException], bool], limit: float) -> Retrying:
        def announce(state: RetryCallState) -> None:
            self.say(f"{_error_of(state)}; trying again in {state.upcoming_sleep:g} s")

        def give_up(state: RetryCallState) -> NoReturn:
            raise HostError(f"{_error_of(state)}, after {state.attempt_number} tries")

        return Retrying(
            retry=retry_if_exception(worth_it),
            wait=wait_exponential(self._settings.retry_wait, _LONGEST_BACKOFF),
            stop=stop_after_attempt(self._settings.retries) | stop_before_delay(limit),
            before_sleep=announce,
            retry_error_callback=give_up,
        )


def _error_of(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
