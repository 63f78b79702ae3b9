"""Checkpoints, dumps and wandb are each written on a thread, so that training does not wait."""

import logging
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

log = logging.getLogger(__name__)


class BackgroundWriter:
    """A writer runs tasks in order. A task that fails is logged, and does not end the run."""

    def __init__(self, warning: str, warns_once: bool = False) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "slotstack-writer")
        self._last: futures.Future[None] | None = None
        self._warning, self._warns_once, self._is_quiet = warning, warns_once, False
        self._submitting = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        with self._submitting:
            self._last = self._pool.submit(self._attempt, task)

    def _attempt(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            if not self._is_quiet:
                log.warning("%s: %s", self._warning, error)
            self._is_quiet = self._warns_once

    def wait(self, seconds: float | None = None) -> bool:
        """Wait so long for the tasks given so far, and say whether they are over."""
        if not (last := self._last):
            return True
        with suppress(TimeoutError, futures.CancelledError):
            last.result(seconds)
        return last.done()

    def close(self, seconds: float) -> bool:
        """Wait so long, drop the tasks that have not begun, and say whether all were over."""
        is_over = self.wait(seconds)
        self._pool.shutdown(wait=is_over, cancel_futures=True)
        return is_over
