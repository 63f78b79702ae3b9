"""Each of these errors ends a command with one message and its own exit code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..checkpoints.errors import CheckpointError
from ..data.errors import DataError, Outage
from ..data.network import is_transient


class JobError(Exception):
    """The job, or what was asked of a run, is wrong."""


class RunFailed(Exception):
    """Training cannot go on, through no mistake in the job."""


class Diverged(RunFailed):
    """The loss or the gradient has stopped being finite."""


class TakenOver(RunFailed):
    """Another launch owns the run now, so this one may change nothing in it."""


class Reported(Exception):
    """End with this exit code. The reason has been given, as a rule by a child process."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


_EXIT_CODES = {JobError: 2, DataError: 2, CheckpointError: 2, RunFailed: 1, Outage: 75}
EXPLAINED = tuple(_EXIT_CODES)
_STORAGE_LIBRARIES = ("aiohttp", "botocore", "gcsfs", "google", "paramiko")  # with their own errors


def exit_code(error: Exception) -> int:
    return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))


def printable(text: str) -> str:
    """Prepare a message for the terminal, status.json or wandb.

    A library's error may quote a signed URL, and a file's name may hold a terminal's escape codes.
    """
    text = re.sub(r"(?<=://)[^/\s@]*:[^/\s]*@|(?i:(?<=https://)|(?<=http://))[^/\s]*@", "", text)
    text = re.sub(r"(?i:https?)://[^\s'\"]*", lambda url: url[0].partition("?")[0], text)
    return without_escapes(text)


def without_escapes(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


@contextmanager
def storage_errors(url: str) -> Iterator[None]:
    """Turn whatever a file system raises into one message."""
    try:
        yield
    except EXPLAINED:
        raise
    except Exception as error:
        if is_transient(error):
            raise Outage(f"{url} is out of reach: {error}") from error
        if isinstance(error, OSError) or type(error).__module__.startswith(_STORAGE_LIBRARIES):
            raise JobError(f"cannot use {url}: {error}") from error
        raise
