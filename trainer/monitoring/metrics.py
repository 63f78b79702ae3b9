"""metrics.jsonl is the run's record, with one line for each step."""

import json
import math
import os
import threading
from contextlib import suppress
from typing import Any

from ...checkpoints.folder import Folder

METRICS_FILE = "metrics.jsonl"

Row = dict[str, Any]


def read_rows(folder: Folder) -> list[Row]:
    """Read the metrics, leaving out any line that a crash left unfinished."""
    rows = []
    for line in (folder.read(METRICS_FILE) or b"").splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def finite(value: Any) -> Any:
    """Replace NaN and the infinities, which JSON does not have, by None."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsLog:
    """A local file follows each step. A remote one is replaced whole by `publish`."""

    def __init__(self, folder: Folder, rows: list[Row]) -> None:
        """Start the file over with these rows."""
        self.rows = rows
        self._folder = folder
        self._content = bytearray(b"".join(map(_line, rows)))
        self._last_line_at = len(self._content) - (len(_line(rows[-1])) if rows else 0)
        self._written = len(self._content)
        self._lock = threading.Lock()
        self._upload_lock = threading.Lock()
        folder.write(METRICS_FILE, bytes(self._content))

    def append(self, row: Row) -> None:
        self.rows.append(finite(row))
        self._last_line_at = len(self._content)
        self._set_last_line()

    def amend(self, values: Row) -> None:
        """Add to the last row. Its line only grows, so it is overwritten and never absent."""
        self.rows[-1] |= finite(values)
        self._set_last_line()

    def publish(self) -> None:
        """Make every row durable."""
        if self._folder.local:
            with self._lock:
                self._write_tail()
            with open(self._folder.local / METRICS_FILE, "rb") as file:
                os.fsync(file.fileno())
        else:
            with self._upload_lock:  # or an older copy could land last
                self._folder.write(METRICS_FILE, bytes(self._content))

    def _set_last_line(self) -> None:
        with self._lock:
            self._content[self._last_line_at :] = _line(self.rows[-1])
            self._written = min(self._written, self._last_line_at)
            if self._folder.local:
                with suppress(OSError):  # a full disk: the rows wait here for room
                    self._write_tail()

    def _write_tail(self) -> None:
        assert self._folder.local
        with open(self._folder.local / METRICS_FILE, "r+b") as file:
            file.seek(self._written)
            file.write(self._content[self._written :])
        self._written = len(self._content)


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
