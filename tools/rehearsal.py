"""What `slotstack check` tries on each rank: the interconnect, the memory, and real steps."""

import faulthandler
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..model import build
from ..trainer import hardware, memory
from ..trainer.assembly import make_engine, make_step_loss
from ..trainer.engine import Engine
from ..trainer.ranks import Ranks
from ..trainer.settings import Job

ALL_REDUCE_SECONDS = 60
_ALL_REDUCE_FLOATS = 2**24


def _time_all_reduce(ranks: Ranks) -> dict[str, Any]:
    pattern = torch.arange(_ALL_REDUCE_FLOATS, device=ranks.device).remainder(1021).float()
    values = pattern * (ranks.rank + 1)
    dist.all_reduce(values)
    is_right = torch.equal(values, pattern * (ranks.count * (ranks.count + 1) // 2))
    seconds = hardware.time_calls(lambda: dist.all_reduce(values), ranks.device, count=3)
    (any_wrong,) = ranks.largest(not is_right)
    return {"is_right": not any_wrong, "bytes_per_s": pattern.nbytes / min(seconds)}


def random_step(engine: Engine, job: Job) -> Callable[[], None]:
    """A real update, on random tokens."""
    shape = 2, job.batch_rows, job.data.context
    batch = torch.randint(engine.model.vocab_size, shape, device=engine.ranks.device)
    return lambda: engine.update(engine.backward(batch), job.lr_schedule.lr(1))


def rehearse(request: dict[str, Any], ranks: Ranks) -> Iterator[dict[str, Any]]:
    job, vocab_size = Job.model_validate(request["job"]), request["vocab_size"]
    yield {"device": hardware.device_name(ranks.device)}
    faulthandler.dump_traceback_later(ALL_REDUCE_SECONDS, exit=True)
    yield {"all_reduce": _time_all_reduce(ranks)}
    faulthandler.dump_traceback_later(60 * job.run.hang_minutes, exit=True)

    torch.manual_seed(job.run.seed)
    model = build(job.model, vocab_size).to(ranks.device)
    step_loss = make_step_loss(model, job, ranks)
    rows = step_loss.split.micro_batch
    saved = memory.sequence_bytes(model, step_loss.dtype, job.data.context, job.train.recompute)
    yield {
        "micro_batch": rows,
        "needed_bytes": memory.fixed_bytes(model, ranks.device) + rows * saved,
        "usable_bytes": hardware.usable_memory(ranks.device),
    }
    if not request["steps"]:
        return
    engine = make_engine(step_loss, job, ranks)
    train = random_step(engine, job)

    def step() -> None:
        faulthandler.dump_traceback_later(60 * job.run.hang_minutes, exit=True)
        train()

    seconds = hardware.time_calls(step, ranks.device, 1 + request["steps"])  # the first compiles
    engine.close()
    yield {"tokens_per_s": job.train.batch_tokens / statistics.median(seconds[1:])}
