"""The training step's speed: the device's ceiling, the plain model, and real runs."""

import io
import json
import multiprocessing
import re
import resource
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from ..checkpoints.folder import Folder
from ..data.tokenizer import BUILT_IN
from ..model import build
from ..model.catalog import outline
from ..model.plain import PLAIN, plain_logits
from ..trainer import hardware, memory
from ..trainer.assembly import make_engine, make_step_loss, train
from ..trainer.job_file import job_from
from ..trainer.launch import keep_compiled_code
from ..trainer.metrics import Row, read_rows
from ..trainer.optimizers import make_adamw
from ..trainer.ranks import Ranks
from ..trainer.settings import Job
from .rehearsal import random_step

T = TypeVar("T")

_TEXT_VOCAB, _VOCAB = 50_257, 50_304  # GPT-2's
_CPU_TOKENS = (2048, 4096)  # a pass, and a step; a GPU takes the job's own step
_PLAIN_GPU_TOKENS = 8192  # a pass, whose full logits then fit a 24 GB card
_ENOUGH_FLOPS, _MOST_STEPS = 10**12, 300  # a small job is timed for more steps than were asked
_PRODUCTS = re.compile(r"^aten::(add|b|baddb)?mm_?$|attention")


def step_rows(
    jobs: Sequence[Job], steps: int, traces: Path | None, deadline: float, scratch: Path
) -> Iterator[Row]:
    keep_compiled_code()
    device = hardware.default_device()
    peak = hardware.peak_flops(name := hardware.device_name(device))
    ceilings: dict[str, float] = {}
    for number, asked in enumerate(jobs):
        (folder := scratch / f"job{number}").mkdir()
        job = _timed_job(asked, steps, device, folder)
        if (precision := job.train.precision) not in ceilings:
            ceilings[precision] = _ceiling(device, hardware.DTYPES[precision])
            yield {"name": f"ceiling: {name}, {precision}", "flops": ceilings[precision]}
        flops_per_token = outline(job.model, _vocab_size(job)).flops_per_token(job.data.context)
        variants: dict[str, tuple[Any, ...]] = {
            engine: (_real_run, job.changed("engine", name=engine), folder / engine)
            for engine in (["ddp"] if job.optimizer.name == "muon" else ["ddp", "deepspeed"])
        }
        if job.model.kind in PLAIN:
            variants["plain eager"] = (_plain, job, device, False)
            variants["plain compiled"] = (_plain, job, device, True)
        if traces:
            variants["trace"] = (_traced, job, traces / f"{asked.name}.json")
        for variant, call in variants.items():
            row: Row = {"name": f"{asked.name}: {variant}"}
            if time.monotonic() > deadline:
                yield row | {"left_out": True}
                continue
            found, peak_bytes = in_own_process(*call)
            if flops := found.get("tokens_per_s", 0) * flops_per_token:
                found["mfu"] = peak and flops / peak
                found["share_of_ceiling"] = flops / ceilings[precision]
                found["peak_gb"] = peak_bytes / 1e9
            yield row | found


def _vocab_size(job: Job) -> int:
    return BUILT_IN[name]().vocab_size if (name := job.data.tokenizer) in BUILT_IN else _VOCAB


