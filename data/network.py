"""These functions wait out a server that is slow, busy or down."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import tenacity

from .errors import DataError, Outage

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
_LONGEST_PAUSE_SECONDS = 600
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.5, max=20)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__  # `datasets` raises `from None`


def _response(error: BaseException) -> Any:
    response = getattr(error, "response", None)
    return error if response is None else response


def _status(error: BaseException) -> int | None:
    if isinstance(response := _response(error), dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # httpx, aiohttp and gcsfs
    values = (str(getattr(response, name, "")) for name in ("status_code", "status", "code"))
    return next((int(value) for value in values if re.fullmatch(r"[45]\d\d", value)), None)


def is_transient(error: BaseException) -> bool:
    # Causes count: fsspec and the Hub client both report a refused connection as a missing file.
    for cause in _causes(error):
        if status := _status(cause):
            # A server that redirects has accepted us. The Hub's CDN refuses during its own faults.
            is_from_cdn = status in (401, 403) and getattr(_response(cause), "history", None)
            return status in (408, 429) or status >= 500 or bool(is_from_cdn)
        if _BROKEN_CONNECTION & {base.__name__ for base in type(cause).__mro__}:
            return True
    return False


def _asked_pause(attempt: tenacity.RetryCallState) -> int:
    """Return the seconds that the server has asked us to wait, if it has."""
    assert attempt.outcome
    for cause in _causes(attempt.outcome.exception()):
        headers = getattr(_response(cause), "headers", None) or {}
        asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        # The Hub sends this one with every answer. `t` is the time until its window ends.
        if _status(cause) == 429:
            asked = asked or re.search(r"\bt\s*=\s*(\d+)", headers.get("RateLimit", ""))
        if asked:
            return min(int(asked[1]), _LONGEST_PAUSE_SECONDS)
    return 0


def retry(
    action: Callable[[], T], what: str, minutes: float, give_up: threading.Event | None = None
) -> T:
    """Retry through time-outs, 429s, 5xxs and broken connections, then raise `Outage`."""
    give_up = give_up or threading.Event()

    def is_over(attempt: tenacity.RetryCallState) -> bool:
        # A rate limit is no outage, and its window may be longer than we would wait for one.
        limit = 60 * minutes + (_LONGEST_PAUSE_SECONDS if _asked_pause(attempt) else 0)
        return give_up.is_set() or (attempt.seconds_since_start or 0) >= limit

    def report(attempt: tenacity.RetryCallState) -> None:
        assert attempt.outcome
        log.warning("%s: %s; trying again", what, _brief(attempt.outcome.exception()))

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=lambda attempt: _asked_pause(attempt) + _BACK_OFF(attempt),
            stop=is_over,
            sleep=tenacity.sleep_using_event(give_up),
            before_sleep=report,
        )(action)
    except tenacity.RetryError as error:
        last = _brief(error.last_attempt.exception())
        raise Outage(f"{what} stayed out of reach for {minutes:g} minutes ({last})") from None
    except Exception as error:
        if 402 not in map(_status, _causes(error)):
            raise
        raise DataError(
            f"{what}: the server asks for payment (HTTP 402), as the Hub does once an account or "
            "an address has used up its downloads. Set HF_TOKEN to an account that has some left"
        ) from None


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
