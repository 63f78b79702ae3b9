"""status.json says what a run is doing, and its heartbeat shows the run to be alive."""

import errno
import json
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from ...checkpoints.folder import Folder
from ...data.locks import is_locked
from ..errors import JobError, printable

STATUS_FILE = "status.json"
STOP_FILE = "stop"
LOCK_FILE = ".lock"
BEAT_SECONDS = 2
SILENCE_SECONDS = 12  # a run whose status stands still for this long is dead
STALE_SECONDS = 60  # the same judged at a glance, with room for clocks that differ

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

State = Literal["running", "stopped", "failed", "done"]


@dataclass(frozen=True)
class Status:
    state: State
    step: int
    steps: int
    message: str = ""
    loss: float | None = None
    val_loss: float | None = None
    tokens_per_s: float | None = None
    seconds_left: float | None = None
    last_checkpoint: int | None = None
    diverged: bool = False
    warning: str = ""  # that saves are failing, or that the result is poor
    updated: float = 0  # Unix time
    owner: str = ""  # drawn at each launch
    locked_on: str = ""  # the host whose file lock the launch holds, if it has one

    def is_stale(self) -> bool:
        return time.time() - self.updated > STALE_SECONDS


_STATUS = TypeAdapter(Status)


def read_status(folder: Folder) -> Status | None:
    """Return the stored status, or None if it is missing or damaged."""
    content = folder.read(STATUS_FILE) or b""
    try:
        status = _STATUS.validate_json(content)
    except ValueError:
        return None
    if b'"diverged"' not in content:  # a status that predates the field says so in its message
        return replace(status, diverged="the loss or gradient was not finite" in status.message)
    return status


def write_status(folder: Folder, status: Status) -> None:
    texts = {"message": printable(status.message), "warning": printable(status.warning)}
    content = json.dumps(asdict(status) | texts | {"updated": time.time()}).encode()
    try:
        folder.write(STATUS_FILE, content)
    except OSError as error:
        if not folder.local or error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # A full disk has no room for a new file, and the block that this one has will do.
        with (folder.local / STATUS_FILE).open("r+b") as file:
            file.write(content)
            file.truncate()


def this_host() -> str:
    """Name the running kernel, which the containers on a host share, as they do its locks."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""


def is_alive_by_lock(folder: Folder, status: Status) -> bool | None:
    """Say whether the launch that wrote a status lives, or return None if only its heartbeat can.

    A shared disk may keep each host's locks apart, so a free lock counts only on the launch's host.
    """
    is_held = is_locked(folder.local / LOCK_FILE) if folder.local else None
    is_same_host = status.locked_on and status.locked_on == this_host()
    return is_held if is_held or is_same_host else None


def current_status(folder: Folder) -> Status:
    """Return the stored status, except that a run that died while running has failed."""
    status = read_status(folder)
    if status is None and STATUS_FILE in folder.names():
        raise JobError(f"{folder.url}/{STATUS_FILE} is damaged; resuming the run writes it anew")
    if status is None:
        raise JobError(f"{folder.url} is not a run folder: it has no {STATUS_FILE}")
    if status.state != "running":
        return status
    is_alive = is_alive_by_lock(folder, status)
    if is_alive or (is_alive is None and not status.is_stale()):
        return status
    if (latest := read_status(folder)) and latest.state != "running":  # it ended just now
        return latest
    message = "it was killed, or lost its machine or its storage; run the same command to resume"
    return replace(status, state="failed", message=message, seconds_left=None)
