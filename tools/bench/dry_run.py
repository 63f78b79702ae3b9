"""On each rank, `slotstack check` tries the link, the compiler, the memory and a short run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...model.catalog import build_on_meta
from ...trainer import memory
from ...trainer.build import make_step_loss, require_compiler
from ...trainer.config.job import Job
from ...trainer.distributed import hardware
from ...trainer.distributed.ranks import Ranks
from .trial import peak_bytes, train_quietly, trial_job, usual_speed

ALL_REDUCE_SECONDS = 60
_ALL_REDUCE_FLOATS = 2**24


def time_all_reduce(ranks: Ranks) -> dict[str, Any]:
    """Sum known values over the ranks, and say whether that came out right, and how fast."""
    with ranks.watchdog.deadline(min(ALL_REDUCE_SECONDS / 60, ranks.watchdog.minutes)):
        pattern = torch.arange(_ALL_REDUCE_FLOATS).remainder(1021).float()
        values = (pattern * (ranks.rank + 1)).to(ranks.device)
        dist.all_reduce(values)
        is_right = torch.equal(
            values.cpu(), pattern * (ranks.world_size * (ranks.world_size + 1) // 2)
        )
        seconds = hardware.time_calls(lambda: dist.all_reduce(values), ranks.device, count=3)
        (any_wrong,) = ranks.all_reduce_max(not is_right)
    return {"is_right": not any_wrong, "bytes_per_s": pattern.nbytes / min(seconds)}


def dry_run(request: dict[str, Any], ranks: Ranks) -> Iterator[dict[str, Any]]:
    job = Job.model_validate(request["job"])
    yield {"device": hardware.device_name(ranks.device)}
    yield {"all_reduce": time_all_reduce(ranks)}
    require_compiler(job, ranks)
    yield {"compiles": job.train.compile}
    yield (found := _memory(job, request["vocab_size"], ranks))
    (is_too_large,) = ranks.all_reduce_max(found["needed_bytes"] > found["usable_bytes"])
    if not request["scratch"] or (is_too_large and not request["steps"]):
        return
    trial = ranks.run_on_rank0(lambda: _trial(job, request, found["micro_batch"], ranks))
    rows = train_quietly(trial, ranks)
    train_quietly(trial.changed("run", stop_at_step=None), ranks)
    yield {"peak_bytes": peak_bytes(ranks)}
    if request["steps"]:
        yield {"tokens_per_s": usual_speed(rows)}


def _memory(job: Job, vocab_size: int, ranks: Ranks) -> dict[str, int]:
    model = build_on_meta(job.model, vocab_size).to_empty(device=ranks.device)
    step_loss = make_step_loss(model, job, ranks)
    return {
        "micro_batch": step_loss.split.micro_batch,
        "needed_bytes": memory.needed_bytes(step_loss, job.data.context),
        "usable_bytes": hardware.usable_memory(ranks.device),
    }


def _trial(job: Job, request: dict[str, Any], micro_batch: int, ranks: Ranks) -> Job:
    """Return a job that trains, saves, dumps and validates, and stops one step before its end."""
    job = job.changed("train", micro_batch=micro_batch)
    if not request["steps"]:  # three micro-batches a rank reach all the code that more would
        rows = min(job.batch_rows, 3 * ranks.world_size * micro_batch)
        job = job.changed("train", batch_tokens=rows * job.data.context)
    if ranks.device.type == "cpu":  # where a dump of the 236M model takes minutes a sequence
        job = job.changed("diagnostics", sequences=1)
    stop = 1 + request["steps"]
    return (
        trial_job(job, stop + 1, request["text_vocab_size"], Path(request["scratch"]))
        .changed("run", stop_at_step=stop)
        .changed("diagnostics", every_steps=stop + 1 if job.diagnostics.every_steps else 0)
    )
