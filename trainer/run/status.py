"""status.json says what a run is doing, and its heartbeat shows the run to be alive."""

import json
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from ...checkpoints.folder import Folder
from ..errors import JobError

STATUS_FILE = "status.json"
STOP_FILE = "stop"
BEAT_SECONDS = 2
SILENCE_SECONDS = 12  # a remote run whose status stands still for this long is dead
STALE_SECONDS = 60  # the same judged at a glance, with room for clocks that differ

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
    updated: float = 0  # Unix time
    owner: str = ""  # drawn at each launch

    def is_stale(self) -> bool:
        return time.time() - self.updated > STALE_SECONDS


def read_status(folder: Folder) -> Status | None:
    try:
        stored = json.loads(folder.read(STATUS_FILE) or b"")
    except ValueError:
        return None
    # A status that predates this field says so only in its message.
    stored.setdefault(
        "diverged", "the loss or gradient was not finite" in stored.get("message", "")
    )
    return Status(**{f.name: stored[f.name] for f in fields(Status) if f.name in stored})


def write_status(folder: Folder, status: Status) -> None:
    folder.write(STATUS_FILE, json.dumps(asdict(status) | {"updated": time.time()}).encode())


def file_lock(folder: Path) -> FileLock:
    """Return the lock that a local run holds. The system frees it when the process dies."""
    return FileLock(folder / ".lock", thread_local=False)


def is_locked(folder: Path) -> bool:
    try:
        with file_lock(folder).acquire(timeout=0):
            return False
    except Timeout:
        return True


def current_status(folder: Folder) -> Status:
    """Return the stored status, except that a run that died while running has failed."""
    status = read_status(folder)
    if status is None:
        raise JobError(f"{folder.url} is not a run folder: it has no {STATUS_FILE}")
    if status.state != "running":
        return status
    if is_locked(folder.local) if folder.local else not status.is_stale():
        return status
    if (latest := read_status(folder)) and latest.state != "running":  # it ended just now
        return latest
    message = "it was killed or lost its machine; run the same command to resume"
    return replace(status, state="failed", message=message, seconds_left=None)
