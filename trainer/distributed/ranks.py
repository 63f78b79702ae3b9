"""`Ranks` connects the processes of one job, and passes values between them."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..config.job import RunSettings
from ..errors import EXPLAINED, JobError
from . import hardware
from .rendezvous import Rendezvous
from .watchdog import Watchdog

T = TypeVar("T")

POLL_SECONDS = 0.5


class Ranks:
    """This object joins the process group. As a context manager, it also leaves it.

    From the first moment to `close`, a rank ends if it has not heard from all the others for
    `hang_minutes`: each exchange on the host feeds its watchdog.
    """

    def __init__(self, hang_minutes: float = RunSettings.hang_minutes, precedence: int = 0) -> None:
        """Connect to the others. Of several hosts, that of the highest precedence has rank 0."""
        self.watchdog, self._excepthook = Watchdog(hang_minutes), sys.excepthook
        self.is_left_behind = False
        try:
            self._connect(precedence)
        except BaseException:
            self.watchdog.close()
            raise

    def _connect(self, precedence: int) -> None:
        rendezvous, fault = Rendezvous(precedence), ""
        self.rank, self.world_size = rendezvous.rank, rendezvous.world_size
        try:
            self.device = hardware.rank_device()
        except JobError as error:
            fault = f"rank {self.rank}: {error}" if self.world_size > 1 else str(error)
        if faults := [*filter(None, rendezvous.exchange("device", fault))]:
            raise JobError(faults[0])  # on every rank, though one card alone may be at fault
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed insists
        timeout = timedelta(days=1, minutes=self.watchdog.minutes)  # the watchdog comes first
        dist.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            store=rendezvous.store,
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

    @property
    def spans_hosts(self) -> bool:
        return self.world_size > hardware.ranks_on_host()

    def find_who_leaves(self, is_signalled: bool) -> None:
        """Set `is_left_behind` if a signal has stopped the job, and none came to this host."""
        host = os.environ.get("GROUP_RANK")
        self.is_left_behind = (host, True) not in self.all_gather((host, is_signalled))

    def run_on_rank0(self, action: Callable[[], T], may_be_slow: bool = False) -> T:
        """Run an action on rank 0, and give every rank its result or raise its error on all.

        A slow action may take any time, as indexing a source or fetching a checkpoint takes hours.
        """
        result = error = None
        with self._staying_in_touch() if may_be_slow else nullcontext():
            if self.is_rank0:
                try:
                    result = action()
                except EXPLAINED as raised:
                    error = raised
        result, error = self.broadcast_object((result, error))
        if error:
            raise error
        return cast(T, result)

    @contextmanager
    def _staying_in_touch(self) -> Iterator[None]:
        """Keep the ranks meeting, on a thread, until rank 0 has left the block."""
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

    def broadcast_object(self, value: T) -> T:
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
        """Return rank 0's tensor on every rank's device."""
        on_device = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        if tensor is not None:
            on_device.copy_(tensor, non_blocking=True)
        if self.world_size > 1:
            dist.broadcast(on_device, src=0)
        return on_device

    def close(self, wait_for_others: bool = True) -> None:
        if wait_for_others:
            dist.barrier(self._host)
        dist.destroy_process_group()
        sys.excepthook = self._excepthook  # torch wraps it for each group
        del self._host  # its threads last as long as it does
        self.watchdog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(wait_for_others=kind is None)
