"""Checkpoints, dumps and wandb are each written on a thread, so that training does not wait."""

import logging
import threading
from collections.abc import Callable
from concurrent import futures

log = logging.getLogger(__name__)


class BackgroundWriter:
    """A writer runs tasks in order. Its first failure is logged, and none ends the run."""

    def __init__(self, warning: str) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "slotstack-writer")
        self._last: list[futures.Future[None]] = []
        self._warning, self._has_warned = warning, False
        self._submitting = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        with self._submitting:
            self._last = [self._pool.submit(self._attempt, task)]

    def _attempt(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            if not self._has_warned:
                log.warning("%s: %s", self._warning, error)
            self._has_warned = True

    def wait(self, seconds: float | None = None) -> bool:
        """Wait so long for the tasks given so far, and say whether they are done."""
        return not futures.wait(self._last, seconds).not_done

    def close(self, seconds: float) -> None:
        """Wait so long, and then drop the tasks that have not begun."""
        self._pool.shutdown(wait=self.wait(seconds), cancel_futures=True)
