"""One launch at a time in a run folder."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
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
    is_locked,
    read_status,
    run_lock,
    write_status,
)

log = logging.getLogger(__name__)

_PUBLISH_SECONDS = 60


class RunLock:
    """A local folder is held by a lock, and a remote one by a heartbeat. Death frees both.

    Making a `RunLock` only looks. Nothing is written before `claim`, so a launch that is refused
    for any reason leaves the folder as it was.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.found = read_status(folder)
        self.stop_requested = False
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

    def claim(self, status: Status) -> None:
        self.status = replace(status, owner=uuid.uuid4().hex)
        if self._folder.local:
            self._folder.local.mkdir(parents=True, exist_ok=True)
            self._lock = run_lock(self._folder.local)
            with suppress(Timeout):
                self._lock.acquire(timeout=1)
            if not self._lock.is_locked:
                raise self._taken()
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
        """Goes out with the next beat."""
        with self._updating:
            self.status = replace(self.status, **values)

    def start_beating(self, publish_metrics: Callable[[], None]) -> None:
        self._heart = threading.Thread(target=self._beat, args=(publish_metrics,), daemon=True)
        self._heart.start()

    def _beat(self, publish_metrics: Callable[[], None]) -> None:
        published = time.monotonic()
        while not self._released.wait(BEAT_SECONDS):
            # Storage may be down or full. It is for the next save to say so.
            with suppress(Exception):
                if not self._is_owner():
                    log.error("another launch took over %s; this one ends", self._folder.url)
                    os._exit(1)
                self.stop_requested = self._folder.read(STOP_FILE) is not None
                write_status(self._folder, self.status)
                if time.monotonic() - published > _PUBLISH_SECONDS:
                    published = time.monotonic()
                    threading.Thread(target=_quietly, args=(publish_metrics,), daemon=True).start()

    def release(self, **values: Any) -> None:
        self._released.set()
        self._heart.join()
        _quietly(lambda: write_status(self._folder, replace(self.status, **values)))
        if self._folder.local:
            self._lock.release()


def _quietly(action: Callable[[], None]) -> None:
    with suppress(Exception):
        action()
