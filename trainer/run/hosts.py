"""A run on one host's own disk must not start over when another host becomes rank 0.

The host with the checkpoints is made rank 0. Each other host keeps a note of where they are, and
refuses to train without that host.
"""

from contextlib import suppress

from ...checkpoints.folder import Folder
from ...checkpoints.store import CheckpointStore
from ..errors import JobError
from .status import STATUS_FILE, read_status

NOTE_FILE = "kept-on-another-host"


def precedence(url: str) -> int:
    """Return this host's claim to be rank 0, which is the higher the more it has of the run."""
    with suppress(OSError):  # rank 0 reports a folder that cannot be read
        if folder := _on_disk(url):
            if _noted_host(folder):
                return 1
            if steps := CheckpointStore(folder).steps():
                return 2 + steps[-1]
            return 2 if STATUS_FILE in folder.names() else 0
    return 0


def note_host(url: str, host: str, owner: str) -> None:
    """Note which host has the run, unless this one sees that launch's folder too."""
    with suppress(OSError):
        if (folder := _on_disk(url)) and (seen := _owner(folder)) != owner:
            folder.write(NOTE_FILE, f"{host}\n{seen}".encode())


def refuse_if_kept_elsewhere(folder: Folder) -> None:
    if folder.local and (host := _noted_host(folder)):
        raise JobError(
            f"{folder.url} is on the disk of the host {host}, which has not joined. Start that "
            "host too, or copy its folder here. A run.dir on a shared disk or in a bucket needs no "
            f"particular host. To do without it, remove {folder.url}/{NOTE_FILE}"
        )


def _noted_host(folder: Folder) -> str | None:
    """Return the host in the note. It is void if a launch has since shown up in this folder."""
    host, _, seen = (folder.read(NOTE_FILE) or b"").decode(errors="replace").partition("\n")
    return host if seen == _owner(folder) else None


def _owner(folder: Folder) -> str:
    return status.owner if (status := read_status(folder)) else ""


def _on_disk(url: str) -> Folder | None:
    # Other ranks than 0 need no access to a bucket.
    return None if "://" in url.removeprefix("file://") else Folder(url)
