"""The processes of one job, and how they agree."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..config.job import RunSettings
from ..errors import EXPLAINED, JobError
from . import hardware
from .rendezvous import Rendezvous
from .watchdog import Watchdog

T = TypeVar("T")
Held = TypeVar("Held")

POLL_SECONDS = 0.5


class Ranks:
    """Rank 0 is the lead: it alone reads the source and writes the run folder.

    From the first moment to `close`, a rank ends if it has not heard from all the others for
    `hang_minutes`: each exchange on the host feeds its watchdog.
    """

    def __init__(self, hang_minutes: float = RunSettings.hang_minutes) -> None:
        self.watchdog = Watchdog(hang_minutes)
        meeting, fault = Rendezvous(), ""
        self.rank, self.world_size = meeting.rank, meeting.world_size
        try:
            self.device = hardware.rank_device()
        except JobError as error:
            fault = f"rank {self.rank}: {error}" if self.world_size > 1 else str(error)
        if faults := [*filter(None, meeting.exchange("device", fault))]:
            raise JobError(faults[0])  # on every rank, though one card alone may be at fault
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed insists
        timeout = timedelta(days=1, minutes=self.watchdog.minutes)  # the watchdog comes first
        dist.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            store=meeting.store,
            rank=self.rank,
            world_size=self.world_size,
            timeout=timeout,
        )
        # Decisions travel on the host, so that none of them waits for a GPU.
        self._host: Any = dist.new_group(backend="gloo", timeout=timeout)
        self.watchdog.feed()

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def on_lead(self, action: Callable[[], T], is_reading: bool = False) -> T | None:
        """Run on the lead, which alone gets the result. If it raises, all ranks raise.

        Reading may take any time, as indexing a source or fetching a checkpoint can take hours.
        """
        result = error = None
        with self._staying_in_touch() if is_reading else nullcontext():
            if self.is_rank0:
                try:
                    result = action()
                except EXPLAINED as raised:
                    error = raised
        if error := self._told(error):
            raise error
        return result

    @contextmanager
    def _staying_in_touch(self) -> Iterator[None]:
        """Keep the ranks meeting, on a thread, until the lead has left the block."""
        has_left = threading.Event()

        def keep_meeting() -> None:
            with suppress(RuntimeError):  # a rank is gone, which the next exchange will report
                while not self.all_reduce_max(self.is_rank0 and has_left.wait(POLL_SECONDS))[0]:
                    pass

        thread = threading.Thread(target=keep_meeting, daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_left.set()
            thread.join()

    def ask(self, held: Held | None, question: Callable[[Held], T], is_reading: bool = False) -> T:
        """Put a question to something that only the lead holds. All ranks get the answer."""
        return self._told(self.on_lead(lambda: question(cast(Held, held)), is_reading))

    def _told(self, value: Any) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self._host)
        self.watchdog.feed()
        return box[0]

    def all_reduce(self, values: Sequence[float], op: Any = dist.ReduceOp.SUM) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(totals, op, group=self._host)
        self.watchdog.feed()
        return totals.tolist()

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._host)
        self.watchdog.feed()
        return values

    def all_reduce_max(self, *values: int) -> list[int]:
        return [int(value) for value in self.all_reduce(values, dist.ReduceOp.MAX)]

    def broadcast(self, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The lead's tensor, on every rank's device."""
        spread = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        if tensor is not None:
            spread.copy_(tensor, non_blocking=True)
        if self.world_size > 1:
            dist.broadcast(spread, src=0)
        return spread

    def close(self) -> None:
        dist.barrier(self._host)
        dist.destroy_process_group()
        self.watchdog.close()
