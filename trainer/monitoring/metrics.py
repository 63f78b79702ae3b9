"""metrics.jsonl is the run's record, with one line for each step."""

import json
import math
import os
import threading
from contextlib import suppress
from typing import Any

from ...checkpoints.folder import Folder
from ..errors import TakenOver

METRICS_FILE = "metrics.jsonl"

Row = dict[str, Any]


def read_rows(folder: Folder) -> list[Row]:
    return parse_rows(folder.read(METRICS_FILE) or b"")


def parse_rows(content: bytes) -> list[Row]:
    """Parse the metrics, leaving out any line that is unfinished or damaged."""
    rows = []
    for line in content.splitlines():
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                rows.append(row)
    return rows


def finite(value: Any) -> Any:
    """Replace NaN and the infinities, which JSON does not have, by None."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsLog:
    """A local file follows each step. A remote one is replaced whole by `publish`.

    The rows are also kept here, so a file that was removed or changed is simply written again.
    """

    def __init__(self, folder: Folder, rows: list[Row]) -> None:
        """Start the file over with these rows."""
        self.rows = rows
        self._folder = folder
        self._content = bytearray(b"".join(map(_line, rows)))
        self._last_line_at = len(self._content) - (len(_line(rows[-1])) if rows else 0)
        self._right_until = self._file_size = len(self._content)
        self._lock = threading.Lock()
        self._upload_lock = threading.Lock()
        folder.write(METRICS_FILE, self.content())

    def content(self) -> bytes:
        return bytes(self._content)

    def append(self, row: Row) -> None:
        self.rows.append(finite(row))
        self._last_line_at = len(self._content)
        self._set_last_line()

    def amend(self, values: Row) -> None:
        """Add to the last row. Its line is overwritten, and so is never absent."""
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
                self._folder.write(METRICS_FILE, self.content())

    def _set_last_line(self) -> None:
        with self._lock:
            self._content[self._last_line_at :] = _line(self.rows[-1])
            self._right_until = min(self._right_until, self._last_line_at)
            if self._folder.local:
                with suppress(OSError, TakenOver):  # the rows wait here, and a save reports it
                    self._write_tail()

    def _write_tail(self) -> None:
        assert self._folder.local
        self._folder.check()
        self._folder.local.mkdir(parents=True, exist_ok=True)
        handle = os.open(self._folder.local / METRICS_FILE, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(handle, "wb") as file:
            start = self._right_until if os.fstat(handle).st_size == self._file_size else 0
            file.seek(start)
            file.write(self._content[start:])
            file.truncate()
        self._right_until = self._file_size = len(self._content)


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
