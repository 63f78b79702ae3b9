"""The errors that end a command with one message, and the exit code of each."""

from ..checkpoints.errors import CheckpointError
from ..data.errors import DataError, Outage


class JobError(Exception):
    """The job, or what was asked of a run, is wrong."""


class RunFailed(Exception):
    """Training cannot go on, through no mistake in the job."""


_EXIT_CODES = {JobError: 2, DataError: 2, CheckpointError: 2, RunFailed: 1, Outage: 75}
EXPLAINED = tuple(_EXIT_CODES)


def exit_code(error: Exception) -> int:
    return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
