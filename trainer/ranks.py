"""The processes of one job, and how they agree."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import EXPLAINED, JobError
from .hardware import keep_freed_memory, ranks_on_host

T = TypeVar("T")
Held = TypeVar("Held")

# The lead may spend hours indexing a source or fetching a checkpoint while the others wait.
# Once training has begun, it is the watchdog that ends a job that hangs.
_PATIENCE = timedelta(days=1)


class Ranks:
    """Rank 0 is the lead: it alone reads the source and writes the run folder."""

    def __init__(self) -> None:
        self.device = _choose_device()
        if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
            store, self.rank, self.count = next(dist.rendezvous("env://"))
            store = _unused_corner(store, self.rank, self.count)
        else:
            store, self.rank, self.count = dist.HashStore(), 0, 1
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed insists
        dist.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.count,
            timeout=_PATIENCE,
        )
        # Decisions travel on the host, so that none of them waits for a GPU.
        self._host: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    def on_lead(self, action: Callable[[], T]) -> T | None:
        """Run on the lead, which alone gets the result. If it raises, all ranks raise."""
        result = error = None
        if self.is_lead:
            try:
                result = action()
            except EXPLAINED as raised:
                error = raised
        if error := self._told(error):
            raise error
        return result

    def ask(self, held: Held | None, question: Callable[[Held], T]) -> T:
        """Put a question to something that only the lead holds. All ranks get the answer."""
        return self._told(self.on_lead(lambda: question(cast(Held, held))))

    def _told(self, value: Any) -> Any:
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self._host)
        return box[0]

    def reduce(self, values: Sequence[float], op: Any = dist.ReduceOp.SUM) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.count > 1:
            dist.all_reduce(totals, op, group=self._host)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self._host)
        return values

    def largest(self, *values: int) -> list[int]:
        return [int(value) for value in self.reduce(values, dist.ReduceOp.MAX)]

    def spread(self, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The lead's tensor, on every rank's device."""
        spread = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        if tensor is not None:
            spread.copy_(tensor, non_blocking=True)
        if self.count > 1:
            dist.broadcast(spread, src=0)
        return spread

    def close(self) -> None:
        dist.barrier(self._host)
        dist.destroy_process_group()


def _choose_device() -> torch.device:
    if not torch.cuda.is_available():
        keep_freed_memory()
        return torch.device("cpu")
    wanted, present = ranks_on_host(), torch.cuda.device_count()
    if wanted > present:
        raise JobError(f"{wanted} ranks were started on a host with {present} GPUs")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def _unused_corner(store: dist.Store, rank: int, count: int) -> dist.Store:
    """A part of torchrun's store that no earlier attempt has written to.

    The store outlives restarts, and a dead attempt's addresses in it make the next one hang. The
    restart count cannot name the part, as each host keeps its own count. So the lead draws a name,
    and answers whatever each rank last asked until that rank turns up under it.
    """
    name = uuid.uuid4().hex
    if rank == 0:
        for other in range(1, count):
            while not store.check([f"{name}/joined/{other}"]):
                store.set(f"answer/{store.get(f'question/{other}').decode()}", name)
                time.sleep(0.01)
    else:
        store.set(f"question/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/joined/{rank}", "")
    return dist.PrefixStore(name, store)
