"""Each of these errors ends a command with one message and its own exit code."""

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


class Reported(Exception):
    """End with this exit code. The reason has been given, as a rule by a child process."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


_EXIT_CODES = {JobError: 2, DataError: 2, CheckpointError: 2, RunFailed: 1, Outage: 75}
EXPLAINED = tuple(_EXIT_CODES)


def exit_code(error: Exception) -> int:
    return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))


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
        if isinstance(error, OSError) or type(error).__module__.startswith("botocore"):
            raise JobError(f"cannot use {url}: {error}") from error
        raise
