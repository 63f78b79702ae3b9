"""Running a generator ahead of its consumer, in a process of its own.

A thread would not do: whenever it parsed JSON it would hold the interpreter lock, and the thread
that feeds the GPU would wait for that lock after every operation.
"""

import multiprocessing
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from .errors import DataError, Outage

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """The items of `produce()`, at most `depth` ahead. What it raises comes in its turn."""

    def __init__(self, produce: Callable[[], Iterator[T]], depth: int) -> None:
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(produce, sender), daemon=True)
        self._process.start()
        sender.close()
        self._items: queue.Queue[T | Exception] = queue.Queue(depth)
        threading.Thread(target=self._collect, args=(receiver,), daemon=True).start()

    def _collect(self, receiver: Connection) -> None:
        try:
            while True:
                self._items.put(receiver.recv())
        except (EOFError, OSError):
            self._items.put(RuntimeError("the data reader was killed, perhaps for lack of memory"))

    def get(self, timeout: float | None = None) -> T | None:
        """The next item, or None if it is not there in time."""
        try:
            item = self._items.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(produce: Callable[[], Iterator[T]], sender: Connection) -> None:
    # torchrun signals the whole process group, and it is for the trainer to say when to stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        for item in produce():
            sender.send(item)
        sender.send(StopIteration())
    except BrokenPipeError:
        pass
    except (DataError, Outage) as error:
        sender.send(error)
    except Exception:
        sender.send(RuntimeError(f"the data reader failed:\n{traceback.format_exc()}"))
    os._exit(0)  # threads may be in the middle of downloads that nobody will read


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
