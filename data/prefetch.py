"""A prefetcher runs a generator ahead of its consumer, in a process of its own.

A thread would not do: whenever it parsed JSON it would hold the interpreter lock, and the thread
that feeds the GPU would wait for that lock after every operation. Nor would a process pool, which
runs the caller's main file again and leaves a resource tracker behind.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

from .errors import DataError, Outage

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """A prefetcher holds at most `depth` items of `produce()`, and raises its errors in turn."""

    def __init__(self, produce: Callable[[], Iterator[T]], depth: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,  # or Ctrl-C would end it before it can ignore that
        )
        self._pipe = ThreadPoolExecutor(1, "slotstack-prefetch")
        self._pipe.submit(_send, pickle.dumps(produce), self._process.stdin)
        self._ahead = deque(self._pipe.submit(self._receive) for _ in range(depth))

    def _receive(self) -> T:
        assert self._process.stdout
        try:
            item = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise RuntimeError("the data reader was killed, perhaps for lack of memory") from None
        if isinstance(item, Exception):
            raise item
        return item

    def get(self, timeout: float | None = None) -> T | None:
        """Return the next item, or None if it is not there in time."""
        if wait([self._ahead[0]], timeout).not_done:
            return None
        self._ahead.append(self._pipe.submit(self._receive))
        return self._ahead.popleft().result()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
            self._pipe.shutdown(cancel_futures=True)


def _send(content: bytes, pipe: Any) -> None:
    pipe.write(content)
    pipe.flush()


def _serve() -> None:
    # Slurm signals every process of a job, and it is for the trainer to say when to stop.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the pipe
    try:
        produce = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_die_with_parent, daemon=True).start()
        for item in produce():
            _send(pickle.dumps(item), pipe)
        ending: Exception = StopIteration()
    except (DataError, Outage) as error:
        ending = error
    except Exception:
        ending = RuntimeError(f"the data reader failed:\n{traceback.format_exc()}")
    with suppress(BrokenPipeError):
        _send(pickle.dumps(ending), pipe)
    os._exit(0)  # threads may be in the middle of downloads that nobody will read


def _die_with_parent() -> None:
    os.read(0, 1)  # the parent sends no more, so this returns when its end of the pipe closes
    os._exit(0)
