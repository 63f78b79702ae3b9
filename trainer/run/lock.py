"""The run lock lets one launch at a time write in a run folder."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import tenacity

from ...checkpoints.folder import Folder
from ...data.locks import locked
from ..errors import JobError, TakenOver
from .status import (
    BEAT_SECONDS,
    LOCK_FILE,
    SILENCE_SECONDS,
    STOP_FILE,
    Status,
    is_alive_by_lock,
    read_status,
    this_host,
    write_status,
)

log = logging.getLogger(__name__)


class RunLock:
    """The owner of a run is the launch that status.json names, for as long as its heart beats.

    On a disk the owner also holds a file lock, by which its own host sees its death at once.
    Making a `RunLock` only looks. Nothing is written before `held`, so a launch that is refused
    for any reason leaves the folder as it was.
    """

    def __init__(self, url: str) -> None:
        self._folder = Folder(url, self.check, own_connections=True)
        self._owner, self._found = uuid.uuid4().hex, read_status(self._folder)
        self.stop_requested = False
        self.loss: TakenOver | None = None
        self.every_minute: Callable[[], object] = lambda: None  # the heartbeat calls it
        self._released = threading.Event()
        self._updating = threading.Lock()
        if self._found and self._found.state == "running" and self._is_alive(self._found):
            raise self._taken()

    def _is_alive(self, found: Status) -> bool:
        if (is_alive := is_alive_by_lock(self._folder, found)) is not None:
            return is_alive
        if found.is_stale():
            return False
        log.info("waiting %d s to see whether the last launch still runs", SILENCE_SECONDS)
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 2)
            if (latest := read_status(self._folder)) not in (found, None):
                self._found = latest
                return latest.state == "running"
        return False

    def _taken(self) -> JobError:
        return JobError(
            f"another launch is training in {self._folder.url}; "
            f"end it with `slotstack stop {self._folder.url}`, or set another run.dir"
        )

    def check(self) -> None:
        """Raise if another launch has taken the run over. It is called before every write."""
        stored = None if self.loss else read_status(self._folder)
        if stored and stored.owner != self._owner and stored != self._found:
            self.loss = TakenOver(f"another launch took over {self._folder.url}; this one ends")
        if self.loss:
            raise self.loss

    @contextmanager
    def held(self, status: Status) -> Iterator[None]:
        """Hold the folder, and keep status.json up to date. An exception marks the run failed."""
        self.status = replace(status, owner=self._owner)
        with ExitStack() as stack:
            try:
                self.update(locked_on=this_host() if self._lock_file(stack) else "")
                self._claim()
            except (BlockingIOError, TakenOver):
                raise self._taken() from None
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

    # `slotstack status` holds the lock for a moment to see whether it is free.
    @tenacity.retry(
        wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_attempt(5), reraise=True
    )
    def _lock_file(self, stack: ExitStack) -> bool:
        if not self._folder.local:
            return False
        self._folder.local.mkdir(parents=True, exist_ok=True)
        return stack.enter_context(locked(self._folder.local / LOCK_FILE, wait=False))

    def _claim(self) -> None:
        self._folder.remove(STOP_FILE)
        write_status(self._folder, self.status)
        if not self.status.locked_on:
            time.sleep(1)  # of two that claim at once, only the later writer goes on
            self.check()

    def update(self, **values: Any) -> None:
        """Change the status, which goes out with the next beat."""
        with self._updating:
            self.status = replace(self.status, **values)

    def _beat(self) -> None:
        last_minute = time.monotonic()
        while not self._released.wait(BEAT_SECONDS) and not self.loss:
            # Storage may be down or full. It is for the next save to say so.
            with suppress(Exception):
                write_status(self._folder, self.status)
            with suppress(Exception):
                self.stop_requested = self._folder.read(STOP_FILE) is not None
                if time.monotonic() - last_minute > 60:
                    last_minute = time.monotonic()
                    self.every_minute()
