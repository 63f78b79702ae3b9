"""These functions wait out a server that is slow, busy or down."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import tenacity

from .errors import Outage

T = TypeVar("T")
log = logging.getLogger(__name__)

# Base classes in Python, httpx, aiohttp and botocore. They go by name because which of those
# libraries is installed depends on the user's storage.
_BROKEN_CONNECTION = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "TimeoutError",
    "TransportError",
}
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.5, max=20)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None)


def is_transient(error: BaseException) -> bool:
    # Causes count: fsspec and the Hub client both report a refused connection as a missing file.
    for cause in _causes(error):
        if isinstance(status := _status(cause), int):
            return status in (408, 429) or status >= 500
        if _BROKEN_CONNECTION & {base.__name__ for base in type(cause).__mro__}:
            return True
    return False


def _pause(attempt: tenacity.RetryCallState) -> float:
    assert attempt.outcome
    for cause in _causes(attempt.outcome.exception()):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        if (seconds := headers.get("Retry-After", "")).isdecimal():
            return int(seconds) + _BACK_OFF(attempt)
    return _BACK_OFF(attempt)


def retry(action: Callable[[], T], what: str, minutes: float) -> T:
    """Retry through time-outs, 429s, 5xxs and broken connections, then raise `Outage`."""

    def report(attempt: tenacity.RetryCallState) -> None:
        assert attempt.outcome
        log.warning("%s: %s; trying again", what, _brief(attempt.outcome.exception()))

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=_pause,
            stop=tenacity.stop_after_delay(60 * minutes),
            before_sleep=report,
        )(action)
    except tenacity.RetryError as error:
        last = _brief(error.last_attempt.exception())
        raise Outage(f"{what} stayed out of reach for {minutes:g} minutes ({last})") from None


@contextmanager
def cancelling_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool that drops its queue on exit, so that one outage is waited out only once."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _brief(error: BaseException | None) -> str:
    # Not the library's message, which can hold a signed URL.
    causes = list(_causes(error))
    status = next(filter(None, map(_status, causes)), None)
    return f"HTTP {status}" if status else type(causes[-1]).__name__
