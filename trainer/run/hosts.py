"""A run on one host's own disk must not start over when another host becomes rank 0.

The host with the checkpoints is made rank 0. Each other host keeps a note of where they are, and
refuses to begin anew without that host.
"""

from contextlib import suppress

from ...checkpoints.folder import Folder
from ...checkpoints.store import CheckpointStore
from ..errors import JobError
from .status import STATUS_FILE

NOTE_FILE = "kept-on-another-host"


def precedence(url: str) -> int:
    """Return this host's claim to be rank 0, which is the higher the more it has of the run."""
    with suppress(OSError):  # rank 0 reports a folder that cannot be read
        if folder := _on_disk(url):
            if steps := CheckpointStore(folder).steps():
                return 2 + steps[-1]
            names = folder.names()
            return 2 if STATUS_FILE in names else int(NOTE_FILE in names)
    return 0


def note_host(url: str, host: str) -> None:
    """Note which host has the run, unless this one sees it too."""
    with suppress(OSError):
        if (folder := _on_disk(url)) and STATUS_FILE not in folder.names():
            folder.write(NOTE_FILE, host.encode())


def refuse_if_kept_elsewhere(folder: Folder) -> None:
    if (host := folder.read(NOTE_FILE)) and STATUS_FILE not in folder.names():
        raise JobError(
            f"{folder.url} is on the disk of the host {host.decode(errors='replace')}, which has "
            "not joined. Start that host too, or copy its folder here. A run.dir on a shared disk "
            f"or in a bucket needs no particular host. To start over, remove {NOTE_FILE} there"
        )


def _on_disk(url: str) -> Folder | None:
    # Other ranks than 0 need no access to a bucket.
    return None if "://" in url.removeprefix("file://") else Folder(url)
