"""The run lock lets one launch at a time into a run folder."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from filelock import Timeout

from ...checkpoints.folder import Folder
from ..errors import JobError
from .status import (
    BEAT_SECONDS,
    SILENCE_SECONDS,
    STOP_FILE,
    Status,
    file_lock,
    is_locked,
    read_status,
    write_status,
)

log = logging.getLogger(__name__)


class RunLock:
    """A local folder is held by a lock, and a remote one by a heartbeat. Death frees both.

    Making a `RunLock` only looks. Nothing is written before `held`, so a launch that is refused
    for any reason leaves the folder as it was.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.found = read_status(folder)
        self.stop_requested = False
        self.every_minute: Callable[[], object] = lambda: None  # the heartbeat calls it
        self._released = threading.Event()
        self._updating = threading.Lock()
        if self.found and self.found.state == "running" and self._is_alive(self.found):
            raise self._taken()

    def _is_alive(self, found: Status) -> bool:
        if self._folder.local:
            return is_locked(self._folder.local)
        if found.is_stale():
            return False
        log.info("waiting %d s to see whether the last launch still runs", SILENCE_SECONDS)
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 2)
            if read_status(self._folder) != found:
                return True
        return False

    def _taken(self) -> JobError:
        return JobError(
            f"another launch is training in {self._folder.url}; "
            f"end it with `slotstack stop {self._folder.url}`, or set another run.dir"
        )

    @contextmanager
    def held(self, status: Status) -> Iterator[None]:
        """Hold the folder, and keep status.json up to date. An exception marks the run failed."""
        self.status = replace(status, owner=uuid.uuid4().hex)
        with self._file_lock():
            self._claim()
            heartbeat = threading.Thread(target=self._beat, daemon=True)
            heartbeat.start()
            try:
                yield
            except BaseException as error:
                cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
                self.update(state="failed", message=cause)
                raise
            finally:
                self._released.set()
                heartbeat.join()
                with suppress(Exception):
                    write_status(self._folder, replace(self.status, seconds_left=None))

    def _file_lock(self) -> AbstractContextManager[object]:
        if not self._folder.local:
            return nullcontext()
        self._folder.local.mkdir(parents=True, exist_ok=True)
        try:
            return file_lock(self._folder.local).acquire(timeout=1)
        except Timeout:
            raise self._taken() from None

    def _claim(self) -> None:
        if read_status(self._folder) != self.found:
            raise self._taken()
        self._folder.remove(STOP_FILE)
        write_status(self._folder, self.status)
        if not self._folder.local:
            time.sleep(1)  # of two that claim at once, only the later writer goes on
            if not self._is_owner():
                raise self._taken()

    def _is_owner(self) -> bool:
        stored = read_status(self._folder)
        return stored is None or stored.owner == self.status.owner

    def update(self, **values: Any) -> None:
        """Change the status, which goes out with the next beat."""
        with self._updating:
            self.status = replace(self.status, **values)

    def _beat(self) -> None:
        last_minute = time.monotonic()
        while not self._released.wait(BEAT_SECONDS):
            # Storage may be down or full. It is for the next save to say so.
            with suppress(Exception):
                if not self._is_owner():
                    log.error("another launch took over %s; this one ends", self._folder.url)
                    os._exit(1)
                self.stop_requested = self._folder.read(STOP_FILE) is not None
                write_status(self._folder, self.status)
                if time.monotonic() - last_minute > 60:
                    last_minute = time.monotonic()
                    self.every_minute()