def _timed_job(job: Job, steps: int, device: torch.device, folder: Path) -> Job:
    """The job for a few steps. One with a built-in tokenizer keeps its own text."""
    context, batch_tokens = job.data.context, job.train.batch_tokens
    if device.type == "cpu":
        batch_tokens = max(1, min(batch_tokens, _CPU_TOKENS[1]) // context) * context
    flops = batch_tokens * outline(job.model, _vocab_size(job)).flops_per_token(context)
    steps = 1 + max(steps, min(_MOST_STEPS, _ENOUGH_FLOPS // flops))  # the first compiles
    if (precision := job.train.precision) == "auto":
        precision = "bf16" if hardware.has_fast_bf16(device) else "fp32"
    settings = job.flat() | {
        "data.validation_tokens": context,
        "train.steps": steps,
        "train.batch_tokens": batch_tokens,
        "train.precision": precision,
        "schedule.warmup_steps": steps,
        "schedule.decay_steps": 0,
        "diagnostics.every_steps": 0,
        "wandb.mode": "disabled",
    }
    if job.data.tokenizer not in BUILT_IN:
        settings |= _made_up_words((steps + 2) * batch_tokens + context, folder)
    return job_from(settings)


def _made_up_words(count: int, folder: Path) -> dict[str, Any]:
    """A source and a tokenizer, with GPT-2's vocabulary size and Zipf's law."""
    words = [*map(str, range(_TEXT_VOCAB - 1)), "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"}
    spec = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    frequencies = 1 / np.arange(1, _TEXT_VOCAB)
    shape = count // 512 + 8, 512
    ids = np.random.default_rng(0).choice(
        len(frequencies), shape, p=frequencies / frequencies.sum()
    )
    np.savetxt(folder / "words.txt", ids, fmt="%d")
    return {
        "data.source": str(folder / "words.txt"),
        "data.validation_source": None,
        "data.text_documents": "lines",
        "data.tokenizer": str(folder / "tokenizer.json"),
    }


def in_own_process(work: Callable[..., T], *arguments: Any) -> tuple[T, int]:
    """The result and the peak bytes, so that each row has its own allocator and compiler state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak_memory, work, *arguments).result()


def _with_peak_memory(work: Callable[..., T], *arguments: Any) -> tuple[T, int]:
    result = work(*arguments)
    if torch.cuda.is_available():
        return result, torch.cuda.max_memory_allocated()
    return result, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _ceiling(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    seconds = hardware.time_calls(lambda: torch.mm(a, b.T, out=out), device, count=30)
    return 2 * size**3 / min(seconds)


def _real_run(job: Job, folder: Path) -> Row:
    ranks = Ranks()
    with redirect_stdout(io.StringIO()):
        train(job.changed("run", dir=str(folder)), ranks, time.monotonic())
    ranks.close()
    speeds = [row["tokens_per_s"] for row in read_rows(Folder(str(folder)))]
    shutil.rmtree(folder)
    model = build(job.model, _vocab_size(job)).to(ranks.device)
    dtype = hardware.DTYPES[job.train.precision]
    kept = memory.sequence_bytes(model, dtype, job.data.context, job.train.recompute)
    return {"tokens_per_s": statistics.median(speeds[1:]), "kept_mb": kept / 1e6}


def _traced(job: Job, path: Path) -> Row:
    ranks = Ranks()
    model = build(job.model, _vocab_size(job)).to(ranks.device)
    step = random_step(make_engine(make_step_loss(model, job, ranks), job, ranks), job)
    step()
    with torch.profiler.profile() as profile:
        hardware.time_calls(step, ranks.device, count=1)
    ranks.close()
    path.parent.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(path))
    clock = "self_device_time_total" if ranks.device.type == "cuda" else "self_cpu_time_total"
    on_host = (each for each in profile.key_averages() if each.device_type.name == "CPU")
    times = {each.key: getattr(each, clock) for each in on_host}
    in_products = sum(spent for name, spent in times.items() if _PRODUCTS.search(name))
    return {"matrix_share": in_products / sum(times.values()), "trace": str(path)}


def _plain(job: Job, device: torch.device, is_compiled: bool) -> Row:
    model, context = build(job.model, _vocab_size(job)).to(device), job.data.context
    optimizer = make_adamw(model, replace(job.optimizer, name="adamw"))
    rows = max(1, (_PLAIN_GPU_TOKENS if device.type == "cuda" else _CPU_TOKENS[0]) // context)
    batch = torch.randint(model.vocab_size, (job.batch_rows, context + 1), device=device)
    passes = batch.split(rows)

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=job.train.precision == "bf16"):
            logits = plain_logits(model, windows[:, :-1])
            return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def kept(sequences: int) -> int:
        return memory.kept_for_backward(lambda: loss_of(batch[[0] * sequences]), [])

    run = torch.compile(loss_of) if is_compiled else loss_of

    def step() -> None:
        for windows in passes:
            (run(windows) / len(passes)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.train.clip)
        optimizer.step()
        optimizer.zero_grad()
        model.project()

    seconds = hardware.time_calls(step, device, job.train.steps)
    speed = {"tokens_per_s": job.train.batch_tokens / statistics.median(seconds[1:])}
    # The difference leaves out the weights and autocast's copies of them.
    return speed if is_compiled else speed | {"kept_mb": (kept(2) - kept(1)) / 1e6}
