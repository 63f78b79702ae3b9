"""These tasks run on `slotstack bench`'s ranks. Each yields one row, in processes of its own."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model import LanguageModel, build
from ...model.scoring import IGNORED
from ...trainer import memory
from ...trainer.build import auto_precision, make_engine, make_step_loss
from ...trainer.config.job import Job
from ...trainer.distributed import hardware
from ...trainer.distributed.engine import Engine
from ...trainer.distributed.ranks import Ranks
from ...trainer.monitoring.metrics import Row
from ...trainer.optim import make_optimizer
from ...trainer.step import plain_loss
from .dry_run import time_all_reduce
from .trial import peak_bytes, train_quietly, usual_speed

Request = dict[str, Any]

_PLAIN_TOKENS = {"cpu": 2048, "cuda": 8192}  # at a time, whose full logits then fit a 24 GB card
_PRODUCTS = re.compile(r"^aten::(add|b|baddb)?mm_?$|attention")
_MOST_GRADIENT_ERROR = {"bf16": 0.05, "fp32": 0.001}


def devices(request: Request, ranks: Ranks) -> Iterator[Row]:
    """Describe the devices, and time one large product in each precision and the link."""
    device, auto = ranks.device, auto_precision(ranks)
    precisions = {auto if each == "auto" else each for each in request["precisions"]}
    yield {
        "device": hardware.device_name(device),
        "is_gpu": device.type == "cuda",
        "auto": auto,
        "ceilings": {each: _ceiling(device, hardware.DTYPES[each]) for each in sorted(precisions)},
    }
    if ranks.world_size > 1:
        yield {"link": time_all_reduce(ranks)}


def _ceiling(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    seconds = hardware.time_calls(lambda: torch.mm(a, b.T, out=out), device, count=30)
    return 2 * size**3 / min(seconds)


def real_run(request: Request, ranks: Ranks) -> Iterator[Row]:
    """Time the trainer, and then hold its engine's gradient against the reference's."""
    job = Job.model_validate(request["job"])
    speed = usual_speed(train_quietly(job, ranks))
    yield {"tokens_per_s": speed, "peak_gb": peak_bytes(ranks) / 1e9}
    engine = _new_engine(job, request["vocab_size"], ranks)
    model, dtype = engine.model, engine.step_loss.dtype
    kept = memory.sequence_bytes(model, dtype, job.data.context, job.train.recompute)
    yield {"kept_mb": kept / 1e6}
    error = gradient_error(engine, job.data.context)
    most = max(_MOST_GRADIENT_ERROR[each] for each in (job.train.precision, engine.wire))
    yield {"gradient_error": error, "is_right": error < most}
    engine.close()


def _new_model(job: Job, vocab_size: int, ranks: Ranks) -> LanguageModel:
    torch.manual_seed(job.run.seed)
    with ranks.device:
        return build(job.model, vocab_size)


def _new_engine(job: Job, vocab_size: int, ranks: Ranks) -> Engine:
    return make_engine(make_step_loss(_new_model(job, vocab_size, ranks), job, ranks), job, ranks)


def _random_batch(rows: int, context: int, model: LanguageModel) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # the same on every rank
    batch = torch.randint(model.vocab_size, (2, rows, context), generator=generator)
    return batch.to(model.device)


def gradient_error(engine: Engine, context: int) -> float:
    """Return the distance from the plain model's float32 gradient, over that gradient's length.

    Each rank takes three micro-batches. To spare the slow reference, one row of each is scored.
    """
    model, split = engine.model, engine.step_loss.split
    inputs, targets = batch = _random_batch(
        3 * split.world_size * split.micro_batch, context, model
    )
    rows = torch.arange(len(inputs))
    is_scored = rows // split.world_size % split.micro_batch == 0
    targets[rows[~is_scored]] = IGNORED
    parameters = list(model.parameters())
    expected = [torch.zeros_like(each) for each in parameters]
    for row in rows[is_scored].tolist():
        logits = model(inputs[row][None])[0]
        loss = F.cross_entropy(logits, targets[row]) / len(inputs)
        torch._foreach_add_(expected, torch.autograd.grad(loss, parameters))
        engine.ranks.watchdog.feed()
    engine.backward(batch)
    length = torch.nn.utils.get_total_norm(expected)
    for parameter, gradient in zip(parameters, expected, strict=True):
        gradient -= engine.gradient_of(parameter)
    return (torch.nn.utils.get_total_norm(expected).cpu() / length.cpu()).item()


def traced(request: Request, ranks: Ranks) -> Iterator[Row]:
    """Write a profiler trace of one step on random tokens."""
    job, path = Job.model_validate(request["job"]), Path(request["trace"])
    engine = _new_engine(job, request["vocab_size"], ranks)
    batch = _random_batch(job.batch_rows, job.data.context, engine.model)

    def step() -> None:
        engine.update(engine.backward(batch), job.lr_schedule.lr(1))

    step()
    with torch.profiler.profile() as profile:
        hardware.time_calls(step, ranks.device, count=1)
    engine.close()
    if ranks.is_rank0:
        path.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(path))
    clock = "self_device_time_total" if ranks.device.type == "cuda" else "self_cpu_time_total"
    on_host = (each for each in profile.key_averages() if each.device_type.name == "CPU")
    times = {each.key: getattr(each, clock) for each in on_host}
    in_products = sum(spent for name, spent in times.items() if _PRODUCTS.search(name))
    yield {"matrix_share": in_products / sum(times.values()), "trace": str(path)}


def plain(request: Request, ranks: Ranks) -> Iterator[Row]:
    """Time the plain model on one device, with autocast, full logits and fused AdamW."""
    job, device = Job.model_validate(request["job"]), ranks.device
    dtype = hardware.DTYPES[job.train.precision]
    model, context = _new_model(job, request["vocab_size"], ranks), job.data.context
    optimizer = make_optimizer(model, replace(job.optimizer, name="adamw"), dtype)
    batch = torch.randint(model.vocab_size, (job.batch_rows, context + 1), device=device)
    micro_batches = batch.split(max(1, _PLAIN_TOKENS[device.type] // context))

    run = torch.compile(plain_loss) if request["is_compiled"] else plain_loss

    def step() -> None:
        ranks.watchdog.feed()
        for windows in micro_batches:
            (run(model, windows[:, :-1], windows[:, 1:], dtype) / job.train.batch_tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.train.clip)
        optimizer.step()
        optimizer.zero_grad()
        model.project()

    seconds = hardware.time_calls(step, device, job.train.steps)
    speed = job.train.batch_tokens / statistics.median(seconds[1:])
    yield {"tokens_per_s": speed, "peak_gb": peak_bytes(ranks) / 1e9}
    if not request["is_compiled"]:
        yield {"kept_mb": memory.kept_by_plain_model(model, dtype, context) / 1e6}
