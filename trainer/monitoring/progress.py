"""Progress is shown as a bar on a terminal, and as plain lines elsewhere."""

import logging
import math
import statistics
import sys
import threading
import time
from collections import deque
from datetime import timedelta

from tqdm import tqdm

from ..errors import printable
from .metrics import Row

_LINE_SECONDS = 10


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.WARNING
        say(self.format(record), is_error)


def say(text: str, is_error: bool = False) -> None:
    stream = sys.stderr if is_error else sys.stdout
    try:
        tqdm.write(printable(text), stream)
        stream.flush()
    except OSError:  # a closed terminal or a full log must not cost the save
        pass


def log_to_console() -> None:
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed rank would leak
    logger = logging.getLogger("slotstack")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO)


class Progress:
    def __init__(self, step: int, steps: int, batch_tokens: int) -> None:
        self._steps, self._batch_tokens = steps, batch_tokens
        self._speeds: deque[float] = deque(maxlen=50)
        self._last_line = -math.inf
        self._bar = tqdm(
            total=steps,
            initial=step,
            disable=None,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total}  {desc}",
        )

    def seconds_left(self, step: int) -> float:
        # The median, so that the step that compiled does not count.
        speed = statistics.median_high(self._speeds or [math.inf])
        return (self._steps - step) * self._batch_tokens / speed

    def show_step(self, row: Row) -> None:
        if "loss" not in row:
            self._bar.update()
            return
        self._speeds.append(row["tokens_per_s"])
        left = timedelta(seconds=round(self.seconds_left(row["step"])))
        mfu = f"{row['mfu']:.1%}" if "mfu" in row else "unknown"
        text = f"loss {row['loss']:.4f}  {row['tokens_per_s']:,.0f} tokens/s  MFU {mfu}"
        text += f"  {left} left"
        if not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update()
        elif time.monotonic() - self._last_line > _LINE_SECONDS or row["step"] == self._steps:
            self._last_line = time.monotonic()
            say(f"step {row['step']}/{self._steps}  {text}")

    def show_validation(self, row: Row) -> None:
        probes = "  ".join(
            f"{key.split('/')[1]} {value:.0%}" for key, value in row.items() if "/accuracy" in key
        )
        text = f"step {row['step']}/{self._steps}  val_loss {row['val_loss']:.4f}"
        say(f"{text}  probes: {probes}" if probes else text)

    def close(self) -> None:
        self._bar.close()
