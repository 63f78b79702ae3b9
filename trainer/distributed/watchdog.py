"""The watchdog ends a process that hangs, so that its GPU is not paid for in vain."""

import faulthandler
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LONGEST_MINUTES = 365 * 24 * 60  # timers overflow on much more


class Watchdog:
    """A watchdog prints every thread's stack and exits with 1, unless fed within `minutes`.

    Its timer needs neither the interpreter lock nor a signal, so it also ends a stuck CUDA call.
    """

    def __init__(self, minutes: float) -> None:
        self.minutes, self._has_deadline = min(minutes, _LONGEST_MINUTES), False
        self.feed()

    def feed(self) -> None:
        if not self._has_deadline:
            _arm(self.minutes)

    @contextmanager
    def deadline(self, minutes: float) -> Iterator[Callable[[], None]]:
        """Give a block so long, however often the watchdog is fed. What it yields starts anew."""
        _arm(minutes)
        self._has_deadline = True
        try:
            yield lambda: _arm(minutes)
        finally:
            self._has_deadline = False
            self.feed()

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()


def _arm(minutes: float) -> None:
    faulthandler.dump_traceback_later(60 * min(minutes, _LONGEST_MINUTES), exit=True, file=2)
